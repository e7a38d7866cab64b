"""From a preprocessed scan to its masks, a slab at a time, so that no logits ever fill the scan's own grid."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import Tensor

from ..data.assembly import label_map, structure_masks
from ..data.geometry import Array
from ..data.masks import mask_of
from ..data.resampling import resample_slabs, spline_orders
from ..data.tasks import Structure, TaskTable
from ..errors import InputError
from ..files import OUR_KEY, Json
from .organs import OrganRules
from .strays import stray_voxels
from .tiling import logit_slabs, tile_starts, with_mirroring

_MOST_KEPT_KERNEL_SETS = 12  # one set for a task and fold takes 200 MB at the paper's size


@dataclass(frozen=True)
class Effort:
    """How much work goes into a prediction. The defaults are nnU-Net's."""

    mirroring: bool = True
    step: float = 0.5
    """The distance between tiles, as a share of the patch."""
    folds: int | None = None
    """How many of the networks take part, if not all."""

    def __post_init__(self) -> None:
        if not 0 < self.step <= 1:
            raise InputError(f"The step {self.step} is not valid. Give a share of the patch above 0 and up to 1.")


@dataclass
class Segmentation:
    """Arrays are in the axis order in which the scan was read. Their first axis follows `structures`."""

    structures: list[Structure]
    labels: Array
    voxels: list[int]
    """In each structure's own mask, which includes what lies inside it."""
    extras: dict[str, Array] = field(default_factory=dict)
    """Those of `masks`, `probabilities` and `shape_map` that were asked for."""
    agreement: float | None = None
    """The soft Dice between SAM's masks and any shape maps, over the structures that lie inside no other."""

    def erase(self, where: Array) -> None:
        lost = self.labels[where]
        self.voxels = [count - int(mask_of(lost, s.values).sum()) for count, s in zip(self.voxels, self.structures)]
        for array in self.labels, *(array for name, array in self.extras.items() if name != "shape_map"):
            np.copyto(array, array.dtype.type(0), where=where)


