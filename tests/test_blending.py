"""Blending a solid organ's logits across slices."""

import math
import pickle
import shutil

import numpy as np
import pytest
import torch
from scipy import ndimage
from workspace import edit_json, read, stock_predict

from nnunet_ext import Model, registry
from nnunet_ext.data.phantoms import phantom
from nnunet_ext.data.scans import write_scan
from nnunet_ext.data.tasks import Structure
from nnunet_ext.inference.blending import blended, slice_deviations


def whole(logits, image, deviations, slab=3):
    return torch.cat(list(blended(logits.split(slab, 1), image, deviations)), 1)


@pytest.mark.parametrize("seed", range(8))
def test_it_is_the_bilateral_filter_written_out(seed, device):
    random = np.random.default_rng(seed)
    depth, channels, deviations = random.integers(1, 12), random.integers(1, 3), {0: 1.0, 2: random.uniform(0.7, 4)}
    logits, image = torch.randn(3, depth, 4, 5), 0.4 * random.random((channels, depth, 4, 5), np.float32)
    guide = ndimage.uniform_filter(image, (1, 1, 3, 3), mode="constant") / ndimage.uniform_filter(
        np.ones((4, 5)), 3, mode="constant"
    )
    expected = logits.numpy().copy()
    for output, deviation in deviations.items():
        for z in range(depth):
            weights = np.zeros((depth, 4, 5))
            for other in (other for other in range(depth) if abs(other - z) <= 1.5 * deviation):
                unlike = np.mean((guide[:, other] - guide[:, z]) ** 2, 0)
                weights[other] = np.exp(-((other - z) ** 2) / (2 * deviation**2) - unlike / (2 * 0.08**2))
            expected[output, z] = np.average(logits[output], 0, weights)
    found = whole(logits.to(device), image, deviations, int(random.integers(1, 5)))
    np.testing.assert_allclose(found.cpu(), expected, atol=1e-5)


def test_a_missed_slice_is_filled_but_an_end_that_the_image_shows_stays():
    image = np.array([0.6] * 7 + [0.2] * 4, np.float32).reshape(1, -1, 1, 1)
    logits = torch.tensor([5.0, 5, 5, -3, 5, 5, 1, -20, -20, -20, -20]).view(1, -1, 1, 1)
    assert (whole(logits, image, {0: 1.5}) > 0).flatten().tolist() == [True] * 7 + [False] * 4


def test_only_the_nearby_slices_are_held():
    taken = []
    slabs = (taken.append(index) or torch.zeros(1, 1, 2, 2) for index in range(100))
    next(blended(slabs, np.zeros((1, 100, 2, 2), np.float32), {0: 2}))
    assert len(taken) == 4


@pytest.mark.parametrize("slice_mm, expected", [(2, {1: 3}), (9, {1: 2 / 3}), (10, {}), (0.001, {1: 8})])
def test_the_reach_is_in_millimetres(slice_mm, expected):
    structures = [Structure("tumour", (2,), 2), Structure("liver", (1, 2), 1)]
    assert slice_deviations(structures, {"liver": 6}, slice_mm) == expected


def test_the_planner_blends_by_a_twentieth_of_the_size(space):
    space.dataset("Dataset001_Liver", {"liver": "liver"})

    def blending_mm(**chosen):
        configuration = registry.find("MoSEPlanner")(1).derive(chosen, "2d")["configurations"]["2d"]
        return configuration["resampling_fn_probabilities_kwargs"].get("blending_mm")

    side = (4 / 3 * math.pi * 62 * 66 * 62) ** (1 / 3)  # the phantom's ellipsoid
    assert blending_mm() == blending_mm(strays="keep") == {"liver": pytest.approx(side / 20, rel=0.1)}
    assert not blending_mm(blending=0) and not blending_mm(recipe="paper")


@pytest.mark.parametrize("rule", [{"blending_mm": {"liver": 25}}, {"intensity_weights": {"liver": 3}}])
def test_the_stock_command_refines_as_ours_do_and_saves_no_scan(trained, tmp_path, rule):
    folder = shutil.copytree(trained.mose, tmp_path / "model")
    scan, _ = phantom(100, (60, 40, 36), (-80, 130))
    write_scan(tmp_path / "in" / "case_0000.nii.gz", scan)

    def ours(rules):
        edit_json(
            folder / "plans.json",
            lambda plans: plans["configurations"]["2d"]["resampling_fn_probabilities_kwargs"].update(rules),
        )
        return Model(folder).predict(scan).labels.voxels

    plain, expected = ours({"blending_mm": {}}), ours(rule)
    stock_predict(folder, tmp_path / "in", tmp_path / "sequential")
    options = "-f", "all", "-device", "cpu", "-npp", 1, "-nps", 1, "--save_probabilities"
    trained.run(
        "nnUNetv2_predict_from_modelfolder", "-m", folder, "-i", tmp_path / "in", "-o", tmp_path / "out", *options
    )
    for output in "sequential", "out":
        assert np.sum(read(tmp_path / output / "case.nii.gz") != expected) < np.sum(plain != expected) / 10
    saved = (tmp_path / "out" / "case.pkl").read_bytes()
    assert len(saved) < 5000 and pickle.loads(saved)["shape_after_cropping_and_before_resampling"].image is None
