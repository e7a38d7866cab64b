"""The controller and the dynamic head that it generates.

Axes: B batch, C channels, D H W space, V voxels, N head width, M structures of one task.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import NormReLU

_FIRST_LOGIT = -4  # from a probability of one half, a small tumour's Dice has almost no gradient


class DynamicHead(nn.Module):
    """Three 1x1x1 layers, whose weights are a linear function of the pooled bottleneck and the task code.

    What the code selects is kept in tables, with a row for each task or for each structure of each task.
    """

    def __init__(self, bottleneck: int, channels: int, width: int, structure_counts: Sequence[int]) -> None:
        super().__init__()
        self.width, self.first_rows = width, [0, *itertools.accumulate(structure_counts)]
        self.pool_norm, self.norm, self.reduce = NormReLU(bottleneck), NormReLU(channels), nn.Linear(channels, width)
        hidden, outputs = _open_layers(width), _doubting_layers(self.first_rows[-1], width)

        def controller(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(*shape, bottleneck).uniform_(-0.1, 0.1) / bottleneck**0.5)

        self.hidden_weight = controller(len(hidden))
        self.hidden_bias = nn.Parameter(hidden.repeat(len(structure_counts), 1))
        self.output_weight, self.output_bias = controller(*outputs.shape), nn.Parameter(outputs)

    def summarise(self, bottleneck: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """What the heads of all tasks read: the pooled bottleneck (B, C) and reduced features (B, D, H, W, N)."""
        pooled = self.pool_norm(bottleneck).to(self.hidden_weight.dtype).mean((2, 3, 4))
        weight, bias = self.reduce.weight.to(features.dtype), self.reduce.bias.to(features.dtype)
        return pooled, F.linear(self.norm(features).movedim(1, -1), weight, bias)

    def forward(self, pooled: Tensor, reduced: Tensor, task: int) -> Tensor:
        """The logits (B, M, D, H, W) of `task`, from the results of `summarise`."""
        rows = slice(self.first_rows[task], self.first_rows[task + 1])
        hidden = F.linear(pooled, self.hidden_weight, self.hidden_bias[task]).unflatten(1, (2, self.width, -1))
        output = torch.einsum("bc,mnc->bmn", pooled, self.output_weight[rows]) + self.output_bias[rows]
        x = reduced.flatten(1, 3).mT
        x = _pointwise(_pointwise(x, hidden[:, 0]).relu(), hidden[:, 1]).relu()
        return _pointwise(x, output).to(pooled.dtype).view(*output.shape[:2], *reduced.shape[1:4])


def _open_layers(width: int) -> Tensor:
    """Two hidden layers that add one and change nothing else, so that no unit of so narrow a head starts dead."""
    return torch.stack([F.pad(torch.eye(width), (0, 1), value=shift) for shift in (1, 0)]).flatten()


def _doubting_layers(count: int, width: int) -> Tensor:
    """Random output layers (count, N + 1) that give `_FIRST_LOGIT` where the reduced features are zero."""
    weights = torch.randn(count, width) / width**0.5
    return torch.cat([weights, _FIRST_LOGIT - weights.sum(1, keepdim=True)], 1)


def _pointwise(x: Tensor, layer: Tensor) -> Tensor:
    """Apply to each sample of `x` (B, N, V) its own `layer` (B, outputs, N + 1), whose last column is the bias."""
    layer = layer.to(x.dtype)
    return torch.baddbmm(layer[..., -1:], layer[..., :-1], x)
