"""Muon for convolution kernels, and AdamW for all other parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nnunet_ext.kernels.hardware import fast_dtype

_POLYNOMIAL = 3.4445, -4.7750, 2.0315  # Muon's Newton-Schulz coefficients, as in torch.optim.Muon
_MOMENTUM, _ITERATIONS = 0.95, 5


class KernelMuon(torch.optim.AdamW):
    """In a group marked `muon`, each kernel moves along its orthogonalised momentum, with one row for each output.
    Kernels get no weight decay: they are normalised, so their scale has no effect.

    torch's own Muon takes only matrices, and would need a second optimiser beside it.
    """

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, **options)
        self._step_supports_amp_scaling = False  # the scaler must skip a step that overflowed, as ours would not

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        groups = self.param_groups
        for group in (group for group in groups if group.get("muon")):
            for kernel in (kernel for kernel in group["params"] if kernel.grad is not None):
                if not self.state[kernel]:  # AdamW expects a step in every state that it loads
                    self.state[kernel] = {"step": torch.zeros(()), "momentum": torch.zeros_like(kernel)}
                momentum = self.state[kernel]["momentum"]
                ahead = kernel.grad.lerp(momentum.lerp_(kernel.grad, 1 - _MOMENTUM), _MOMENTUM)
                kernel.sub_(orthogonalised(ahead.flatten(1)).view_as(kernel), alpha=group["lr"])
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups


def orthogonalised(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values pushed towards one."""
    a, b, c = _POLYNOMIAL
    dtype = torch.bfloat16 if fast_dtype(matrix.device) == torch.bfloat16 else torch.float32
    x: Tensor = (matrix / matrix.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