class Segmenter:
    """Runs an ensemble of `networks`, which are in eval mode on `device`."""

    def __init__(
        self, configuration: ConfigurationManager, table: TaskTable, networks: Sequence[Any], device: torch.device
    ) -> None:
        self.configuration, self.table, self.networks, self.device = configuration, table, networks, device
        self.planar = len(configuration.patch_size) == 2
        self.has_shape_map = self.planar and networks[0].experts is not None
        self.organs = OrganRules.of(configuration.configuration["resampling_fn_probabilities_kwargs"])

    def structures_of(self, tasks: Sequence[int]) -> list[Structure]:
        labelled = list(self.table.tasks.values())
        return [self.table.structures[index] for index in sorted({i for task in tasks for i in labelled[task]})]

    def tile_count(self, shape: Sequence[int], effort: Effort) -> int:
        """For a scan of `shape` (D, H, W) on the network's grid."""
        return math.prod(map(len, tile_starts(shape, self.configuration.patch_size, effort.step)))

    def logit_slabs(
        self,
        image: Array,
        tasks: Sequence[int],
        effort: Effort,
        shape_map: bool = False,
        on_tiles: Callable[[int], object] = int,
    ) -> Iterator[Tensor]:
        """Slabs of logits on the network's grid: those of `structures_of(tasks)`, then those of any `shape_map`."""
        mirror_axes = self.configuration.configuration[OUR_KEY]["mirror_axes"] if effort.mirroring else []
        arguments = {"shape_map": shape_map} if self.planar else {"tasks": tasks}
        networks = self.networks[: effort.folds]
        keep_kernels = len(networks) == 1 or len(tasks) * len(networks) <= _MOST_KEPT_KERNEL_SETS

        def ensemble(tiles: Tensor) -> Tensor:
            total = tiles.new_zeros(())
            for network in networks:
                total = total + with_mirroring(partial(network.predict, **arguments), mirror_axes)(tiles)
                if not keep_kernels:
                    network.release()
            on_tiles(len(tiles))
            return total.div_(len(networks))

        return logit_slabs(ensemble, torch.from_numpy(image), self.configuration.patch_size, effort.step, self.device)

    @torch.inference_mode()
    def segment(
        self,
        image: Array,
        properties: Json,
        tasks: Sequence[int],
        effort: Effort,
        extras: Sequence[str] = (),
        on_tiles: Callable[[int], object] = int,
        keep_strays: bool = False,
    ) -> Segmentation:
        """`image` and `properties` come from the preprocessor. `on_tiles` hears of each batch of finished tiles."""
        structures, shape = self.structures_of(tasks), properties["shape_after_cropping_and_before_resampling"]
        count, orientation = len(structures), shape.orientation
        exclusive = self.planar and not self.table.overlapping

        overlaps: list[Tensor] = []

        def examined(slabs: Iterator[Tensor]) -> Iterator[Tensor]:
            for slab in slabs:
                if not slab.sum().isfinite():
                    raise InputError("The network's output is not finite. Check the scan's values and the checkpoint.")
                if self.has_shape_map:
                    overlaps.append(_overlap(slab, exclusive))
                yield slab if "shape_map" in extras else slab[:count]

        full = properties["shape_before_cropping"]
        arrays = {name: np.zeros((count, *full), bool if name == "masks" else np.float16) for name in extras}
        arrays["labels"] = np.zeros(full, np.uint8)
        z, y, x = (slice(*bounds) for bounds in properties["bbox_used_for_cropping"])
        views = {name: orientation.apply(array[..., z, y, x]) for name, array in arrays.items()}
        spacing = orientation.permute(properties["spacing"])
        orders = spline_orders(1, self.configuration.spacing, spacing, self.planar)
        slabs = examined(self.logit_slabs(image, tasks, effort, self.has_shape_map, on_tiles))
        slabs = self.organs.refined(slabs, image, structures, spacing[0])
        start, voxels = 0, np.zeros(count, np.int64)
        for slab in resample_slabs(slabs, image.shape[1:], orientation.permute(shape), orders):
            logits = slab[:count]
            parts = {"labels": label_map(logits, structures)}
            if exclusive:
                parts["masks"] = torch.stack([parts["labels"] == structure.value for structure in structures])
            else:
                parts["masks"] = structure_masks(logits, structures)
            for name, source in ("probabilities", logits), ("shape_map", slab[count:]):
                if name in extras:
                    parts[name] = _probabilities(source, exclusive).half()
            voxels += [int(mask.count_nonzero()) for mask in parts["masks"]]
            for name, view in views.items():
                view[..., start : start + slab.shape[1], :, :] = parts[name].cpu().numpy()
            start += slab.shape[1]
        result = Segmentation(structures, arrays.pop("labels"), voxels.tolist(), arrays)
        if overlaps:
            outermost = [index for index, each in enumerate(structures) if each.is_outermost(structures)]
            shared, total = torch.stack(overlaps)[..., outermost].sum((0, 2)).tolist()
            result.agreement = 2 * shared / total if total else 1.0
        if self.organs.one_piece and not keep_strays:
            result.erase(stray_voxels(result.labels, structures, self.organs.one_piece))
        return result


def _overlap(logits: Tensor, exclusive: bool) -> Tensor:
    """Each structure's two sums (2, K) of a soft Dice between the halves of `logits`, at a quarter resolution."""
    masks, shapes = (_probabilities(half, exclusive) for half in logits[..., ::4, ::4].chunk(2))
    return torch.stack([masks * shapes, masks + shapes]).flatten(2).sum(2)


def _probabilities(logits: Tensor, exclusive: bool) -> Tensor:
    """Exclusive classes share a softmax with a background whose logit is zero."""
    return torch.cat([torch.zeros_like(logits[:1]), logits]).softmax(0)[1:] if exclusive else logits.sigmoid()
