"""MoSE's gate in Triton. The codes exist only in registers, and the backward pass recomputes them.

Axes: B batch, P pixels, F gate features, E experts, K classes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_PIXELS, _EXPERTS = 64, 64  # the tile of the summing kernels
_STAGES = 2  # with more, float32 tiles outgrow the 99 kB of shared memory on consumer cards


@triton.jit
def _load(
    pointer: tl.tensor, rows: tl.tensor, row_count: tl.tensor, columns: tl.tensor, column_count: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A tile of a row-major matrix, with zeros beyond its edges."""
    inside = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    return tl.load(pointer + rows[:, None] * column_count + columns[None, :], inside, 0.0)


@triton.jit
def _add(
    pointer: tl.tensor, rows: tl.tensor, row_count: tl.tensor, columns: tl.tensor, column_count: tl.tensor,
    values: tl.tensor,
) -> None:  # fmt: skip
    inside = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    tl.atomic_add(pointer + rows[:, None] * column_count + columns[None, :], values, inside, sem="relaxed")


@triton.jit
def _product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def _codes(features: tl.tensor, weights: tl.tensor, bias: tl.tensor, experts: tl.tensor, E: tl.constexpr) -> tl.tensor:
    return _product(features, tl.trans(weights)) + tl.load(bias + experts, experts < E, 0.0)[None, :]


@triton.jit
def _find_thresholds(
    features: tl.tensor, weight: tl.tensor, bias: tl.tensor, thresholds: tl.tensor, rows: tl.tensor, top_k: tl.tensor,
    E: tl.constexpr, F: tl.constexpr, ROWS: tl.constexpr, ALL_EXPERTS: tl.constexpr,
) -> None:  # fmt: skip
    """Halfway between each pixel's last kept and first dropped magnitude, where rounding cannot tip the choice."""
    row, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, ALL_EXPERTS)
    codes = tl.zeros((ROWS, ALL_EXPERTS), tl.float32) + tl.load(bias + expert, expert < E, 0.0)[None, :]
    for start in tl.range(0, F, 16, num_stages=1):  # in steps, as all the weights at once outgrow shared memory
        column = start + tl.arange(0, 16)
        codes += _product(_load(features, row, rows, column, F), tl.trans(_load(weight, expert, E, column, F)))
    magnitudes = tl.abs(codes)
    bits = magnitudes.to(tl.int32, bitcast=True)
    last_kept = tl.zeros((ROWS,), tl.int32)
    for bit in range(30, -1, -1):  # non-negative floats order like their bit patterns
        candidate = last_kept | (1 << bit)
        last_kept = tl.where(tl.sum((bits >= candidate[:, None]).to(tl.int32), 1) >= top_k, candidate, last_kept)
    first_dropped = tl.max(tl.where(bits < last_kept[:, None], magnitudes, 0.0), 1)
    tl.store(thresholds + row, (last_kept.to(tl.float32, bitcast=True) + first_dropped) / 2, row < rows)


