"""Slices of other tasks' scans in which a task's structures cannot lie."""

from collections import Counter

import numpy as np
import pytest
from workspace import dice, ext

from nnunet_ext import Model, Options
from nnunet_ext.data.levels import labelled_range, lung_shares, possible_range
from nnunet_ext.data.phantoms import phantom
from nnunet_ext.trainers.borrowing import task_of

ABDOMEN, CHEST = {"span_mm": (-140, 80)}, {"span_mm": (70, 290)}


def test_lung_counts_and_gas_in_the_bowel_and_the_table_do_not():
    ct = np.full((3, 30, 30), -1000)
    ct[:2, 2:22, 5:25], ct[:, 25:28] = 30, -900
    ct[0, 6:16, 8:12], ct[1, 6:16, 8:12] = -800, -1000
    assert lung_shares(ct) == [40 / 400, 0, 0]
    assert lung_shares(ct.clip(-200)) == []


@pytest.mark.parametrize(
    "labels, expected", [("01100", [0.1, 0.3]), ("00010", [0.2, 0.2]), ("11100", []), ("00011", []), ("00000", [])]
)
def test_only_a_structure_that_ends_within_the_scan_has_a_range(labels, expected):
    assert labelled_range([0, 0.3, 0.1, 0.2, 0.4], np.array(list(labels), int)[:, None, None]) == expected


def test_a_range_takes_five_cases_and_half_of_all():
    cases = [[0.2, 0.3]] * 3 + [[0.15, 0.2], [0.3, 0.4]]
    assert possible_range(cases) == possible_range(cases + [[]] * 5) == pytest.approx((0.1, 0.45))
    assert possible_range(cases[1:]) == possible_range(cases + [[]] * 6) == (0, 1)
    assert possible_range([[0.2, 0.3]] * 99 + [[0, 0.9]]) == pytest.approx((0.15, 0.35))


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
    return trainer.make_loader(trainer.dataset_class(trainer.preprocessed_dataset_folder), augment), trainer.table


def test_a_task_borrows_the_slices_at_another_level(apart):
    loader, table = loader_of(apart, "augmentation=none mirror=none borrowing=1")
    samples, chances = loader._data, Counter()
    for key, chance in zip(samples.identifiers, samples.chances):
        chances[task_of(key, table), "/" in key] += chance
    assert chances[0, False] == pytest.approx(chances[1, False]) == chances[1, True]  # the abdomen holds no lung
    assert chances[0, True] / chances[0, False] == pytest.approx(135 / 220, abs=0.08)  # the lungs are 150 mm long

    image, labels, _, _ = samples.load_case("Lung_case_010/for task 0")
    lung = (image[0, :, 12:20, 7:13] < -1).mean((1, 2))
    assert set(labels[0, lung > 0.7].flat) == {0} and set(labels[0, lung == 0].flat) == {3}


@pytest.mark.parametrize("settings, augment", [("borrowing=0", True), ("first_axis=coronal", True), ("seed=0", False)])
def test_nothing_is_borrowed(apart, settings, augment):
    assert len(loader_of(apart, settings, augment)[0].indices) == 12


def test_a_task_that_never_saw_the_chest_finds_nothing_there(apart):
    apart.plan(3, "DoDRep", "epochs=1 iterations=300 learning_rate=0.01 foreground_share=0.5")
    model = Model(apart.train(3, "DoDRep"))
    (abdomen, truth), (chest, _) = phantom(100, (16, 32, 32), **ABDOMEN), phantom(101, (23, 32, 32), **CHEST)
    assert dice(model.predict(abdomen).labels.voxels == 1, truth["pancreas"]) > 0.7
    assert model.predict(chest, Options(masks=True)).volumes_ml["pancreas"] < 5
    assert model.predict(abdomen, Options(masks=True)).volumes_ml["tumour"] < 5
