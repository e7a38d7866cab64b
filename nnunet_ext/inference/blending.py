"""Blending a solid organ's logits with those of nearby slices, wherever the slices look alike.

A 2D network errs differently in each slice, while the organ changes slowly. This is a bilateral filter across slices.

Axes: K outputs, C image channels, D slices, N nearby slices, H W a slice.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.geometry import Array
from ..data.tasks import Structure

_ALIKE = 0.08  # the deviation of the weight over intensity, in images from 0 to 1
_REACH = 1.5  # in deviations of the weight over distance
_MOST_SLICES = 12  # to either side
_GUIDE_WIDTH = 3


def slice_deviations(
    structures: Sequence[Structure], blending_mm: Mapping[str, float], slice_mm: float
) -> dict[int, float]:
    """By position in `structures`, in slices, for those whose blending reaches the next slice."""
    deviations = (blending_mm.get(structure.name, 0) / slice_mm for structure in structures)
    return {index: min(each, _MOST_SLICES / _REACH) for index, each in enumerate(deviations) if _REACH * each >= 1}


def blended(slabs: Iterable[Tensor], image: Array, deviations: Mapping[int, float]) -> Iterator[Tensor]:
    """Consecutive `slabs` (K, d, H, W) of the logits of `image` (C, D, H, W). Only outputs in `deviations` change."""
    if not deviations:
        yield from slabs
        return
    incoming, reach = with_guides(slabs, image, _GUIDE_WIDTH), int(_REACH * max(deviations.values()))
    held: dict[int, tuple[Tensor, Tensor]] = {}
    for index in range(image.shape[1]):
        nearby = range(max(0, index - reach), min(image.shape[1], index + reach + 1))
        held = {number: held.get(number) or next(incoming) for number in nearby}
        result, guide = held[index][0].clone(), held[index][1]
        alike = _bell((torch.stack([other for _, other in held.values()]) - guide).square().mean(1), _ALIKE)  # N H W
        distances = (torch.arange(nearby.start, nearby.stop, device=guide.device) - index).abs()[:, None, None]
        for output, deviation in deviations.items():
            weights = alike * (_bell(distances**2, deviation) * (distances <= _REACH * deviation))
            logits = torch.stack([plane[output] for plane, _ in held.values()])
            result[output] = (weights * logits).sum(0) / weights.sum(0)
        yield result[:, None]


def with_guides(slabs: Iterable[Tensor], image: Array, width: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each slice's logits (K, H, W), and its image (C, H, W) with less noise: the mean over squares of this `width`."""
    for index, logits in enumerate(plane for slab in slabs for plane in slab.float().unbind(1)):
        pixels = torch.from_numpy(image[:, index]).to(logits)
        yield logits, F.avg_pool2d(pixels, width, 1, width // 2, count_include_pad=False)


def _bell(squares: Tensor, deviation: float) -> Tensor:
    return (squares * (-0.5 / deviation**2)).exp()
