"""The training record: plain numbers for checkpoints, and a plot with each structure's Dice."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from nnunetv2.training.logging.nnunet_logger import LocalLogger

from nnunet_ext.files import staged


class StructureLogger(LocalLogger):
    def __init__(self, structure_names: list[str]) -> None:
        super().__init__()
        self.structure_names = structure_names

    def log(self, key: str, value: Any, epoch: int) -> None:
        """An epoch that is resumed halfway logs its start again."""
        if key in ("mean_fg_dice", "ema_fg_dice"):
            value = np.nan_to_num(value)  # no structure in any validation batch; a NaN would stay in the average
        self.my_fantastic_logging[key][epoch:] = [np.asarray(value, float).tolist()]

    def plot_progress_png(self, output_folder: str) -> None:
        record = self.my_fantastic_logging
        figure = Figure((9, 10), layout="constrained")
        losses, dice, rate = figure.subplots(3, sharex=True, height_ratios=(2, 3, 1))
        losses.plot(record["train_losses"], ".-", label="training")
        losses.plot(record["val_losses"], ".-", label="validation")
        losses.legend()
        lines = dice.plot(record["dice_per_class_or_region"], ".-")
        legend = dice.legend(lines, self.structure_names, ncols=1 + len(lines) // 12, fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)
        rate.plot(record["lrs"])
        losses.set(ylabel="loss")
        dice.set(ylabel="Dice on validation patches", ylim=(0, 1))
        rate.set(ylabel="learning rate", xlabel="epoch")
        with staged(Path(output_folder, "progress.png")) as temporary:
            figure.savefig(temporary)
