"""Gives the stock predictor what `Segmenter` does for solid organs: blending across slices, and removing strays."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.assembly import ABSENT_LOGIT, label_map
from ..data.geometry import Array
from ..data.resampling import OrientedShape, resample_logits
from ..data.tasks import Structure
from .blending import blended, slice_deviations
from .strays import stray_voxels


def resample_organ_logits(
    data: Array | Tensor,
    shape: OrientedShape,
    old_spacing: Sequence[float],
    spacing: Sequence[float],
    planar: bool,
    structures: Sequence[Sequence[Any]],
    one_piece: Sequence[str],
    blending_mm: Mapping[str, float],
) -> Tensor:
    """`resample_logits` for MoSE's plans: the last step of a stock prediction that sees the plans."""
    logits, known = torch.as_tensor(data), [Structure(*fields) for fields in structures]
    first = len(logits) - len(known)  # after any background channel
    deviations = slice_deviations(known, blending_mm, shape.orientation.permute(list(spacing))[0])
    if deviations and shape.image is not None:
        slabs = blended(logits.split(1, 1), shape.image, {first + index: each for index, each in deviations.items()})
        logits = torch.cat([slab.to(logits.dtype) for slab in slabs], 1)
    logits = resample_logits(logits, shape, old_spacing, spacing, planar)
    if one_piece:
        own = logits[first:]
        own.numpy()[:, stray_voxels(label_map(own, known).numpy(), known, one_piece)] = ABSENT_LOGIT
    return logits
