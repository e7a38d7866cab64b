"""Slices that imitate what lies beyond a scan that was cut to its structures."""

import pytest
import torch

from nnunet_ext.data.augmentation import without_structures


def test_the_surroundings_are_reflected_over_a_structure():
    image, labels = torch.arange(12.0).expand(2, 3, 12), torch.zeros(1, 3, 12, dtype=torch.int16)
    labels[..., 5:7], labels[..., 0] = 1, 2  # with its margin, the structure covers columns 4 to 7
    painted, left = without_structures(image, labels, ignore_label=2)
    assert painted[1, 1].tolist() == [0, 1, 2, 3, 2, 1, 10, 9, 8, 9, 10, 11]
    assert left[0, 1].tolist() == [2] + [0] * 11


def test_no_voxel_of_a_structure_is_left():
    for _ in range(30):
        labels = (torch.rand(1, 20, 24) < 0.05).to(torch.int16)
        image, left = without_structures(labels.float(), labels, None)
        assert not image.any() and not left.any()


@pytest.mark.parametrize("span_mm, cut", [((0, 70), True), ((-100, 170), False)])
def test_only_scans_that_end_within_a_structure_get_them(space, span_mm, cut):
    space.dataset("Dataset001_Liver", {"liver": "liver"}, range(2), (20, 24, 24), span_mm=span_mm)
    space.plan(1, "MoSE", "empty_share=1 augmentation=none")
    (trainer := space.trainer(1, "MoSE")).initialize()
    dataset = trainer.dataset_class(trainer.preprocessed_dataset_folder)

    def with_liver(augment):
        loader = trainer.make_loader(dataset, augment)
        return torch.stack([loader.generate_train_batch()["target"].flatten(1).any(1) for _ in range(30)]).sum(0)

    at_random, forced = with_liver(augment=True)
    assert forced == 30 and (at_random == 0) == cut
    assert (with_liver(augment=False)[0] == 30) == cut
