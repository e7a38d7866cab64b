"""The part of a scan that a network sees."""

import math
from typing import Literal

import numpy as np
from scipy import ndimage

from .geometry import Array
from .masks import Pieces, bounding_box

Box = tuple[slice, ...]
Crop = Literal["none", "nonzero", "body"]

_BELOW_FAT_HU = -200
_ABOVE_FLOOR_HU = 25  # a scan that was clipped to a window has its air at that window's floor
_SAMPLES = 64, 128, 128
_SMALLEST_LIMB = 0.02  # as a share of the trunk
_MARGIN = 0.025


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, side) for side in shape)


def nonzero_box(data: Array) -> Box:
    """The smallest box (z, y, x) that holds every non-zero voxel of `data` (C, z, y, x), or all of it if none is."""
    box = bounding_box(data)[1:]
    return box if box[0].stop else whole_box(data.shape[1:])


def sample_steps(shape: tuple[int, ...]) -> list[int]:
    """The strides of a sample that is fine enough to find the body in."""
    return [math.ceil(side / most) for side, most in zip(shape, _SAMPLES)]


def tissue_in(sample: Array, water: float = 0) -> Array:
    """Where a `sample` of axial CT slices is denser than lung. The table's shell is too thin to count."""
    dense = sample > max(water + _BELOW_FAT_HU, float(sample.min()) + _ABOVE_FLOOR_HU)
    return np.asarray(ndimage.binary_opening(dense, np.ones((1, 2, 2))))


def body_box(ct: Array, water: float = 0) -> Box:
    """All axial slices of `ct`, which is in canonical orientation, cut to the trunk and limbs with a margin.

    The table's rails are too small to count.
    """
    steps = sample_steps(ct.shape)
    if not (tissue := tissue_in(ct[tuple(slice(None, None, step) for step in steps)], water)).any():
        return whole_box(ct.shape)
    pieces = Pieces(tissue)
    tissue[pieces.box] = (pieces.sizes >= _SMALLEST_LIMB * pieces.sizes.max())[pieces.numbers]
    box = [slice(0, len(ct))]
    for side, step, length in list(zip(bounding_box(tissue), steps, ct.shape))[1:]:
        margin = math.ceil(_MARGIN * step * (side.stop - side.start))
        box.append(slice(max(0, step * side.start - margin), min(length, step * side.stop + margin)))
    return tuple(box)


def shape_of(box: Box) -> list[int]:
    return [side.stop - side.start for side in box]
