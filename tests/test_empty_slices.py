"""Slices that imitate what lies beyond a scan that was cut to its structures."""

import random

import numpy as np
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


def liver_areas(space, span_mm, augment=True):
    """Of 200 random slices, and of 200 that are sure to hold liver."""
    space.dataset("Dataset001_Liver", {"liver": "liver"}, [0], (20, 24, 24), span_mm=span_mm)
    space.plan(1, "MoSE", "augmentation=none empty_share=1")
    (trainer := space.trainer(1, "MoSE")).initialize()
    loader = trainer.make_loader(dataset := trainer.dataset_class(trainer.preprocessed_dataset_folder), augment)
    random.seed(0), np.random.seed(0)
    areas = torch.stack([loader.generate_train_batch()["target"].flatten(1).sum(1) for _ in range(200)])
    return *areas.T.numpy(), (dataset.load_case("case_000")[1][0] > 0).sum((1, 2))


@pytest.mark.parametrize("augment, empty", [(True, 0.6), (False, 0)])
def test_a_scan_that_ends_within_a_structure_gets_them_in_training(space, augment, empty):
    at_random, forced, areas = liver_areas(space, (0, 70), augment)
    assert forced.all() and np.mean(at_random == 0) == pytest.approx(empty, abs=0.1 * augment)
    assert (set(at_random) == {0, *areas[:2], *areas[-2:]}) == augment


def test_a_longer_scan_gets_none_and_its_large_slices_are_not_favoured(space):
    at_random, forced, areas = liver_areas(space, (-100, 170))
    assert set(at_random) == set(areas) and np.mean(at_random == 0) == pytest.approx(np.mean(areas == 0), abs=0.1)
    by_slice, by_area = areas[areas > 0].mean(), np.average(areas, weights=areas)
    assert abs(forced.mean() - by_slice) < (by_area - by_slice) / 2
