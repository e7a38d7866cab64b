"""Weighing an organ's logits by its own histogram."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from workspace import edit_json

from nnunet_ext import registry
from nnunet_ext.inference.intensities import weighed


def whole(logits, image, weights, slab=3):
    return torch.cat(list(weighed(logits.split(slab, 1), image, weights)), 1)


@pytest.mark.parametrize("seed", range(6))
def test_it_is_the_rule_written_out(seed, device):
    random = np.random.default_rng(seed)
    depth, weights = random.integers(1, 9), {0: 1.0, 2: random.uniform(0.2, 2)}
    logits, image = torch.randn(3, depth, 7, 9).half().float(), random.random((1, depth, 7, 9), np.float32)
    guide = ndimage.uniform_filter(image[0], (1, 5, 5), mode="constant") / ndimage.uniform_filter(
        np.ones((7, 9)), 5, mode="constant"
    )
    expected = logits.numpy().copy()
    for output, weight in weights.items():
        counts, edges = np.histogram(guide[expected[output] > 0], 64, (0, 1))
        share = counts[np.digitize(guide, edges) - 1] / counts.max()
        expected[output] += weight * (1.5 + np.log(np.maximum(share, math.exp(-6))))
    found = whole(logits.to(device), image, weights, int(random.integers(1, 5)))
    np.testing.assert_allclose(found.cpu(), expected, atol=1e-5)


def test_it_settles_what_is_doubtful_and_leaves_what_is_sure():
    """500 slices of organ, then doubtful organ, doubtful fat, a sure lesion, and muscle as dense as the organ."""
    image = np.array([0.6] * 500 + [0.6, 0.0, 1.0, 0.6], np.float32).reshape(1, -1, 1, 1)
    logits = torch.tensor([8.0] * 500 + [-1, 3, 5, -2]).view(1, -1, 1, 1)
    assert whole(logits, image, {0: 1}).flatten()[-5:].tolist() == [9.5, 0.5, -1.5, 0.5, -0.5]


def test_a_scan_without_the_organ_stays_empty():
    logits = torch.full((1, 4, 3, 3), -0.5)
    assert whole(logits, np.zeros((1, 4, 3, 3), np.float32), {0: 1}).unique().tolist() == [-5]


BESIDE = {"labels": {"background": 0, "liver": 1, "cancer": 2}}
INSIDE = {"labels": {"background": 0, "liver": [1, 2], "cancer": 2}, "regions_class_order": [1, 2]}


@pytest.mark.parametrize(
    "entries, chosen, expected",
    [
        (INSIDE, {}, {"liver": 1}),
        (INSIDE, {"intensity_weight": 0.5, "blending": 0, "strays": "keep"}, {"liver": 0.5}),
        (INSIDE, {"intensity_weight": 0}, {}),
        (INSIDE, {"recipe": "paper"}, {}),
        (INSIDE | {"channel_names": {"0": "T1"}}, {}, {}),
        (BESIDE, {}, {}),
    ],
)
def test_the_planner_weighs_only_a_single_organ_in_ct(space, entries, chosen, expected):
    folder = space.dataset("Dataset001_Liver", {"liver": "liver", "cancer": "liver_tumour"})
    edit_json(folder / "dataset.json", lambda content: content.update(entries))
    configuration = registry.find("MoSEPlanner")(1).derive(chosen, "2d")["configurations"]["2d"]
    assert configuration["resampling_fn_probabilities_kwargs"].get("intensity_weights", {}) == expected
