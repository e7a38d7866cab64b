"""Gives the stock predictor what `Segmenter` does for one-piece organs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.assembly import ABSENT_LOGIT, label_map
from ..data.geometry import Array
from ..data.resampling import OrientedShape, resample_logits
from ..data.tasks import Structure
from .organs import OrganRules
from .strays import stray_voxels


def resample_organ_logits(
    data: Array | Tensor,
    shape: OrientedShape,
    old_spacing: Sequence[float],
    spacing: Sequence[float],
    planar: bool,
    structures: Sequence[Sequence[Any]],
    **organ_rules: Any,
) -> Tensor:
    """`resample_logits` for MoSE's plans: the last step of a stock prediction that sees the plans."""
    logits, known = torch.as_tensor(data), [Structure(*fields) for fields in structures]
    rules, first = OrganRules(**organ_rules), len(logits) - len(known)  # after any background channel
    if shape.image is not None:
        slice_mm = shape.orientation.permute(list(spacing))[0]
        slabs = rules.refined(logits.split(1, 1), shape.image, known, slice_mm, first)
        logits = torch.cat([slab.to(logits.dtype) for slab in slabs], 1)
    logits = resample_logits(logits, shape, old_spacing, spacing, planar)
    if rules.one_piece:
        own = logits[first:]
        own.numpy()[:, stray_voxels(label_map(own, known).numpy(), known, rules.one_piece)] = ABSENT_LOGIT
    return logits
