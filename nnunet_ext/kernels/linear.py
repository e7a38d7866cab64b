"""Linear layers that prepare their weights once, where torch would convert and rearrange them on every call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .derived import Deriving
from .hardware import fast_dtype


class PreparedLinear(Deriving, nn.Linear):
    """Keeps its weights in autocast's type. On a CPU, those that stand still are also kept in oneDNN's own layout."""

    def forward(self, input: Tensor) -> Tensor:
        device, training = input.device.type, torch.is_grad_enabled() and self.weight.requires_grad
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
        packable = input.is_cpu and not training and not torch.compiler.is_compiling()
        if packable and dtype == torch.bfloat16 == fast_dtype(input.device):
            product: Tensor = _PackedProduct.apply(input.to(dtype), self)
            return product
        return F.linear(input, *self.derived(dtype, lambda: (self.weight.to(dtype), self.bias.to(dtype))))

    def packed_product(self, x: Tensor, backward: bool) -> Tensor:
        def pack() -> tuple[Tensor, Tensor | None]:
            weight, bias = (self.weight.T, None) if backward else (self.weight, self.bias.to(x.dtype))
            return torch.ops.mkldnn._reorder_linear_weight(weight.to(x.dtype).contiguous()), bias

        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, *self.derived(backward, pack), "none", [], "")
        return product


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PreparedLinear) -> Tensor:
        ctx.layer = layer
        return layer.packed_product(x, backward=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.packed_product(gradient, backward=True), None


def prepare_linears(network: nn.Module) -> None:
    """Turn every `nn.Linear` in `network` into a `PreparedLinear`, keeping its weights and their names."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = PreparedLinear
