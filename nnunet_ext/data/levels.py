"""How far up the body each slice of a CT scan lies, as far as lung shows it, and so which structures it cannot hold."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from .cropping import sample_steps, tissue_in
from .geometry import Array

_LUNG_HU = -950, -500  # gas in the bowel lies below this
_FEWEST_CASES = 5
_OUTLIERS = 2  # percent of the cases, at either end
_MARGIN = 0.05


def lung_shares(ct: Array) -> list[float]:
    """Of the body, in each axial slice of `ct`, which is in canonical orientation. Empty if air is clipped."""
    _, rows, columns = sample_steps(ct.shape)
    if (sample := ct[:, ::rows, ::columns]).min() > _LUNG_HU[0]:
        return []
    body = ndimage.binary_fill_holes(tissue_in(sample), ndimage.generate_binary_structure(2, 1)[None])
    lung = body & (sample > _LUNG_HU[0]) & (sample < _LUNG_HU[1])
    return [round(float(share), 3) for share in lung.sum((1, 2)) / body.sum((1, 2)).clip(1)]


def labelled_range(shares: Sequence[float], labels: Array) -> list[float]:
    """The least and most of `shares` among the slices with a label. Empty if a structure may go on beyond the scan."""
    labelled = [share for share, plane in zip(shares, labels) if plane.any()]
    return [min(labelled), max(labelled)] if labelled and not labels[[0, -1]].any() else []


def possible_range(ranges: Sequence[Sequence[float]]) -> tuple[float, float]:
    """The shares at which a task's structures can lie, from the `labelled_range` of each of its cases."""
    if len(known := [each for each in ranges if each]) < max(_FEWEST_CASES, len(ranges) / 2):
        return 0, 1
    least, most = np.transpose(known)
    return (
        float(np.percentile(least, _OUTLIERS, method="lower") - _MARGIN),
        float(np.percentile(most, 100 - _OUTLIERS, method="higher") + _MARGIN),
    )
