"""MoSE's gate: pick each pixel's strongest experts and sum them, without ever holding all the codes.

Axes: B batch, P pixels, F gate features, E experts, K classes.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .hardware import use_triton

_CODES_PER_CHUNK = {"cpu": 1 << 19, "other": 1 << 26}


def mix_experts(
    features: Tensor, weight: Tensor, bias: Tensor, experts: Tensor, class_weights: Tensor, top_k: int
) -> tuple[Tensor, Tensor]:
    """Shape logits (B, P, K), and each expert's usage (E,): the sum of its kept codes' magnitudes. Both float32.

    The codes are `features` (B, P, F) through a linear layer of `weight` (E, F) and `bias` (E,). Each pixel keeps the
    `top_k` of largest magnitude, and any that tie with the last. They weigh `experts` (P, E), which each class adds up
    with its `class_weights` (K, E). The arithmetic is in the type of `features`.
    """
    if use_triton(features):
        from .triton_gate import FusedGate

        fused: tuple[Tensor, Tensor] = FusedGate.apply(features, weight, bias, experts, class_weights, top_k)
        return fused
    if torch.compiler.is_compiling():
        return _mix_chunk(features, weight, bias, experts, class_weights, top_k, [])
    pixels = max(1, _CODES_PER_CHUNK["cpu" if features.is_cpu else "other"] // (len(features) * len(weight)))
    results = []
    for some_features, some_experts in zip(features.split(pixels, 1), experts.split(pixels)):
        arguments = (some_features, weight, bias, some_experts, class_weights, top_k, list[Tensor]())
        if torch.is_grad_enabled():
            results.append(checkpoint(_mix_chunk, *arguments, use_reentrant=False, preserve_rng_state=False))
        else:
            results.append(_mix_chunk(*arguments))
    shapes, usages = zip(*results)
    return torch.cat(shapes, 1), torch.stack(usages).sum(0)


def _mix_chunk(
    features: Tensor, weight: Tensor, bias: Tensor, experts: Tensor, class_weights: Tensor, k: int, memo: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """`memo` keeps the thresholds, so that recomputing the chunk for the backward pass skips the selection."""
    dtype = features.dtype
    codes = F.linear(features.contiguous(), weight.to(dtype), bias.to(dtype))
    if k < len(weight):
        magnitudes = codes.detach().abs()
        if not memo:
            memo.append(_kth_largest(magnitudes, k))
        codes = codes * magnitudes.ge_(memo[0])
    shapes = F.linear(codes * experts.to(dtype), class_weights.to(dtype))
    return shapes.float(), codes.abs().sum(1).float().sum(0)


def _kth_largest(magnitudes: Tensor, k: int) -> Tensor:
    """Along the last axis, which is kept with length 1."""
    if not magnitudes.is_cpu or torch.compiler.is_compiling():
        return magnitudes.topk(k, sorted=False).values.amin(-1, keepdim=True)
    # Non-negative floats order like their bit patterns, and numpy selects among integers with SIMD.
    bits = magnitudes.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[magnitudes.element_size()]).numpy()
    return torch.from_numpy(np.partition(bits, -k)[..., [-k]]).view(magnitudes.dtype)
