"""From one logit for each structure to masks and to a single label map."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .tasks import Structure

ABSENT_LOGIT = -30.0


def label_map(logits: Tensor, structures: Sequence[Structure]) -> Tensor:
    """Logits (K, ...) -> label values (...). An inner structure beats the one around it, else the more confident."""
    labels, best = torch.zeros_like(logits[0], dtype=torch.uint8), torch.zeros_like(logits[0])
    for own, structure in zip(logits, structures):
        for inner, other in zip(logits, structures):
            if structure.contains(other):
                own = own.masked_fill(inner > 0, 0)
        labels.masked_fill_(own > best, structure.value)
        best.clamp_(min=own)
    return labels


def structure_masks(logits: Tensor, structures: Sequence[Structure]) -> Tensor:
    """Logits (K, ...) -> masks (K, ...), which may overlap. Each includes the structures inside it."""
    masks = logits > 0
    for outer, structure in enumerate(structures):
        for inner, other in enumerate(structures):
            if structure.contains(other):
                masks[outer] |= masks[inner]
    return masks
