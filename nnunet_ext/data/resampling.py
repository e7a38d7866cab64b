"""nnU-Net's resampling, as one banded matrix product per axis.

Spline interpolation is linear and separable, so the values are those of nnU-Net's `resample_data_or_seg_to_shape`,
cubic ones included, in a fraction of the time. The `resample_` functions have the signature that plans call.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from scipy import ndimage
from torch import Tensor

from .geometry import Array, Orientation

_BAND_ROWS = 48
_SLAB_PLANES = 8
_EDGE = 12  # the samples with which scipy extends a signal before fitting a cubic spline


class OrientedShape(tuple[int, ...]):
    """A shape in the reader's axis order, with the way from there to the network's.

    The shape is all that nnU-Net tells `resample_logits` about a case, so the orientation travels with it. So does the
    preprocessed `image` where `OrganRules` need it, but only between processes: a copy that is saved holds no scan.
    """

    orientation: Orientation
    image: Array | None = None

    @classmethod
    def of(cls, shape: Sequence[int], orientation: Orientation, image: Array | None = None) -> Self:
        oriented = cls(shape)
        oriented.orientation, oriented.image = orientation, image
        return oriented

    def __getstate__(self) -> dict[str, Any]:
        return {"orientation": self.orientation}


ForkingPickler.register(OrientedShape, lambda shape: (OrientedShape.of, (tuple(shape), shape.orientation, shape.image)))


def spline_orders(order: int, old_spacing: Sequence[float], new_spacing: Sequence[float], planar: bool) -> list[int]:
    """`order` for each axis, but like nnU-Net, nearest neighbour across thick slices. A 2D network keeps its slices."""
    separate, thick = determine_do_sep_z_and_axis(False if planar else None, old_spacing, new_spacing)
    return [0 if separate and axis == thick else order for axis in range(3)]


def resample_image(
    data: Array, new_shape: Sequence[int], old_spacing: Sequence[float], new_spacing: Sequence[float], planar: bool
) -> Array:
    """Cubic resampling of float32 `data` (C, z, y, x), kept within each channel's range."""
    orders = spline_orders(3, old_spacing, new_spacing, planar)
    image = torch.from_numpy(data)
    if tuple(new_shape) == image.shape[1:]:
        return data
    resampled = _gather(resample_slabs(image.split(4 * _SLAB_PLANES, 1), image.shape[1:], new_shape, orders), new_shape)
    for channel, source in zip(resampled, data):
        channel.clamp_(float(source.min()), float(source.max()))
    return resampled.numpy()


def resample_labels(
    data: Array, new_shape: Sequence[int], old_spacing: Sequence[float], new_spacing: Sequence[float], planar: bool
) -> Array:
    """Give each voxel the label of `data` (1, z, y, x) whose linearly resampled mask is the largest there."""
    if tuple(new_shape) == data.shape[1:]:
        return data
    orders = spline_orders(1, old_spacing, new_spacing, planar)
    matrices = [_matrix(*axis) for axis in zip(data.shape[1:], new_shape, orders)]
    labels, largest = torch.zeros(*new_shape, dtype=torch.int16), torch.zeros(*new_shape)
    for value, box in enumerate(ndimage.find_objects(data[0].astype(np.int32) + 1)):  # each label only where it is
        if box is None:
            continue
        reach = [_support(matrix[:, source].T) for matrix, source in zip(matrices, box)]
        share = torch.from_numpy((data[0][box] == value).astype(np.float32))
        if all(span.stop > span.start for span in reach):
            for axis, (matrix, source, target) in enumerate(zip(matrices, box, reach)):
                share = _transform(share, matrix[target, source], axis)
            labels[tuple(reach)].masked_fill_(share >= largest[tuple(reach)].clamp(min=1e-6), value)
            largest[tuple(reach)].clamp_(min=share)
    return labels.numpy()[None]


