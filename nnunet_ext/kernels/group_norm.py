"""Group normalisation followed by ReLU, on channels-last tensors.

Axes: B batch, V voxels, G groups, N channels of a group, C = G N channels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .hardware import use_triton

EPSILON = 1e-5


def group_norm_relu(x: Tensor, groups: int, weight: Tensor, bias: Tensor) -> Tensor:
    """`relu(group_norm(x))` for `x` (B, C, D, H, W) of any float type, with float32 `weight` and `bias` (C,)."""
    result: Tensor
    if use_triton(x):
        from .triton_group_norm import FusedGroupNormReLU

        result = FusedGroupNormReLU.apply(x, groups, weight, bias, EPSILON)
    elif x.is_cpu and not torch.compiler.is_compiling():
        result = _CpuGroupNormReLU.apply(x.contiguous(memory_format=torch.channels_last_3d), groups, weight, bias)
    else:
        result = F.group_norm(x, groups, weight.to(x.dtype), bias.to(x.dtype), EPSILON).relu()
    return result


class _CpuGroupNormReLU(torch.autograd.Function):
    """torch's forward pass. Its backward pass is not vectorised for groups as narrow as ours, and ten times slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int, weight: Tensor, bias: Tensor) -> Tensor:
        sizes = len(x), len(weight), x.shape[2:].numel(), groups
        y, mean, inverse_deviation = torch.native_group_norm(x, weight, bias, *sizes, EPSILON)
        ctx.save_for_backward(x, y.relu_(), weight, mean[..., None], inverse_deviation[..., None])
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        x, y, weight, mean, inverse_deviation = ctx.saved_tensors
        shape = x.movedim(1, -1).shape
        x, y, gradient = (tensor.movedim(1, -1).flatten(1, 3) for tensor in (x, y, gradient))  # (B, V, C)
        gradient = torch.ops.aten.threshold_backward(gradient.contiguous(), y, 0)

        weight = weight.view(mean.shape[1], -1)  # (G, N)
        d_bias, product = (t.sum(1).to(weight.dtype).view(-1, *weight.shape) for t in (gradient, gradient * x))
        d_weight = (product - mean * d_bias) * inverse_deviation
        scale = weight * inverse_deviation
        slope = -(scale * d_weight).mean(-1, keepdim=True) * inverse_deviation / x.shape[1]
        offset = -slope * mean - (scale * d_bias).mean(-1, keepdim=True) / x.shape[1]

        scale, slope, offset = (t.expand_as(scale).flatten(1)[:, None].to(x.dtype) for t in (scale, slope, offset))
        d_x = torch.addcmul(offset, x, slope).addcmul_(gradient, scale)
        return d_x.view(shape).movedim(-1, 1), None, d_weight.sum(0).flatten(), d_bias.sum(0).flatten()
