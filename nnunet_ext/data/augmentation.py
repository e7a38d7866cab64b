"""Augmentation pipelines, built from batchgenerators' transforms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform, ImageOnlyTransform
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTansform
from scipy import ndimage
from torch import Tensor

from ..files import Json

LIGHT_ROTATION = (-math.radians(15), math.radians(15))
LIGHT_SCALING = (0.85, 1.2)


class RandomIntensityCurve(ImageOnlyTransform):
    """Bends the grey scale of an image in [0, 1] at random, as another contrast phase or scanner would.

    Air stays black, and tissues move against each other by about `strength`.
    """

    def __init__(self, strength: float, knots: int = 4) -> None:
        super().__init__()
        self.strength, self.knots = strength, knots

    def get_parameters(self, **data_dict: Any) -> Json:
        shifts = F.pad(self.strength * torch.randn(self.knots), (1, 0))
        return {"heights": (torch.linspace(0, 1, self.knots + 1) + shifts).clamp(0, 1).sort().values}

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        heights: Tensor = params["heights"]
        position = img.clamp(0, 1) * self.knots
        knot = position.long().clamp(max=self.knots - 1)
        return heights[knot].lerp(heights[knot + 1], position - knot)


def without_structures(image: Tensor, labels: Tensor, ignore_label: int | None) -> tuple[Tensor, Tensor]:
    """A slice (C, H, W) and its labels (1, H, W), with the surroundings of all structures reflected over them.

    Filling with one value would not do: a network learns to look for that, and nothing else.
    """
    structures = (labels > 0) & (labels != (ignore_label or 0))
    margin = max(1, round(max(labels.shape) / 110))  # covers the blurred outline
    hole = F.max_pool2d(structures.float(), 2 * margin + 1, 1, margin)[0].numpy() > 0
    if hole.all():
        return image, labels
    nearest = ndimage.distance_transform_edt(hole, return_distances=False, return_indices=True)
    reflected = np.minimum((2 * nearest - np.indices(hole.shape)).clip(0), np.reshape(hole.shape, (2, 1, 1)) - 1)
    rows, columns = torch.from_numpy(nearest[:, *reflected]).long()
    return image[:, rows, columns], labels[:, rows, columns]


def slice_transforms(size: int, level: str) -> BasicTransform:
    """For MoSE. A shape dictionary is tied to positions, so slices are never mirrored and only turned a little."""
    transforms = []
    if level != "none":
        scaling = (0.72, 1.25) if level == "strong" else LIGHT_SCALING  # sites differ in field of view
        margin = round(0.45 * size)  # shifts of up to a twentieth
        transforms.append(_affine([size, size], scaling, 0.8, margin))
    if level == "light":
        transforms.append(RandomTransform(_gamma(), 0.5))
    if level == "strong":
        transforms += [
            RandomTransform(RandomIntensityCurve(0.1), 0.7),
            RandomTransform(GaussianBlurTransform((0.4, 1.2), True, True, p_per_channel=1), 0.2),
            RandomTransform(GaussianNoiseTransform((0, 0.05), 1, synchronize_channels=True), 0.3),
        ]
    return ComposeTransforms([*transforms, RemoveLabelTansform(-1, 0)])


def patch_transforms(patch: Sequence[int], level: str, mirror_axes: Sequence[int], in_plane: bool) -> BasicTransform:
    """For DoDRepNet, at any level but strong. `in_plane` turns thick slices only within themselves."""
    transforms = []
    if level == "light":
        affine = _affine(patch[in_plane:], LIGHT_SCALING, 0.2)
        transforms += [Convert3DTo2DTransform(), affine, Convert2DTo3DTransform()] if in_plane else [affine]
        brightness = MultiplicativeBrightnessTransform((0.85, 1.15), synchronize_channels=False, p_per_channel=1)
        transforms += [RandomTransform(brightness, 0.15), RandomTransform(_gamma(), 0.15)]
    if mirror_axes:
        transforms.append(MirrorTransform(tuple(mirror_axes)))
    return ComposeTransforms([*transforms, RemoveLabelTansform(-1, 0)])


def _affine(patch: Sequence[int], scaling: tuple[float, float], share: float, margin: int = 0) -> BasicTransform:
    return SpatialTransform(
        tuple(patch),
        patch_center_dist_from_border=margin,
        random_crop=margin > 0,
        p_rotation=share,
        rotation=LIGHT_ROTATION,
        p_scaling=share,
        scaling=scaling,
        p_synchronize_scaling_across_axes=1,
        bg_style_seg_sampling=False,
    )


def _gamma() -> BasicTransform:
    return GammaTransform((0.7, 1.5), p_invert_image=0, synchronize_channels=False, p_per_channel=1, p_retain_stats=0)
