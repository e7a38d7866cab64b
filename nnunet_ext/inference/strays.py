"""Removing stray pieces of the organs that training showed to be one piece.

A 2D network decides each slice alone, so it cannot know that a patch of heart is not joined to the liver.
"""

from collections.abc import Sequence

import numpy as np

from ..data.geometry import Array
from ..data.masks import Pieces, mask_of
from ..data.tasks import Structure

_LARGEST_STRAY = 0.25  # as a share of the main piece


def stray_voxels(labels: Array, structures: Sequence[Structure], one_piece: Sequence[str]) -> Array:
    """Where in `labels` the structures named in `one_piece` have strays.

    Any label joins, so that a tumour cannot cut an organ in two. Pieces that leave the scan through the same face may
    be joined outside it.
    """
    strays = np.zeros(labels.shape, bool)
    if not labels.any():
        return strays
    pieces = Pieces(labels > 0)
    faces = pieces.faces()
    for structure in (structure for structure in structures if structure.name in one_piece):
        own = mask_of(labels[pieces.box], structure.values)
        numbers = pieces.numbers[own]
        sizes = np.bincount(numbers, minlength=len(faces))
        apart = ~(faces & faces[sizes.argmax()]).any(1)
        strays[pieces.box][own] |= (apart & (sizes < _LARGEST_STRAY * sizes.max()))[numbers]
    return strays
