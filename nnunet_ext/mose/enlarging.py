"""From logits at a quarter of the slice's size to its pixels.

Axes: B batch, K classes, S slice side.
"""

import torch.nn.functional as F
from torch import Tensor

_FACTOR = 4
_FLAT_VARIANCE = 1e-3  # of a guide in [0, 1]; below this, a neighbourhood has no edge to follow


def enlarged(coarse: Tensor) -> Tensor:
    return F.interpolate(coarse.contiguous(), scale_factor=_FACTOR, mode="bilinear")


def enlarged_along_edges(logits: Tensor, guide: Tensor, strength: Tensor) -> Tensor:
    """A guided filter, from `logits` (B, K, S/4, S/4) and a `guide` (B, 1, S, S) to (B, K, S, S).

    Each neighbourhood's logits are fitted as a linear function of the guide, which is then read at every pixel. The fit
    blurs what the guide does not show, so each class has a `strength` (K,): at 0, the result is `enlarged(logits)`.
    """
    guide, strength = _mean_nearby(guide), strength[:, None, None]
    small = F.avg_pool2d(guide, _FACTOR)
    mean_guide, mean_logits = _mean_nearby(small), _mean_nearby(logits)
    covariance = _mean_nearby(small * logits) - mean_guide * mean_logits
    slope = covariance / (_mean_nearby(small**2) - mean_guide**2 + _FLAT_VARIANCE)
    intercept = _mean_nearby(mean_logits - slope * mean_guide)
    return enlarged(logits + strength * (intercept - logits)).addcmul(enlarged(strength * _mean_nearby(slope)), guide)


def _mean_nearby(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, 3, 1, 1, count_include_pad=False)
