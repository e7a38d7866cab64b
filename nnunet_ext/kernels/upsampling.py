"""Trilinear upsampling as one small matrix product per axis, which is quick in both directions on any device."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    """`F.interpolate(x, size, mode="trilinear")` for channels-last `x` (B, C, D, H, W)."""
    if torch.compiler.is_compiling():
        return F.interpolate(x, tuple(size), mode="trilinear")
    x = x.movedim(1, -1)
    for axis in (3, 2, 1):  # the innermost axis is the least efficient, so it gets the smallest tensor
        old, new = x.shape[axis], size[axis - 1]
        if old != new:
            columns = x.reshape(x.shape[:axis].numel(), old, -1)
            weights = _linear_weights(old, new, x.dtype, x.device).expand(len(columns), -1, -1)
            x = torch.bmm(weights, columns).view(*x.shape[:axis], new, *x.shape[axis + 1 :])
    return x.movedim(-1, 1)


@functools.cache  # never evicted: CUDA graphs hold the address
@torch.inference_mode(False)
def _linear_weights(old: int, new: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return F.interpolate(torch.eye(old)[None], new, mode="linear")[0].T.contiguous().to(device, dtype)
