"""Seeded batches from nnU-Net's loader. Batch n depends only on the seed and n, so a resumed run sees the same ones."""

import random
import signal
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from nnunet_ext.data.augmentation import without_structures
from nnunet_ext.data.geometry import Array
from nnunet_ext.files import Json

_PAINTED_OUT = 0.6


class WholeSliceLoader(nnUNetDataLoader):
    """Chooses only the slice. The stock loader would also centre the patch on the organ, and favour its large slices.

    Scans that were cut to their structures teach that every slice holds one. So the share `empty_share` of their
    random slices is one of the outermost, and most of those imitate what lies beyond, with their structures painted
    out. The rest stay as they are, or the network would learn to leave a structure's ends empty too.
    """

    def __init__(
        self, *args: Any, label_manager: LabelManager, transforms: BasicTransform, empty_share: float, **kwargs: Any
    ) -> None:
        super().__init__(*args, label_manager=label_manager, transforms=self._transform, **kwargs)
        self.ignore_label = label_manager.ignore_label
        self.augment, self.empty_share, self.beyond = transforms, empty_share, False

    def get_bbox(self, data_shape: Sequence[int], force_fg: bool, class_locations: Json) -> tuple[list[int], list[int]]:
        if force_fg or self.has_ignore:  # only then does nnU-Net draw from the locations
            class_locations = {key: _first_in_each_slice(own) for key, own in class_locations.items()}
        (index, _, _), _ = super().get_bbox(data_shape, force_fg, class_locations)
        imitate = not force_fg and random.random() < self.empty_share
        ends = self._cut_ends(data_shape[0], class_locations) if imitate else []
        # nnU-Net's loader passes nothing from here to the transform, which it calls next.
        self.beyond = bool(ends) and random.random() < _PAINTED_OUT
        if ends:
            index = random.choice(ends)
        return [index, 0, 0], [index + 1, *self.patch_size[1:]]

    def _cut_ends(self, slices: int, class_locations: Json) -> list[int]:
        """The outer tenth of the slices, at each end that a structure reaches. Locations are only a sample."""
        found = [own[:, 1] for key, own in class_locations.items() if len(own) and key != self.annotated_classes_key]
        if not found:
            return []
        labelled = np.concatenate(found)
        tenth, first, last = slices // 10, int(labelled.min()), int(labelled.max())
        lower, upper = range(first, tenth), range(slices - tenth, last + 1)
        return [*(lower if first <= slices // 40 else []), *(upper if last >= slices - 1 - slices // 40 else [])]

    def _transform(self, image: Tensor, segmentation: Tensor) -> Any:
        if self.beyond:
            image, segmentation = without_structures(image, segmentation, self.ignore_label)
        return self.augment(image=image, segmentation=segmentation)


def _first_in_each_slice(locations: Array) -> Array:
    """Of nnU-Net's `locations`, whose rows are channel, slice, row and column."""
    return locations[np.unique(locations[:, 1], return_index=True)[1]] if len(locations) else locations


class PatchLoader(nnUNetDataLoader):
    """Puts patches where prediction's tiles can lie, give or take the share `shift` of their size.

    The stock loader lets a patch that is centred on an organ leave the scan, yet never moves any other within a scan
    that it covers. A network then learns where small scans usually have their organ.
    """

    def __init__(self, *args: Any, shift: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.shift = shift

    def get_bbox(self, data_shape: Sequence[int], *args: Any, **kwargs: Any) -> tuple[list[int], list[int]]:
        starts, _ = super().get_bbox(data_shape, *args, **kwargs)
        spare = np.subtract(data_shape, self.final_patch_size)
        starts = np.minimum(starts, np.maximum(spare, -(-spare // 2)) - self.need_to_pad // 2)
        starts += (self.shift * np.random.uniform(-1, 1, 3) * self.final_patch_size).round().astype(int)
        return starts.tolist(), (starts + self.patch_size).tolist()


class _NumberedBatches(Dataset[Json]):
    def __init__(self, loader: nnUNetDataLoader, seed: tuple[int, ...]) -> None:
        self.loader, self.seed = loader, seed

    def __getitem__(self, number: int) -> Json:
        seed = int(np.random.SeedSequence([*self.seed, number]).generate_state(1)[0])
        for set_seed in random.seed, np.random.seed, torch.default_generator.manual_seed:
            set_seed(seed)
        batch: Json = self.loader.generate_train_batch()
        return batch | {"keys": list(map(str, batch["keys"]))}


def batches(
    loader: nnUNetDataLoader, seed: tuple[int, ...], numbers: Iterable[int], workers: int, pin_memory: bool
) -> Generator[Json]:
    """The batches with these `numbers`. A dead worker raises an error, and closing the generator ends them all."""
    numbered = _NumberedBatches(loader, seed)
    yield from DataLoader(
        numbered, None, sampler=numbers, num_workers=workers, pin_memory=pin_memory, worker_init_fn=_outlive_sigterm
    )


def _outlive_sigterm(worker: int) -> None:
    """A cluster signals the whole process group. The trainer saves, and then ends its workers itself."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
