"""nnU-Net's sliding window as a stream: logits leave as soon as no later tile reaches them.

Axes: B batch, C channels, K outputs, D H W the network's grid. A 2D network's tile is one whole slice.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from torch import Tensor

Predict = Callable[[Tensor], Tensor]
"""Tiles (B, C, ...) -> logits (B, K, ...)."""

_VOXELS_PER_BATCH = {"cpu": 300_000, "other": 2_400_000}


def tile_starts(shape: Sequence[int], patch: Sequence[int], step: float) -> list[list[int]]:
    """Along each axis of a volume of `shape`, once that is padded to the patch."""
    if len(patch) == 2:
        return [list(range(shape[0]))]
    return list(compute_steps_for_sliding_window([max(pair) for pair in zip(shape, patch)], patch, step))


def with_mirroring(predict: Predict, axes: Sequence[int]) -> Predict:
    """The mean over every way of mirroring along the spatial `axes`."""
    flips = [[axis + 2 for axis in some] for n in range(len(axes)) for some in itertools.combinations(axes, n + 1)]

    def mean(tiles: Tensor) -> Tensor:
        return sum((predict(tiles.flip(flip)).flip(flip) for flip in flips), predict(tiles)) / (len(flips) + 1)

    return mean if flips else predict


def logit_slabs(
    predict: Predict, image: Tensor, patch: Sequence[int], step: float, device: torch.device
) -> Iterator[Tensor]:
    """Consecutive slabs (K, d, H, W) of the logits of `image` (C, D, H, W), on `device`."""
    batch = max(1, _VOXELS_PER_BATCH["cpu" if device.type == "cpu" else "other"] // math.prod(patch))
    if len(patch) == 2:
        for slices in image.transpose(0, 1).split(batch):
            yield predict(slices.to(device)).transpose(0, 1)
        return

    starts, inside = tile_starts(image.shape[1:], patch, step), [slice(0, side) for side in image.shape]
    if any(side < extent for side, extent in zip(image.shape[1:], patch)):
        image, inside = pad_nd_image(image, patch, "constant", {"value": 0}, True)
    depth_weights, row_weights, column_weights = (_weights(*axis, device) for axis in zip(starts, patch))
    pending = None  # the sum so far, over the planes of the current layer of tiles
    for top, next_top in zip(starts[0], [*starts[0][1:], image.shape[1]]):
        layer, corners = image[:, top : top + patch[0]].to(device), list(itertools.product(*starts[1:]))
        for first in range(0, len(corners), batch):
            windows = {
                (y, x): (..., slice(y, y + patch[1]), slice(x, x + patch[2])) for y, x in corners[first : first + batch]
            }
            for ((y, x), window), logits in zip(
                windows.items(), predict(torch.stack([layer[w] for w in windows.values()]))
            ):
                if pending is None:
                    pending = logits.new_zeros(len(logits), *layer.shape[1:])
                pending[window].addcmul_(
                    logits, depth_weights[top][:, None, None] * (row_weights[y][:, None] * column_weights[x])
                )
        if pending is None:
            return
        done = next_top - top
        finished = pending[:, max(0, inside[1].start - top) : min(done, inside[1].stop - top), inside[2], inside[3]]
        yield finished.clone()
        for channel in pending:
            channel.copy_(channel.roll(-done, 0))[-done:] = 0


def _weights(starts: list[int], extent: int, device: torch.device) -> dict[int, Tensor]:
    """nnU-Net's Gaussian along one axis, for the tile at each start, scaled so that overlapping tiles sum to one.

    Both the Gaussian and the grid of tiles are products over axes, so these products are the normalised 3D weights.
    """
    gaussian = compute_gaussian((extent,), dtype=torch.float32, device=device)
    total = gaussian.new_zeros(starts[-1] + extent)
    for start in starts:
        total[start : start + extent] += gaussian
    return {start: gaussian / total[start : start + extent] for start in starts}
