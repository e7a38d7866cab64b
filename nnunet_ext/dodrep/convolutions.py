"""Weight-standardised convolutions: the plain one, and the mixture of diverse experts (MoDE).

Axes: T tasks, R rank, O output channels, I input channels, d h w kernel extent. Kernels are stored channels-last.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.convolution import convolve, prepare_kernel
from ..kernels.derived import Deriving


class StandardisedConv(Deriving):
    """A convolution whose kernel has zero mean and unit variance in each output channel."""

    def __init__(self, shape: Sequence[int], stride: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.stride = tuple(shape), tuple(stride)

    def raw_kernel(self, task: int) -> Tensor:
        """The kernel (O, d, h, w, I) before standardisation."""
        raise NotImplementedError

    def cache_key(self, task: int) -> int | None:
        """Equal for tasks that share a kernel."""
        return None

    def kernel(self, task: int) -> Tensor:
        """The kernel (O, d, h, w, I) that `task` convolves with."""
        raw = self.raw_kernel(task)
        return F.layer_norm(raw, raw.shape[1:], eps=1e-12)

    def forward(self, x: Tensor, task: int) -> Tensor:
        key = self.cache_key(task), x.dtype, x.shape[2:]
        return convolve(x, self.derived(key, lambda: prepare_kernel(self.kernel(task), x, self.stride)), self.stride)


class PlainConv(StandardisedConv):
    """One kernel for all tasks."""

    def __init__(self, inputs: int, outputs: int, extent: Sequence[int], stride: Sequence[int] = (1, 1, 1)) -> None:
        super().__init__((outputs, *extent, inputs), stride)
        self.weight = _new_kernel(outputs, extent, inputs)

    def raw_kernel(self, task: int) -> Tensor:
        return self.weight


class StemConv(PlainConv):
    """The first convolution, which is scaled but keeps its mean. Without one it would see edges and no intensity."""

    def kernel(self, task: int) -> Tensor:
        return F.rms_norm(self.weight, self.weight.shape[1:], eps=1e-12)


class LowRankKernel(nn.Module):
    """A kernel that starts at zero."""

    def __init__(self, inputs: int, outputs: int, extent: Sequence[int], rank: int) -> None:
        super().__init__()
        self.filters, self.mixing = _new_kernel(rank, extent, inputs), nn.Parameter(torch.zeros(outputs, rank))

    def forward(self) -> Tensor:
        return torch.einsum("or,rdhwi->odhwi", self.mixing, self.filters)


class MoDEConv(StandardisedConv):
    """Five experts, gated by the task: convolutions of size 1, 3 and 5, and average pools of 3 and 5 with a 1x1x1 each.

    `extent` is the size-3 expert's. Along an axis where it is 1, as for thick slices, all experts are flat. Tasks that
    were added after training come last, and each has a sixth, low-rank expert of its own.
    """

    def __init__(
        self, inputs: int, outputs: int, extent: Sequence[int], tasks: int, own_ranks: Sequence[int] = ()
    ) -> None:
        super().__init__((outputs, *(2 * side - 1 for side in extent), inputs), (1, 1, 1))
        self.conv1, self.pool3, self.pool5 = (_new_kernel(outputs, (1, 1, 1), inputs) for _ in range(3))
        self.conv3 = _new_kernel(outputs, extent, inputs)
        self.conv5 = _new_kernel(outputs, self.shape[1:4], inputs)
        self.gates = nn.Parameter(torch.zeros(tasks, 5, outputs))  # a linear layer on a one-hot code is a table
        self.own = nn.ModuleList(LowRankKernel(inputs, outputs, extent, rank) for rank in own_ranks)

    def cache_key(self, task: int) -> int:
        return task

    def raw_kernel(self, task: int) -> Tensor:
        """GatRep: the one kernel that equals the gated sum of the experts."""
        conv1, conv3, conv5, pool3, pool5 = self.gates[task].softmax(0)[..., None, None, None, None]
        small = _pooled(pool3 * self.pool3, self.conv3).addcmul(conv3, self.conv3)
        if (added := task - len(self.gates) + len(self.own)) >= 0:
            small = small + self.own[added]()
        large = _pooled(pool5 * self.pool5, self.conv5).addcmul(conv5, self.conv5)
        return _add_at_centre(large, _add_at_centre(small, conv1 * self.conv1))


def _new_kernel(outputs: int, extent: Sequence[int], inputs: int) -> nn.Parameter:
    bound = (inputs * math.prod(extent)) ** -0.5  # as torch starts its own convolutions
    return nn.Parameter(torch.empty(outputs, *extent, inputs).uniform_(-bound, bound))


def _pooled(pointwise: Tensor, like: Tensor) -> Tensor:
    """The value at every tap of an average pool as large as `like`, followed by `pointwise`."""
    return pointwise / like.shape[1:4].numel()


def _add_at_centre(large: Tensor, small: Tensor) -> Tensor:
    centre = [slice((big - side) // 2, (big + side) // 2) for big, side in zip(large.shape, small.shape)]
    large[tuple(centre)].add_(small)
    return large
