"""How far up the body each slice of a CT scan lies, as far as lung shows it, and so which structures it cannot hold."""

from collections.abc import Sequence

from scipy import ndimage

from .cropping import sample_steps, tissue_in
from .geometry import Array
from .usual import FEWEST_CASES, usual_range

_LUNG_HU = -950, -500  # gas in the bowel lies below this
_MARGIN = 0.05


def lung_shares(ct: Array) -> list[float]:
    """Of the body, in each axial slice of `ct`, which is in canonical orientation. Empty if air is clipped."""
    _, rows, columns = sample_steps(ct.shape)
    if (sample := ct[:, ::rows, ::columns]).min() > _LUNG_HU[0]:
        return []
    body = ndimage.binary_fill_holes(tissue_in(sample), ndimage.generate_binary_structure(2, 1)[None])
    lung = body & (sample > _LUNG_HU[0]) & (sample < _LUNG_HU[1])
    return [round(float(share), 3) for share in lung.sum((1, 2)) / body.sum((1, 2)).clip(1)]


def possible_range(cases: Sequence[tuple[Sequence[float], range]]) -> tuple[float, float]:
    """The lung shares at which a task's structures can lie, from each case's shares and its labelled slices.

    A structure that reaches the end of its scan may go on, so such a case tells nothing.
    """
    known = [shares[own.start : own.stop] for shares, own in cases if own and own.start > 0 and own.stop < len(shares)]
    if len(known) < max(FEWEST_CASES, len(cases) / 2):
        return 0, 1
    return usual_range(list(map(min, known)))[0] - _MARGIN, usual_range(list(map(max, known)))[1] + _MARGIN
