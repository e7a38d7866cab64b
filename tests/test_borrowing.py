"""Slices of other tasks' scans in which a task's structures cannot lie."""

import random

import numpy as np
import pytest
from workspace import dice, ext

from nnunet_ext import Model, Options
from nnunet_ext.data.levels import lung_shares, possible_range
from nnunet_ext.data.phantoms import phantom
from nnunet_ext.data.survey import CaseFacts
from nnunet_ext.trainers.borrowing import Lender

ABDOMEN, CHEST = {"span_mm": (-140, 80)}, {"span_mm": (70, 290)}


def test_lung_counts_and_gas_in_the_bowel_and_the_table_do_not():
    ct = np.full((3, 30, 30), -1000)
    ct[:2, 2:22, 5:25], ct[:, 25:28] = 30, -900
    ct[0, 6:16, 8:12], ct[1, 6:16, 8:12] = -800, -1000
    assert lung_shares(ct) == [40 / 400, 0, 0]
    assert lung_shares(ct.clip(-200)) == []


def case(*shares, cut=False):
    """Lung shares around labelled slices with these `shares`, and those slices."""
    return [0.9, *shares, *[0.9] * (not cut)], range(1, 1 + len(shares))


def test_a_range_takes_five_whole_structures_and_half_of_all():
    cases, cut, unlabelled = [case(0.3, 0.2)] * 3 + [case(0.15, 0.2), case(0.4)], case(0, cut=True), case()
    assert possible_range(cases) == possible_range(cases + [cut] * 4 + [unlabelled]) == pytest.approx((0.1, 0.45))
    assert possible_range(cases[1:]) == possible_range(cases + [cut] * 6) == (0, 1)
    assert possible_range([case(0.2, 0.3)] * 99 + [case(0, 0.8)]) == pytest.approx((0.15, 0.35))


def test_which_stretches_a_task_may_borrow():
    """Patches are three slices deep, so the four below the labels fill one by themselves."""
    own = CaseFacts(spacing=[10, 1, 1], lung_shares=[0] * 4 + [0.1, 0.2, 0.3, 0.3], labelled_slices=[4, 6])
    other = CaseFacts(spacing=[5, 1, 1], lung_shares=[0, 0, 0.06, 0.1, 0.2, 0.24, 0.3, 0.3, 0.3, 0.2])
    lender = Lender(dict.fromkeys("abcde", own) | {"other": other}, set("abcde"), 30, 0.4)
    foreign = [("other", 0, 0.2, False), ("other", 0.6, 0.9, True)]
    assert lender.stretches == [(name, 0.75, 1, True) for name in "abcde"] + foreign
    assert lender.chance == pytest.approx(0.4 * (0.25 + 0.2 + 0.3))


@pytest.fixture
def apart(space):
    """Scans of the abdomen with the pancreas labelled, and of the chest with a lung tumour."""
    space.dataset("Dataset001_Pancreas", {"pancreas": "pancreas"}, range(6), (16, 32, 32), **ABDOMEN)
    space.dataset("Dataset002_Lung", {"tumour": "lung_tumour"}, range(10, 16), (23, 32, 32), **CHEST)
    assert ext("merge", 1, 2, "-o", "Dataset003_Body") == 0
    return space


def loader_of(space, settings, augment=True):
    space.plan(3, "DoDRep", settings)
    (trainer := space.trainer(3, "DoDRep")).initialize()
    return trainer.make_loader(trainer.dataset_class(trainer.preprocessed_dataset_folder), augment)


def test_patches_of_the_abdomen_get_lung_from_above_without_labels(apart):
    loader, with_lung = loader_of(apart, "augmentation=none mirror=none borrowing=1"), []
    random.seed(0), np.random.seed(0)
    for batch in (loader.generate_train_batch() for _ in range(60)):
        for name, (image,), (labels,) in zip(batch["keys"], batch["data"], batch["target"]):
            if name.startswith("Pancreas"):
                lung = (image[:, 13:19, 8:12] < -1).any(2).any(1)
                assert not labels[lung].any()
                with_lung.append(lung.numpy())
    lowest, highest = np.mean(with_lung, 0)[[1, -2]]
    assert 0.05 < lowest < highest < 0.8


@pytest.mark.parametrize(
    "settings, augment",
    [("borrowing=0", True), ("epochs=1 iterations=499", True), ("first_axis=coronal", True), ("seed=0", False)],
)
def test_nothing_is_borrowed(apart, settings, augment):
    assert not loader_of(apart, settings, augment).lenders


def test_a_task_that_never_saw_the_chest_finds_nothing_there(apart):
    length = "epochs=1 iterations=1400 muon_learning_rate=0.01"  # at half of this, the outcome turns on rounding
    apart.plan(3, "DoDRep", f"{length} foreground_share=0.5 augmentation=shifts patch_size=12,32,32")
    model = Model(apart.train(3, "DoDRep"))
    (abdomen, truth), (chest, _) = phantom(100, (16, 32, 32), **ABDOMEN), phantom(101, (23, 32, 32), **CHEST)
    assert dice(model.predict(abdomen).labels.voxels == 1, truth["pancreas"]) > 0.7
    assert model.predict(chest, Options(masks=True)).volumes_ml["pancreas"] < 5
    assert model.predict(abdomen, Options(masks=True)).volumes_ml["tumour"] < 5
