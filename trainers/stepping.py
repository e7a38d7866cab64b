"""nnU-Net's training loop, made able to stop and resume at any step."""

import signal
import time
import warnings
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, nn

from nnunet_ext.checkpoints import read_checkpoint, write_checkpoint
from nnunet_ext.errors import InputError
from nnunet_ext.files import Json
from nnunet_ext.kernels.processes import global_sum
from nnunet_ext.losses import SegmentationLoss

from .averaging import TailAverage
from .distributed import wait_for_all
from .schedule import rate_factor

TERMINATED = 143
"""The exit status after SIGTERM: 128 + 15, as a shell would report it."""
_GRADIENT_LIMIT = 12  # nnU-Net's


class StepTrainer(nnUNetTrainer):
    """Needs `settings`, `table`, `folder` and `model`, the network without its wrappers, from its subclass."""

    memory_advice: ClassVar[str]
    loss: SegmentationLoss
    average: TailAverage
    network: Any
    current_epoch: int
    _best_ema: float | None

    def __init__(
        self, plans: Json, configuration: str, fold: int | str, dataset_json: Json, device: torch.device
    ) -> None:
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.step, self.epoch_losses, self.terminated = 0, list[float](), False
        self.saved_at = time.monotonic()

    def batch_loss(self, images: Tensor, labels: Tensor, cases: list[str]) -> tuple[Tensor, Tensor, Tensor | None]:
        """The loss, and the logits and `structures` that `SegmentationLoss.confusion` takes."""
        raise NotImplementedError

    def initialize_saved_run(self) -> None:
        """Set up the run that a checkpoint belongs to."""
        raise NotImplementedError

    # Training

    def run_training(self) -> None:
        # Under -num_gpus, SIGTERM ends the launching process at once, and its end reaches us as SIGINT.
        signals = [signal.SIGTERM, signal.SIGINT] if self.is_ddp else [signal.SIGTERM]
        previous = {number: signal.signal(number, lambda *_: setattr(self, "terminated", True)) for number in signals}
        try:
            super().run_training()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise InputError(f"Out of memory. Lower {self.memory_advice} with `nnunet-ext configure`.") from error
            raise
        finally:
            for stream in filter(None, (self.dataloader_train, self.dataloader_val)):
                stream.close()
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self.terminated:  # while the last epoch was being saved
            raise SystemExit(TERMINATED)

    def on_train_epoch_start(self) -> None:
        self.network.train()
        self.num_iterations_per_epoch = (self.current_epoch + 1) * self.settings["iterations"] - self.step
        self.print_to_log_file(f"Epoch {self.current_epoch}")
        self.logger.log(
            "lrs", self.settings["learning_rate"] * rate_factor(self.step, self.settings), self.current_epoch
        )

    def train_step(self, batch: Json) -> Json:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor(self.step, self.settings)
        self.optimizer.zero_grad()
        loss = self.batch_loss(*self._on_device(batch))[0]
        self.grad_scaler.scale(loss).backward()
        self.grad_scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), _GRADIENT_LIMIT)
        value, gradient = torch.stack([loss.detach(), norm]).tolist()
        if not np.isfinite(value) or not (np.isfinite(gradient) or self.grad_scaler.is_enabled()):
            raise FloatingPointError(
                f"At step {self.step} the loss is {value} and its gradient's norm {gradient}, on {batch['keys']}. "
                "Check those cases, lower learning_rate or set precision=float32. The last checkpoint is intact."
            )
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        self.step += 1
        self.average.update(self.step)
        self.epoch_losses.append(value)
        self._save_if_due()
        return {"loss": value}

    def _on_device(self, batch: Json) -> tuple[Tensor, Tensor, list[str]]:
        images, labels = (batch[key].to(self.device, non_blocking=True) for key in ("data", "target"))
        return images, labels, batch["keys"]

    def on_train_epoch_end(self, train_outputs: list[Json]) -> None:
        self.logger.log("train_losses", np.mean(self.epoch_losses), self.current_epoch)

    def validation_step(self, batch: Json) -> Json:
        self._save_if_due()
        images, labels, cases = self._on_device(batch)
        loss, logits, structures = self.batch_loss(images, labels, cases)
        tp, fp, fn = self.loss.confusion(logits, labels, structures).cpu().numpy()
        return {"loss": loss.item(), "tp_hard": tp, "fp_hard": fp, "fn_hard": fn}

    def on_validation_epoch_end(self, val_outputs: list[Json]) -> None:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a structure that was not drawn: 0 / 0
            super().on_validation_epoch_end(val_outputs)
        dice = self.logger.get_value("dice_per_class_or_region", -1)
        self._log_dice("Dice on validation patches", {s.name: value for s, value in zip(self.table.structures, dice)})

    def on_epoch_end(self) -> None:
        super().on_epoch_end()
        self.epoch_losses = []

    def _log_dice(self, title: str, dice: dict[str, float]) -> None:
        self.print_to_log_file(f"{title}:", ", ".join(f"{name} {value:.4f}" for name, value in dice.items()))

    # Checkpoints

    def _save_if_due(self) -> None:
        stopping = (
            bool(global_sum(torch.tensor(self.terminated, device=self.device).int()))
            if self.is_ddp
            else self.terminated
        )
        if stopping or time.monotonic() - self.saved_at >= 60 * self.settings["checkpoint_minutes"]:
            self.save_checkpoint(str(self.folder.path / "checkpoint_latest.pth"))
            self.saved_at = time.monotonic()
        if stopping:
            wait_for_all()
            self.print_to_log_file(f"Stopped by SIGTERM at step {self.step}. Continue with --c.")
            raise SystemExit(TERMINATED)

    def save_checkpoint(self, filename: str) -> None:
        """An epoch counts as done once it is in the log. Otherwise `--c` picks it up where it stopped."""
        if self.local_rank != 0 or self.disable_checkpointing:
            return
        done = len(self.logger.get_value("epoch_end_timestamps", None))
        state = {
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.grad_scaler.state_dict(),
            "mean_weights": self.average.means,
            "logging": self.logger.get_checkpoint(),
            "_best_ema": self._best_ema,
            "current_epoch": done,
            "step": self.step,
            "epoch_losses": self.epoch_losses if self.step > done * self.settings["iterations"] else [],
        }
        name, axes = type(self).__name__, self.inference_allowed_mirroring_axes
        write_checkpoint(Path(filename), self.model.state_dict(), name, self.configuration_name, axes, state)

    def load_checkpoint(self, filename_or_checkpoint: Json | str) -> None:
        given = filename_or_checkpoint
        checkpoint = read_checkpoint(Path(given)) if isinstance(given, str) else given
        if not self.was_initialized:
            self.initialize_saved_run()
        self.model.load_state_dict(checkpoint["network_weights"])
        self.optimizer.load_state_dict(checkpoint["optimizer_state"])
        if checkpoint["grad_scaler_state"]:
            self.grad_scaler.load_state_dict(checkpoint["grad_scaler_state"])
        self.average.means = checkpoint["mean_weights"]
        self.logger.load_checkpoint(checkpoint["logging"])
        self._best_ema, self.current_epoch = checkpoint["_best_ema"], checkpoint["current_epoch"]
        self.step, self.epoch_losses = checkpoint["step"], checkpoint["epoch_losses"]

    def on_train_end(self) -> None:
        super().on_train_end()
        wait_for_all()  # --val_best has every process read what the first one wrote
