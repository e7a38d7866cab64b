"""The base of our trainers: it assembles a run from its plans, and validates the result."""

import os
from collections.abc import Generator
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nnunet_ext.architectures import build_network
from nnunet_ext.data.tasks import TaskTable
from nnunet_ext.errors import InputError
from nnunet_ext.files import OUR_KEY, Json, digest_of, read_json
from nnunet_ext.inference.segmenter import Segmenter

from .averaging import TailAverage
from .batches import batches
from .distributed import join_processes, own_cpus, wait_for_all
from .planning import RunPlanner
from .progress import StructureLogger
from .results import FoldFolder
from .schedule import make_optimizer
from .stepping import StepTrainer
from .validation import Validation


class ExtTrainer(StepTrainer):
    """A subclass supplies the planner, the loader and the loss of a batch."""

    planner_name: ClassVar[str]

    def __init__(
        self,
        plans: Json,
        configuration: str,
        fold: int | str,
        dataset_json: Json,
        device: torch.device = torch.device("cuda"),  # noqa: B008  (nnU-Net's signature)
    ) -> None:
        if device.type == "cuda" and not torch.cuda.is_available():
            raise InputError("There is no usable GPU. Add `-device cpu` to train on the CPU.")
        self.continuing, device = bool(plans.setdefault("continue_training", False)), join_processes(device)
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.device = device  # nnU-Net takes the rank for the GPU's number, and assumes that there is one
        if device.type == "cpu":
            torch.set_num_threads(min(torch.get_num_threads(), own_cpus()))
        self.enable_deep_supervision = False
        self.table = TaskTable.of(dataset_json, plans["dataset_name"])
        self.logger.local_logger = StructureLogger([structure.name for structure in self.table.structures])
        self.planning = RunPlanner(self.planner_name, plans, configuration, dataset_json)
        self.folder, self.trained = FoldFolder(Path(self.output_folder)), False

    # What a method supplies

    def make_loader(self, dataset: nnUNetDatasetBlosc2, augment: bool) -> nnUNetDataLoader:
        raise NotImplementedError

    def load_initial_weights(self) -> None:
        """Called at the start of a new run, and not when a checkpoint follows."""

    def trains(self, parameter_name: str) -> bool:
        """False freezes a parameter that the network would train."""
        return True

    def learning_rate_of(self, parameter_name: str) -> float:
        return float(self.settings["learning_rate"])

    # Setting up

    @staticmethod
    def build_network_architecture(
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        return build_network(configuration_manager.configuration)

    def initialize(self, saved_plans: Json | None = None) -> None:
        """Set up a new run, or with `saved_plans`, the one that a checkpoint belongs to."""
        if self.local_rank == 0:
            self.folder.claim()
            self.planning.prepare(saved_plans, self.fold)
        wait_for_all()
        self.plans_manager = PlansManager(saved_plans or self.planning.derived)
        self.configuration_manager = self.plans_manager.get_configuration(self.configuration_name)
        self.label_manager = self.plans_manager.get_label_manager(self.dataset_json)
        self.preprocessed_dataset_folder = str(self.planning.folder / self.configuration_manager.data_identifier)
        self.dataset_class = nnUNetDatasetBlosc2
        ours = self.configuration_manager.configuration[OUR_KEY]
        self.settings, self.inference_allowed_mirroring_axes = ours["settings"], tuple(ours["mirror_axes"]) or None
        self.num_epochs, self.oversample_foreground_percent = self.settings["epochs"], self.settings["foreground_share"]
        self.num_val_iterations_per_epoch = max(1, self.settings["iterations"] // 10)
        if self.is_ddp and self.settings["batch_size"] < dist.get_world_size():
            raise InputError(f"batch_size must be at least {dist.get_world_size()}, one for each process. Raise it.")
        self._set_batch_size_and_oversample()
        self.probabilistic_oversampling = self.settings["batch_size"] == 1

        torch.manual_seed(self.settings["seed"])
        self.model: Any = build_network(self.configuration_manager.configuration).to(self.device)
        if saved_plans is None:
            self.load_initial_weights()
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and self.trains(name))
        self.network = torch.compile(self.model) if self._do_i_compile() else self.model
        if self.is_ddp:
            self.network = DistributedDataParallel(self.network, broadcast_buffers=False)
        self.optimizer = make_optimizer(self.model, self.settings, self.learning_rate_of)
        steps = self.num_epochs * self.settings["iterations"]
        self.average = TailAverage(self.model.parameters(), steps, self.settings["averaged_share"])
        half = self.model.compute_dtype(torch.empty(0, device=self.device)) == torch.float16
        self.grad_scaler = torch.GradScaler(self.device.type, enabled=half)
        self.loss = self._build_loss().to(self.device)
        self.logger.update_config({"hparas": self.settings})
        self.was_initialized = True

    def initialize_saved_run(self) -> None:
        saved_plans = read_json(self.folder.model / "plans.json")
        if self.continuing and (ignored := self.planning.changes_since(saved_plans)):
            self.print_to_log_file(f"Continuing with the saved settings, although {'; '.join(ignored)}.")
        self.initialize(saved_plans)

    def _do_i_compile(self) -> bool:
        """Only on request: the networks bring their own kernels."""
        return "nnUNet_compile" in os.environ and bool(super()._do_i_compile())

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        """Our networks have one output."""

    def get_dataloaders(self) -> tuple[Generator[Json], ...]:
        training, validation = (sorted(cases) for cases in self.do_split())
        # On a CPU the network needs the cores; one worker fills the gaps that it leaves.
        spare = own_cpus() - 1 if self.device.type == "cuda" else max(1, own_cpus() // 4)
        workers, per_epoch = min(get_allowed_n_proc_DA(), spare), self.num_val_iterations_per_epoch
        streams = (
            (training, range(self.step, self.num_epochs * self.settings["iterations"]), workers),
            (validation, range(self.current_epoch * per_epoch, self.num_epochs * per_epoch), workers // 4),
        )
        return tuple(
            batches(
                self.make_loader(self.dataset_class(self.preprocessed_dataset_folder, cases), augment=stream == 0),
                (self.settings["seed"], self.local_rank, stream),
                numbers,
                count,
                pin_memory=self.device.type == "cuda",
            )
            for stream, (cases, numbers, count) in enumerate(streams)
        )

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        if self.step == 0 and self.local_rank == 0:
            fingerprint = self.planning.folder / "dataset_fingerprint.json"
            if earlier := self.folder.start_run(self.plans_manager.plans, self.planning.model_json, fingerprint):
                self.print_to_log_file(f"This fold's earlier run is now in {earlier}")
        self.print_to_log_file("Settings:", self.settings)
        self.dataloader_train, self.dataloader_val = self.get_dataloaders()
        self.trained = True

    # Final validation

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        if self.fold == "all" and self.trained:
            self.print_to_log_file("Fold `all` has no held-out cases. --val would score its training cases.")
        else:
            self._validate(save_probabilities)
        self.folder.release()

    def _validate(self, save_probabilities: bool) -> None:
        segmenter = Segmenter(self.configuration_manager, self.table, [self.model.eval()], self.device)
        folder, cases = self.folder.path / "validation", sorted(self.do_split()[1])
        validation = Validation(folder, segmenter, self.plans_manager, self.dataset_json, self.planning.folder)
        if self.local_rank == 0:
            validation.begin(digest_of([self.step, self.logger.get_value("epoch_end_timestamps", None)]))
        wait_for_all()
        for case in cases[self.local_rank :: dist.get_world_size() if self.is_ddp else 1]:
            if not validation.is_done(case, save_probabilities):
                self.print_to_log_file(f"predicting {case}")
                validation.predict(case, save_probabilities)
        wait_for_all()
        if self.local_rank == 0:
            dice = validation.summarise(cases)
            for name, value in dice.items():
                self.logger.log_summary(f"final_val/{name}_dice", value)
            self._log_dice("Validation complete. Mean Dice", dice)