@triton.jit
def _keep(codes: tl.tensor, thresholds: tl.tensor, pixel: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Which codes are kept. Written as "not dropped", so that a NaN reaches the loss."""
    return ~(tl.abs(codes) < tl.load(thresholds + pixel, pixel < P, float("inf"))[:, None])


@triton.jit
def _sum_forward(
    features: tl.tensor, weight: tl.tensor, bias: tl.tensor, experts: tl.tensor, class_weights: tl.tensor,
    thresholds: tl.tensor, shapes: tl.tensor, usage: tl.tensor, P: tl.constexpr, E: tl.constexpr, F: tl.constexpr,
    K: tl.constexpr, PIXELS: tl.constexpr, EXPERTS: tl.constexpr, FEATURES: tl.constexpr, CLASSES: tl.constexpr,
) -> None:  # fmt: skip
    sample, pixel = tl.program_id(0), tl.program_id(1) * PIXELS + tl.arange(0, PIXELS)
    column, label = tl.arange(0, FEATURES), tl.arange(0, CLASSES)
    inputs = _load(features + sample * P * F, pixel, P, column, F)
    total = tl.zeros((PIXELS, CLASSES), tl.float32)
    for start in range(0, E, EXPERTS):
        expert = start + tl.arange(0, EXPERTS)
        codes = _codes(inputs, _load(weight, expert, E, column, F), bias, expert, E)
        codes = tl.where(_keep(codes, thresholds + sample * P, pixel, P), codes, 0.0)
        weighted = (codes * _load(experts, pixel, P, expert, E)).to(inputs.dtype)
        total += _product(weighted, tl.trans(_load(class_weights, label, K, expert, E)))
        tl.atomic_add(usage + expert, tl.sum(tl.abs(codes), 0), expert < E, sem="relaxed")
    _add(shapes + sample * P * K, pixel, P, label, K, total)


@triton.jit
def _sum_backward(
    features: tl.tensor, weight: tl.tensor, bias: tl.tensor, experts: tl.tensor, class_weights: tl.tensor,
    thresholds: tl.tensor, d_shapes: tl.tensor, d_usage: tl.tensor, d_features: tl.tensor, d_weight: tl.tensor,
    d_bias: tl.tensor, d_experts: tl.tensor, d_class_weights: tl.tensor, B: tl.constexpr, P: tl.constexpr,
    E: tl.constexpr, F: tl.constexpr, K: tl.constexpr, PIXELS: tl.constexpr, EXPERTS: tl.constexpr,
    FEATURES: tl.constexpr, CLASSES: tl.constexpr,
) -> None:  # fmt: skip
    expert, pixel = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS), tl.program_id(1) * PIXELS + tl.arange(0, PIXELS)
    column, label = tl.arange(0, FEATURES), tl.arange(0, CLASSES)
    weights, values = _load(weight, expert, E, column, F), _load(experts, pixel, P, expert, E)
    classes, pull = _load(class_weights, label, K, expert, E), tl.load(d_usage + expert, expert < E, 0.0)[None, :]
    weight_total, bias_total = tl.zeros((EXPERTS, FEATURES), tl.float32), tl.zeros((EXPERTS,), tl.float32)
    expert_total, class_total = tl.zeros((PIXELS, EXPERTS), tl.float32), tl.zeros((CLASSES, EXPERTS), tl.float32)
    for sample in range(B):
        inputs = _load(features + sample * P * F, pixel, P, column, F)
        upstream = _load(d_shapes + sample * P * K, pixel, P, label, K).to(inputs.dtype)
        codes = _codes(inputs, weights, bias, expert, E)
        kept = _keep(codes, thresholds + sample * P, pixel, P)
        codes, d_weighted = tl.where(kept, codes, 0.0), _product(upstream, classes)
        d_codes = tl.where(kept, d_weighted * values + tl.where(codes < 0, -pull, pull), 0.0)
        expert_total += d_weighted * codes
        class_total += _product(tl.trans(upstream), (codes * values).to(inputs.dtype))
        bias_total += tl.sum(d_codes, 0)
        weight_total += _product(tl.trans(d_codes.to(inputs.dtype)), inputs)
        _add(d_features + sample * P * F, pixel, P, column, F, _product(d_codes.to(inputs.dtype), weights))
    _add(d_experts, pixel, P, expert, E, expert_total)
    _add(d_weight, expert, E, column, F, weight_total)
    _add(d_class_weights, label, K, expert, E, class_total)
    tl.atomic_add(d_bias + expert, bias_total, expert < E, sem="relaxed")


def _sizes(features: Tensor, class_weights: Tensor) -> tuple[int, ...]:
    """P, E, F and K, then the tile's extent along each."""
    (_, pixels, width), (classes, experts) = features.shape, class_weights.shape
    return pixels, experts, width, classes, _PIXELS, _EXPERTS, _tile_extent(width), _tile_extent(classes)


def _tile_extent(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


class FusedGate(torch.autograd.Function):
    """Has the arguments and results of `mix_experts`."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, experts: Tensor, class_weights: Tensor, top_k: int
    ) -> tuple[Tensor, Tensor]:
        (batch, pixels, width), (classes, count) = features.shape, class_weights.shape
        features, weight, class_weights = (t.to(features.dtype).contiguous() for t in (features, weight, class_weights))
        thresholds, shapes, usage = (bias.new_zeros(s) for s in ((batch, pixels), (batch, pixels, classes), count))
        if top_k < count:
            extent = _tile_extent(count)
            _find_thresholds[(triton.cdiv(batch * pixels, 16),)](
                features, weight, bias, thresholds, batch * pixels, top_k, count, width, 16, extent,
                num_warps=min(16, max(1, extent // 256)),
            )  # fmt: skip
        inputs = features, weight, bias, experts.contiguous(), class_weights, thresholds
        grid = batch, triton.cdiv(pixels, _PIXELS)
        _sum_forward[grid](*inputs, shapes, usage, *_sizes(features, class_weights), num_stages=_STAGES)
        ctx.save_for_backward(*inputs)
        return shapes, usage

    @staticmethod
    def backward(ctx: Any, d_shapes: Tensor, d_usage: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        features, class_weights = inputs[0], inputs[4]
        gradients = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs[:5]]
        grid = triton.cdiv(class_weights.shape[1], _EXPERTS), triton.cdiv(features.shape[1], _PIXELS)
        upstream = d_shapes.contiguous(), d_usage.contiguous()
        sizes = len(features), *_sizes(features, class_weights)
        _sum_backward[grid](*inputs, *upstream, *gradients, *sizes, num_stages=_STAGES)
        return *gradients, None
