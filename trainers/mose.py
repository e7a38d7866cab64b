"""MoSE's trainer."""

import re

from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from torch import Tensor

from nnunet_ext.data.augmentation import slice_transforms
from nnunet_ext.files import OUR_KEY
from nnunet_ext.losses import SegmentationLoss
from nnunet_ext.mose.loss import mose_loss
from nnunet_ext.mose.weights import load_sam, locate_weights
from nnunet_ext.settings import with_defaults

from .base import ExtTrainer
from .batches import WholeSliceLoader


class MoSETrainer(ExtTrainer):
    planner_name, memory_advice = "MoSEPlanner", "batch_size, slice_size or memory_gb"

    def load_initial_weights(self) -> None:
        source = with_defaults("MoSE", self.planning.chosen)["sam_weights"]  # the plans keep only its last part
        if source != "random":
            load_sam(self.model, locate_weights(source, self.settings["sam_model"]))

    def learning_rate_of(self, parameter_name: str) -> float:
        if parameter_name.startswith(("experts.", "decoder.class_", "edge_strength")):
            return float(self.settings["expert_learning_rate"])
        if parameter_name.startswith("decoder."):
            return float(self.settings["decoder_learning_rate"])
        block = re.match(r"encoder\.blocks\.(\d+)", parameter_name)
        depth = int(block[1]) / (len(self.model.encoder.blocks) - 1) if block else 0.5
        return float(self.settings["learning_rate"] * self.settings["early_rate_factor"] ** (0.5 - depth))

    def _build_loss(self) -> SegmentationLoss:
        regions, share = [structure.values for structure in self.table.structures], self.settings["dice_weight"]
        mean_shares = self.configuration_manager.configuration[OUR_KEY]["mean_shares"]
        return SegmentationLoss(
            regions,
            self.table.ignore_label,
            softmax=not self.table.overlapping,
            dice_weight=share,
            entropy_weight=1 - share,
            sliver_shares=[self.settings["sliver_size"] * mean_shares[s.name] for s in self.table.structures],
        )

    def make_loader(self, dataset: nnUNetDatasetBlosc2, augment: bool) -> nnUNetDataLoader:
        patch = self.configuration_manager.patch_size
        return WholeSliceLoader(
            dataset,
            self.batch_size,
            patch,
            patch,
            label_manager=self.label_manager,
            oversample_foreground_percent=self.oversample_foreground_percent,
            empty_share=self.settings["empty_share"] if augment else 0,
            probabilistic_oversampling=self.probabilistic_oversampling,
            transforms=slice_transforms(patch[0], self.settings["augmentation"] if augment else "none"),
        )

    def batch_loss(self, images: Tensor, labels: Tensor, cases: list[str]) -> tuple[Tensor, Tensor, None]:
        warming_up = self.model.training and self.step < self.settings["warmup_steps"]
        output = self.network(images, everything=True, dense=warming_up)
        return mose_loss(output, labels, self.loss, self.settings["penalty_weight"], warming_up), output.masks, None
