"""Cutting binary masks out of label maps quickly, and masks into their pieces."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from .geometry import Array


def mask_of(labels: Array, values: Sequence[int]) -> Array:
    # For a few values, "sort" compares with each in turn, several times faster than the default's look-up table.
    return np.isin(labels, values, kind="sort")


def bounding_box(*arrays: Array) -> tuple[slice, ...]:
    """The smallest box around what is not zero in any of `arrays`. It holds nothing if they are all zero."""
    box: list[slice] = []
    for axis in range(arrays[0].ndim):
        others = tuple(other for other in range(arrays[0].ndim) if other != axis)
        used = np.flatnonzero(np.any([array[tuple(box)].any(others) for array in arrays], axis=0))
        box.append(slice(int(used[0]), int(used[-1]) + 1) if used.size else slice(0, 0))
    return tuple(box)


class Pieces:
    """The connected parts of a `mask` that is not empty. Voxels that share a face, an edge or a corner are connected.

    `numbers` holds each voxel's piece within the mask's `box`. Piece 0 is the background, and has no size.
    """

    def __init__(self, mask: Array) -> None:
        self.shape, self.box = mask.shape, bounding_box(mask)
        self.numbers = ndimage.label(mask[self.box], np.ones((3,) * mask.ndim))[0]
        self.sizes = np.bincount(self.numbers[mask[self.box]])

    def faces(self) -> Array:
        """For each piece, which faces of the array it reaches: the first and the last along each axis."""
        reaching = np.zeros((len(self.sizes), len(self.shape), 2), bool)
        for axis, (side, length) in enumerate(zip(self.box, self.shape)):
            for end, on_face in (0, side.start == 0), (-1, side.stop == length):
                reaching[self.numbers.take(end, axis), axis, end] = on_face
        return reaching.reshape(len(self.sizes), -1)
