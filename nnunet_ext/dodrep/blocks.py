"""The pre-activation residual block. Tensors are (batch, channels, depth, height, width), channels-last."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..kernels.group_norm import group_norm_relu
from .convolutions import PlainConv, StandardisedConv

ConvFactory = Callable[[int, int, Sequence[int]], StandardisedConv]
"""Input channels, output channels and the plain kernel's extent -> a convolution."""


class NormReLU(nn.Module):
    """GroupNorm in 16 groups, or as many as leave two channels in each, then ReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.groups = math.gcd(16, channels // 2)
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return group_norm_relu(x, self.groups, self.weight, self.bias)


class ResidualBlock(nn.Module):
    """Two convolutions from `conv`. With a stride, the first is plain."""

    def __init__(
        self, inputs: int, outputs: int, extent: Sequence[int], conv: ConvFactory, stride: Sequence[int] = (1, 1, 1)
    ) -> None:
        super().__init__()
        strided = max(stride) > 1
        self.first_norm, self.second_norm = NormReLU(inputs), NormReLU(outputs)
        self.first = PlainConv(inputs, outputs, extent, stride) if strided else conv(inputs, outputs, extent)
        self.second = conv(outputs, outputs, extent)
        self.project = PlainConv(inputs, outputs, (1, 1, 1), stride) if strided or inputs != outputs else None

    def forward(self, x: Tensor, task: int) -> Tensor:
        active = self.first_norm(x)
        shortcut = x if self.project is None else self.project(active, task)
        residual: Tensor = self.second(self.second_norm(self.first(active, task)), task)
        return shortcut + residual
