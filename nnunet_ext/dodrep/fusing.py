"""DoDRepNet after GatRep: each task's experts, gates and standardisation folded into ordinary kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .convolutions import StandardisedConv
from .network import DoDRepNet


class FusedConv(StandardisedConv):
    """Holds finished kernels (tasks, O, d, h, w, I), or a single one if it never depended on the task."""

    def __init__(self, kernels: Tensor, stride: Sequence[int]) -> None:
        super().__init__(kernels.shape[1:], stride)
        self.kernels = nn.Parameter(kernels, requires_grad=False)

    def cache_key(self, task: int) -> int | None:
        return task if len(self.kernels) > 1 else None

    def kernel(self, task: int) -> Tensor:
        return self.kernels[self.cache_key(task) or 0]


class FusedDoDRepNet(DoDRepNet):
    """Takes DoDRepNet's arguments. The controller stays, as it depends on the image."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        tasks = range(len(self.task_structures))
        for name, conv in _convolutions(self).items():
            self.set_submodule(
                name, FusedConv(torch.empty(len({*map(conv.cache_key, tasks)}), *conv.shape), conv.stride)
            )


@torch.no_grad()
def fused_weights(network: DoDRepNet, tasks: Sequence[int]) -> dict[str, Tensor]:
    """The weights of a `FusedDoDRepNet` that has only `tasks`."""
    convolutions = _convolutions(network)
    inside = tuple(f"{name}." for name in convolutions)
    weights = {key: value for key, value in network.state_dict().items() if not key.startswith(inside)}
    for name, conv in convolutions.items():
        distinct = {conv.cache_key(task): task for task in tasks}.values()
        weights[f"{name}.kernels"] = torch.stack([conv.kernel(task) for task in distinct])
    rows = [row for task in tasks for row in range(*network.head.first_rows[task : task + 2])]
    for table, kept in ("hidden_bias", list(tasks)), ("output_weight", rows), ("output_bias", rows):
        weights[f"head.{table}"] = weights[f"head.{table}"][kept]
    return weights


def _convolutions(network: DoDRepNet) -> dict[str, StandardisedConv]:
    return {name: module for name, module in network.named_modules() if isinstance(module, StandardisedConv)}
