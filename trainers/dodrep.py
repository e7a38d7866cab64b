"""The trainers for partial labels: DoDRepNet's, and those of its two rivals."""

import math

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
from .batches import PatchLoader
from .borrowing import TaskSamples, task_of

_SHIFT = 0.1
_STOCK_ROTATION = (-math.radians(30), math.radians(30))  # where nnU-Net allows 180 degrees, left would become right


class DoDRepTrainer(ExtTrainer):
    planner_name, memory_advice = "DoDRepPlanner", "batch_size, patch_size or memory_gb"

    @property
    def unknown_label(self) -> int:
        return self.table.ignore_label or self.table.values[-1] + 1

    def _build_loss(self) -> SegmentationLoss:
        regions = [structure.values for structure in self.table.structures]
        usual = self.configuration_manager.configuration[OUR_KEY]["usual_voxels"]
        smoothing = [self.settings["absent_smoothing"] * usual[structure.name] for structure in self.table.structures]
        return SegmentationLoss(regions, self.unknown_label, absent_smoothing=smoothing)

    def make_loader(self, dataset: nnUNetDatasetBlosc2, augment: bool) -> nnUNetDataLoader:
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

        borrowing = self.settings["borrowing"] if augment and self.settings["first_axis"] == "axial" else 0
        samples = TaskSamples(dataset, self.table, self.planning.planner.facts, borrowing, self.unknown_label)
        return PatchLoader(
            samples,
            self.batch_size,
            loaded,
            patch,
            self.label_manager,
            self.oversample_foreground_percent,
            sampling_probabilities=samples.chances,
            probabilistic_oversampling=self.probabilistic_oversampling,
            transforms=transforms,
            shift=0 if level == "none" else _SHIFT,
        )

    def batch_loss(self, images: Tensor, labels: Tensor, cases: list[str]) -> tuple[Tensor, Tensor, Tensor]:
        tasks = [task_of(key, self.table) for key in cases]
        logits, labelled = self.network(images, tasks), [self.model.task_structures[task] for task in tasks]
        structures = torch.tensor([own + [-1] * (logits.shape[1] - len(own)) for own in labelled], device=self.device)
        return self.loss(logits, labels, structures), logits, structures


class DoDNetTrainer(DoDRepTrainer):
    """The same network with plain convolutions. The task enters only at the head, so all tasks share one pass."""

    planner_name = "DoDNetPlanner"


class PartialLabelTrainer(DoDRepTrainer):
    """nnU-Net's own network, with a sigmoid for each structure and the same masked loss."""

    planner_name = "PartialLabelPlanner"
