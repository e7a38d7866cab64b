"""nnU-Net's own trainers, cut to the `epochs` and `iterations` in their plans. Found through nnUNet_extTrainer."""

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoDA import nnUNetTrainerNoDA
from nnunetv2.training.nnUNetTrainer.variants.optimizer.nnUNetTrainerAdam import nnUNetTrainerAdam1en3

from nnunet_ext.kernels.hardware import usable_cpus


class StockTrainer(nnUNetTrainer):
    def initialize(self) -> None:
        configuration = self.configuration_manager.configuration
        self.num_epochs, self.num_iterations_per_epoch = configuration["epochs"], configuration["iterations"]
        self.num_val_iterations_per_epoch = 1
        torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
        torch.manual_seed(0)
        super().initialize()

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Left out of the training time, as our trainers leave it out for fold `all`."""


class QuickStockTrainer(StockTrainer, nnUNetTrainerAdam1en3, nnUNetTrainerNoDA):
    """Two stock variants that converge in far fewer steps: AdamW, and no augmentation."""
