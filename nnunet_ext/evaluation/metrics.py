"""Overlap and surface distances of two binary masks, by MedPy's definitions.

A mask's surface is its voxels that have a face on the background or on the edge of the image. Distances run between
voxel centres, from each surface voxel of one mask to the nearest of the other, in both directions.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ..data.geometry import Array
from ..data.masks import bounding_box

_ROUNDING = 1 + 1e-6  # headers hold float32, so 3 voxels of 0.1 mm are a little over 0.3 mm
_NEAR_VOXELS = 8
_VOXELS_PER_FAR_QUERY = 200
"""About how many voxels a distance transform covers in the time of one long search in a tree."""


def score(prediction: Array, reference: Array, spacing: Sequence[float], tolerance_mm: float = 1) -> dict[str, float]:
    """The metrics of two boolean masks of any dimension. Distances are in the unit of `spacing`.

    - `dice`: twice the overlap over the sum of the sizes.
    - `hd`: the largest distance.
    - `hd95`: the 95th percentile of both directions' distances, pooled.
    - `nsd`: the share of those within the tolerance. As in MONAI's default, it counts voxels; DeepMind's weighs areas.

    Two empty masks agree perfectly. If only one is empty, `dice` and `nsd` are 0 and the distances are the image's
    diagonal, which is worse than any prediction. A structure that is not labelled is not empty: do not score it.
    """
    diagonal = math.hypot(*np.multiply(reference.shape, spacing))
    box = bounding_box(prediction, reference)
    prediction, reference = np.ascontiguousarray(prediction[box]), np.ascontiguousarray(reference[box])
    sizes = np.count_nonzero(prediction), np.count_nonzero(reference)
    if not any(sizes):
        return {"dice": 1.0, "hd": 0.0, "hd95": 0.0, "nsd": 1.0}
    if not all(sizes):
        return {"dice": 0.0, "hd": diagonal, "hd95": diagonal, "nsd": 0.0}
    first, second = _surface(prediction), _surface(reference)
    distances = np.concatenate([_distances(first, second, spacing), _distances(second, first, spacing)])
    return {
        "dice": float(2 * np.count_nonzero(prediction & reference) / sum(sizes)),
        "hd": float(distances.max()),
        "hd95": float(np.percentile(distances, 95)),
        "nsd": float(np.mean(distances <= tolerance_mm * _ROUNDING)),
    }


def _surface(mask: Array) -> Array:
    """Erosion by shifted views, which numpy vectorises, unlike scipy's binary_erosion."""
    interior = mask.copy()
    for axis in range(mask.ndim):
        inner, whole = np.moveaxis(interior, axis, 0), np.moveaxis(mask, axis, 0)
        inner[1:] &= whole[:-1]
        inner[:-1] &= whole[1:]
        inner[[0, -1]] = False
    return np.asarray(mask ^ interior)


def _indices(mask: Array) -> Array:
    """`np.argwhere`, which is slow in more than one dimension."""
    return np.stack(np.unravel_index(np.flatnonzero(mask), mask.shape), axis=1)


def _distances(source: Array, target: Array, spacing: Sequence[float]) -> Array:
    """From each voxel of `source` to the nearest of `target`, in no particular order."""
    apart = _indices(source & ~target)
    tree = KDTree(_indices(target) * spacing, leafsize=32, balanced_tree=False, compact_nodes=False)
    distances = tree.query(apart * spacing, distance_upper_bound=_NEAR_VOXELS * min(spacing))[0]
    far = np.isinf(distances)
    # A tree is slow for points far from a surface, so for many of them a transform of the whole box is cheaper.
    if np.count_nonzero(far) * _VOXELS_PER_FAR_QUERY < target.size:
        distances[far] = tree.query(apart[far] * spacing)[0]
    else:
        nearest = ndimage.distance_transform_edt(~target, spacing, return_distances=False, return_indices=True)
        distances[far] = np.linalg.norm((nearest[:, *apart[far].T].T - apart[far]) * spacing, axis=1)
    return np.concatenate([distances, np.zeros(np.count_nonzero(source) - len(apart))])