def resample_logits(
    data: Array | Tensor, shape: OrientedShape, old_spacing: Sequence[float], spacing: Sequence[float], planar: bool
) -> Tensor:
    """Take logits (K, z, y, x) from the network's grid and axis order back to the reader's."""
    orientation, logits = shape.orientation, torch.as_tensor(data)
    new_shape = orientation.permute(shape)
    orders = spline_orders(1, old_spacing, orientation.permute(list(spacing)), planar)
    slabs = (slab.float() for slab in logits.split(_SLAB_PLANES, 1))
    resampled = _gather(resample_slabs(slabs, logits.shape[1:], new_shape, orders), new_shape)
    return torch.from_numpy(orientation.inverse().apply(resampled.numpy()).copy())


def resample_slabs(
    slabs: Iterable[Tensor], old_shape: Sequence[int], new_shape: Sequence[int], orders: Sequence[int]
) -> Iterator[Tensor]:
    """Resample a volume that arrives as consecutive slabs (C, z, y, x), holding only the planes still needed."""
    across, *within = (_matrix(*axis) for axis in zip(old_shape, new_shape, orders))
    incoming, held, first_held, end = iter(slabs), list[Tensor](), 0, 0
    for rows in across.split(_SLAB_PLANES):
        needed = _support(rows)
        while end < needed.stop:
            held.append(next(incoming))
            end += held[-1].shape[1]
        planes = (held[0] if len(held) == 1 else torch.cat(held, 1))[:, needed.start - first_held :]
        held, first_held = [planes], needed.start
        slab = planes[:, : needed.stop - needed.start]
        if old_shape[0] != new_shape[0]:
            slab = _transform(slab, rows[:, needed], 1)
        for axis, matrix in enumerate(within, 2):
            if len(matrix) != slab.shape[axis]:
                slab = _transform(slab, matrix, axis)
        yield slab


def _gather(slabs: Iterable[Tensor], shape: Sequence[int]) -> Tensor:
    whole, start = torch.empty(0), 0
    for slab in slabs:
        if start == 0:
            whole = slab.new_empty(len(slab), *shape)
        whole[:, start : start + slab.shape[1]] = slab
        start += slab.shape[1]
    return whole


def _transform(x: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """Multiply `x` by a banded `matrix` along `axis`, a band at a time, so that time is linear in the length."""
    columns, on_device, parts = x.reshape(x.shape[:axis].numel(), x.shape[axis], -1), matrix.to(x.device), []
    for start in range(0, len(matrix), _BAND_ROWS):
        rows = slice(start, start + _BAND_ROWS)
        band = _support(matrix[rows])
        if columns.shape[2] == 1:
            parts.append(columns[:, band, 0] @ on_device[rows, band].T)
        else:
            parts.append(torch.bmm(on_device[rows, band].expand(len(columns), -1, -1), columns[:, band]))
    return torch.cat(parts, 1).view(*x.shape[:axis], len(matrix), *x.shape[axis + 1 :])


def _support(matrix: Tensor) -> slice:
    """The columns between the first and the last that are not all zero."""
    used = np.flatnonzero(matrix.numpy().any(0))
    return slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0, 0)


@functools.lru_cache(maxsize=16)
def _matrix(old: int, new: int, order: int) -> Tensor:
    """(new, old): what a spline of `order` through `old` voxels gives at the centres of `new` over the same extent."""
    if old == new:
        return torch.eye(old)
    positions = (np.arange(new) + 0.5) * (old / new) - 0.5 + _EDGE
    coefficients = np.pad(np.eye(old), ((_EDGE, _EDGE), (0, 0)), "edge")
    left = np.floor(positions).astype(int)
    t = (positions - left)[:, None]
    if order == 0:
        weights = coefficients[np.floor(positions + 0.5).astype(int)]
    elif order == 1:
        weights = (1 - t) * coefficients[left] + t * coefficients[left + 1]
    else:
        coefficients = ndimage.spline_filter1d(coefficients, 3, axis=0, mode="nearest")
        basis = (1 - t) ** 3, 3 * t**3 - 6 * t**2 + 4, -3 * t**3 + 3 * t**2 + 3 * t + 1, t**3
        weights = np.sum([share / 6 * coefficients[left + offset] for offset, share in enumerate(basis, -1)], 0)
    return torch.from_numpy(np.where(np.abs(weights) < 1e-7, 0, weights).astype(np.float32))
