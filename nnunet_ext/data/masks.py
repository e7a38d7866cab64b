"""Cutting binary masks out of label maps quickly."""

from collections.abc import Sequence

import numpy as np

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
