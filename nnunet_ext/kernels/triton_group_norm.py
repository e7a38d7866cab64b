"""Group normalisation and ReLU in Triton: two passes over the data each way, with no change of layout or type.

Axes: B batch, C channels. The first pass leaves per-channel sums for each span of voxels. A tiny kernel turns them
into coefficients, which the second pass applies.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_MOST_SPANS = 256
_TILE_ELEMENTS = 8192


@triton.jit
def _tile(start: tl.tensor, voxels: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    rows, columns = start + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return (tl.program_id(1).to(tl.int64) * voxels + rows) * C + columns, (rows < voxels) & (columns < C)


@triton.jit
def _row(pointer: tl.tensor, row: tl.tensor, C: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, COLUMNS)
    return tl.load(pointer + row * C + columns, columns < C, 0.0)[None, :]


@triton.jit
def _sum_spans(
    x: tl.tensor, gradient: tl.tensor, affine: tl.tensor, sums: tl.tensor, voxels: tl.tensor, C: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Forward: sums of x and x^2. Backward: sums of g and g x, where g is the gradient that ReLU lets through."""
    first, second = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    sample = tl.program_id(1)
    for tile in range(TILES):
        offsets, inside = _tile((tl.program_id(0) * TILES + tile) * ROWS, voxels, C, ROWS, COLUMNS)
        values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
        factor = values
        if BACKWARD:
            active = values * _row(affine, 2 * sample, C, COLUMNS) + _row(affine, 2 * sample + 1, C, COLUMNS) > 0
            factor = tl.where(active, tl.load(gradient + offsets, inside, 0.0).to(tl.float32), 0.0)
        first += factor
        second += factor * values
    columns = tl.arange(0, COLUMNS)
    target = sums + (sample * tl.num_programs(0) + tl.program_id(0)) * 2 * C + columns
    tl.store(target, tl.sum(first, 0), columns < C)
    tl.store(target + C, tl.sum(second, 0), columns < C)


@triton.jit
def _combine_group(
    sums: tl.tensor, weight: tl.tensor, bias: tl.tensor, moments: tl.tensor, affine: tl.tensor, results: tl.tensor,
    spans: tl.tensor, count: tl.tensor, epsilon: tl.tensor, C: tl.constexpr, WIDTH: tl.constexpr, SPANS: tl.constexpr,
    COLUMNS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Turn one group's sums into the coefficients of the second pass."""
    group, sample = tl.program_id(0), tl.program_id(1)
    channels, real = group * WIDTH + tl.arange(0, COLUMNS), tl.arange(0, COLUMNS) < WIDTH
    span = tl.arange(0, SPANS)[:, None]
    source, inside = sums + (sample * spans + span) * 2 * C + channels[None, :], (span < spans) & real[None, :]
    first, second = tl.sum(tl.load(source, inside, 0.0), 0), tl.sum(tl.load(source + C, inside, 0.0), 0)
    gamma, moment = tl.load(weight + channels, real, 0.0), moments + 2 * (sample * tl.num_programs(0) + group)
    if BACKWARD:
        mean, inverse_deviation = tl.load(moment), tl.load(moment + 1)
        weight_gradient = (second - mean * first) * inverse_deviation
        slope = -tl.sum(gamma * weight_gradient) * inverse_deviation * inverse_deviation / count
        offset = -slope * mean - tl.sum(gamma * first) * inverse_deviation / count
        target = results + sample * 4 * C + channels
        tl.store(target, slope + 0 * gamma, real)
        tl.store(target + C, offset + 0 * gamma, real)
        tl.store(target + 2 * C, weight_gradient, real)
        tl.store(target + 3 * C, first, real)
    else:
        mean = tl.sum(first) / count
        inverse_deviation = 1 / tl.sqrt(tl.maximum(tl.sum(second) / count - mean * mean, 0.0) + epsilon)
        tl.store(moment, mean)
        tl.store(moment + 1, inverse_deviation)
        scale = gamma * inverse_deviation
        tl.store(affine + sample * 2 * C + channels, scale, real)
        tl.store(affine + sample * 2 * C + C + channels, tl.load(bias + channels, real, 0.0) - mean * scale, real)


@triton.jit
def _apply_tile(
    x: tl.tensor, gradient: tl.tensor, affine: tl.tensor, results: tl.tensor, output: tl.tensor, voxels: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(1)
    offsets, inside = _tile(tl.program_id(0) * ROWS, voxels, C, ROWS, COLUMNS)
    values, scale = tl.load(x + offsets, inside, 0.0).to(tl.float32), _row(affine, 2 * sample, C, COLUMNS)
    normalised = values * scale + _row(affine, 2 * sample + 1, C, COLUMNS)
    if BACKWARD:
        passed = tl.where(normalised > 0, tl.load(gradient + offsets, inside, 0.0).to(tl.float32), 0.0)
        slope, offset = _row(results, 4 * sample, C, COLUMNS), _row(results, 4 * sample + 1, C, COLUMNS)
        tl.store(output + offsets, passed * scale + values * slope + offset, inside)
    else:
        tl.store(output + offsets, tl.where(normalised < 0, 0.0, normalised), inside)


def _run(
    x: Tensor, gradient: Tensor | None, weight: Tensor, bias: Tensor, moments: Tensor, affine: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Both passes. Forward fills `moments` (B, groups, 2) and `affine` (B, 2, C); backward reads them."""
    (batch, channels), voxels, groups = x.shape[:2], x.shape[2:].numel(), moments.shape[1]
    columns, width, backward = triton.next_power_of_2(channels), channels // groups, gradient is not None
    rows = _TILE_ELEMENTS // columns
    tiles = triton.cdiv(voxels, rows)
    tiles_per_span = triton.cdiv(tiles, _MOST_SPANS)
    spans = triton.cdiv(tiles, tiles_per_span)
    sums, results = affine.new_empty(batch, spans, 2, channels), affine.new_empty(batch, 4, channels)
    output = torch.empty_like(x)
    _sum_spans[spans, batch](
        x, gradient, affine, sums, voxels, channels, rows, columns, tiles_per_span, backward, num_warps=8
    )
    _combine_group[groups, batch](
        sums, weight, bias, moments, affine, results, spans, float(voxels * width), epsilon,
        channels, width, _MOST_SPANS, triton.next_power_of_2(width), backward,
    )  # fmt: skip
    _apply_tile[tiles, batch](x, gradient, affine, results, output, voxels, channels, rows, columns, backward)
    return output, results


class FusedGroupNormReLU(torch.autograd.Function):
    """Has the arguments of `group_norm_relu`, and epsilon."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last_3d)
        moments, affine = weight.new_empty(len(x), groups, 2), weight.new_empty(len(x), 2, len(weight))
        ctx.save_for_backward(x, weight, bias, moments, affine)
        return _run(x, None, weight, bias, moments, affine, epsilon)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor, None]:
        x, weight, bias, moments, affine = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last_3d)
        x_gradient, results = _run(x, gradient, weight, bias, moments, affine, 0.0)
        _, _, weight_gradient, bias_gradient = results.sum(0)
        return x_gradient, None, weight_gradient, bias_gradient, None
