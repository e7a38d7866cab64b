"""Weighing an organ's logits by how usual each pixel's intensity is within that organ, in the same scan.

Contrast agent changes an organ's density from scan to scan, so the network cannot rely on it. Within one scan it is
steady, and settles the pixels that the network is unsure of.

Axes: K outputs, D slices, H W a slice.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from ..data.geometry import Array
from .blending import with_guides

_BINS, _GUIDE_WIDTH = 64, 5
_MOST_GAINED, _MOST_LOST = 1.5, 4.5  # a lesion that the network is sure of stays in its organ


def weighed(slabs: Iterable[Tensor], image: Array, weights: Mapping[int, float]) -> Iterator[Tensor]:
    """Consecutive `slabs` (K, d, H, W) of the logits of `image` (1, D, H, W). Only outputs in `weights` change.

    The histograms are of the whole scan, so all logits are held until the last has come.
    """
    if not weights:
        yield from slabs
        return
    held = [
        (logits.half(), (guide[0] * _BINS).clamp(0, _BINS - 1).byte())
        for logits, guide in with_guides(slabs, image, _GUIDE_WIDTH)
    ]
    changes = {output: weight * _evidence(held, output) for output, weight in weights.items()}
    for logits, bins in held:
        result = logits.float()
        for output, change in changes.items():
            result[output] += change[bins.long()]
        yield result[:, None]


def _evidence(slices: list[tuple[Tensor, Tensor]], output: int) -> Tensor:
    """For each bin, the change in logit: the log of its count in the organ, relative to the fullest bin's."""
    counts = torch.stack([bins[logits[output] > 0].bincount(minlength=_BINS) for logits, bins in slices]).sum(0)
    return ((counts / counts.max().clamp(min=1)).log() + _MOST_GAINED).clamp(min=-_MOST_LOST)
