"""Sums over the processes of a distributed run, which losses and their gradients share."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed.nn.functional import all_reduce


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def global_sum(tensor: Tensor) -> Tensor:
    """The sum over all processes. Each gets the gradient of all their equal losses, which DDP's averaging undoes."""
    total: Tensor = all_reduce(tensor) if is_distributed() else tensor
    return total
