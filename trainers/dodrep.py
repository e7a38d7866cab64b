"""The trainers for partial labels: DoDRepNet's, and those of its two rivals."""

import math
from collections import Counter

import torch
from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.training.data_augmentation.compute_initial_patch_size import get_patch_size
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from torch import Tensor

from nnunet_ext.data.augmentation import LIGHT_ROTATION, LIGHT_SCALING, patch_transforms
from nnunet_ext.files import OUR_KEY
from nnunet_ext.losses import SegmentationLoss

from .base import ExtTrainer
from .borrowing import BorrowingLoader, Lender

_SHIFT = 0.1
_STOCK_ROTATION = (-math.radians(30), math.radians(30))  # where nnU-Net allows 180 degrees, left would become right


class DoDRepTrainer(ExtTrainer):
    planner_name, memory_advice = "DoDRepPlanner", "batch_size, patch_size or memory_gb"

    def _build_loss(self) -> SegmentationLoss:
        regions = [structure.values for structure in self.table.structures]
        usual = self.configuration_manager.configuration[OUR_KEY]["usual_voxels"]
        smoothing = [self.settings["absent_smoothing"] * usual[structure.name] for structure in self.table.structures]
        return SegmentationLoss(regions, self.table.ignore_label, absent_smoothing=smoothing)

    def make_loader(self, dataset: nnUNetDatasetBlosc2, augment: bool) -> nnUNetDataLoader:
        """Every task is drawn equally often, however many cases it has."""
        configuration, level = self.configuration_manager, self.settings["augmentation"] if augment else "none"
        patch, mirror_axes = configuration.patch_size, self.inference_allowed_mirroring_axes if augment else None
        in_plane = configuration.spacing[0] > ANISO_THRESHOLD * min(configuration.spacing)
        if level == "strong":
            masked = configuration.use_mask_for_norm
            transforms = self.get_training_transforms(patch, _STOCK_ROTATION, None, mirror_axes, in_plane, masked)
        else:
            transforms = patch_transforms(patch, level, mirror_axes or (), in_plane)
        loaded, rotation = list(patch), _STOCK_ROTATION if level == "strong" else LIGHT_ROTATION
        if level in ("light", "strong"):  # with a margin for turning and scaling
            loaded[in_plane:] = get_patch_size(patch[in_plane:], *[rotation] * 3, LIGHT_SCALING).tolist()

        tasks = {case: self.table.task_of(case) for case in dataset.identifiers}
        sizes = Counter(tasks.values())
        return BorrowingLoader(
            dataset,
            self.batch_size,
            loaded,
            patch,
            self.label_manager,
            self.oversample_foreground_percent,
            sampling_probabilities=[1 / (len(sizes) * sizes[task]) for task in tasks.values()],
            probabilistic_oversampling=self.probabilistic_oversampling,
            transforms=transforms,
            shift=0 if level == "none" else _SHIFT,
            lenders=self._lenders(tasks) if augment else {},
        )

    def _lenders(self, tasks: dict[str, int]) -> dict[str, Lender]:
        """For each case in `tasks`, where its patches may get empty slices."""
        if not self.settings["borrowing"] or self.settings["first_axis"] != "axial":
            return {}
        facts = self.planning.planner.facts
        usable = {case: facts[case] for case in tasks if case in facts and facts[case].lung_shares}
        patch_mm = self.configuration_manager.patch_size[0] * self.configuration_manager.spacing[0]
        lenders = {
            task: Lender(usable, {case for case in usable if tasks[case] == task}, patch_mm, self.settings["borrowing"])
            for task in set(tasks.values())
        }
        return {case: lenders[task] for case, task in tasks.items()}

    def batch_loss(self, images: Tensor, labels: Tensor, cases: list[str]) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.network(images, [self.table.task_of(case) for case in cases])
        labelled = [self.table.labelled_in(case) for case in cases]
        structures = torch.tensor([own + [-1] * (logits.shape[1] - len(own)) for own in labelled], device=self.device)
        return self.loss(logits, labels, structures), logits, structures


class DoDNetTrainer(DoDRepTrainer):
    """The same network with plain convolutions. The task enters only at the head, so all tasks share one pass."""

    planner_name = "DoDNetPlanner"


class PartialLabelTrainer(DoDRepTrainer):
    """nnU-Net's own network, with a sigmoid for each structure and the same masked loss."""

    planner_name = "PartialLabelPlanner"
