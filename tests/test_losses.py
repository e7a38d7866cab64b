import math

import pytest
import torch
from comparing import assert_same_values_and_gradients
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss

from nnunet_ext.losses import SegmentationLoss


def test_sigmoid_loss_on_paper():
    # Every probability is 3/4. The organ is values 1 and 2, the tumour is 2, and the last voxel is ignored.
    logits, labels = torch.full((1, 2, 5), math.log(3)), torch.tensor([[[0, 1, 1, 2, 3]]])
    dice = (2 * 3 * 0.75 / (3 + 3) + 2 * 0.75 / (3 + 1)) / 2
    entropy = -(4 * math.log(0.75) + 4 * math.log(0.25)) / 8
    loss = SegmentationLoss([[1, 2], [2]], ignore_label=3)
    assert loss(logits, labels).item() == pytest.approx(1 - dice + entropy, abs=1e-5)
    assert loss.confusion(logits, labels).tolist() == [[3, 1], [1, 3], [0, 0]]


def test_softmax_loss_differs_from_nnunets_by_a_constant():
    logits, labels = torch.randn(2, 3, 6, 7, requires_grad=True), torch.randint(4, (2, 1, 6, 7))
    options = {"batch_dice": True, "smooth": 1e-5, "do_bg": False, "ddp": False}
    stock = DC_and_CE_loss(options, {}, 0.2, 0.8, ignore_label=3, dice_class=MemoryEfficientSoftDiceLoss)
    ours = SegmentationLoss([[1], [2]], 3, softmax=True, dice_weight=0.8, entropy_weight=0.2)
    assert_same_values_and_gradients(lambda: ours(logits, labels), lambda: stock(logits, labels) + 0.8, [logits])


@pytest.mark.parametrize("softmax", [False, True])
def test_ignored_voxels_give_no_gradient(softmax):
    logits, labels = torch.randn(1, 1 + softmax, 6, requires_grad=True), torch.tensor([[[0, 1, 2, 2, 1, 0]]])
    loss = SegmentationLoss([[1]], 2, softmax=softmax)
    loss(logits, labels).backward()
    assert logits.grad[0, -1].ne(0).tolist() == [True, True, False, False, True, True]
    assert loss(logits, torch.full_like(labels, 2)).item() == 0


def test_dice_is_pooled_by_structure_and_not_by_channel():
    logits, labels = torch.tensor([[[9.0, -9.0]], [[9.0, 9.0]]]), torch.tensor([[[1, 0]], [[2, 0]]])
    loss = SegmentationLoss([[1], [2], [3]], entropy_weight=0)
    assert loss(logits, labels, torch.tensor([[0], [1]])).item() == pytest.approx((0 + 1 / 3) / 2, abs=1e-3)


@pytest.mark.parametrize("smoothing, expected", [(0, 1), (3, 0.5), (9, 0.25)])
def test_inventing_an_absent_structure_costs_by_its_size(smoothing, expected):
    loss = SegmentationLoss([[1]], entropy_weight=0, absent_smoothing=[smoothing])
    logits, labels = torch.tensor([[[50.0, 50, 50, -50]]]), torch.zeros(1, 1, 4)
    assert loss(logits, labels).item() == pytest.approx(expected, abs=1e-4)
    labels[..., 0] = 1  # where it is present, Dice is 2 * 1 / (3 + 1), whatever the smoothing
    assert loss(logits, labels).item() == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize("shares, expected", [((0, 0), 1 / 2), ((1 / 2, 3 / 8), 1 / 3)])
def test_a_sliver_counts_less(shares, expected):
    """The first structure fills half and is found, so its weight is 1/2. The second fills an eighth and is missed."""
    labels = torch.tensor([[[1, 1, 1, 1, 2, 0, 0, 0]]])
    logits = torch.cat([100.0 * (labels == 1), torch.zeros(1, 1, 8)], 1) - 50
    loss = SegmentationLoss([[1], [2]], entropy_weight=0, sliver_shares=shares)
    assert loss(logits, labels).item() == pytest.approx(expected, abs=1e-4)
