"""Both methods from start to end on phantoms, through the commands that a user would type."""

import os
import subprocess
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL.Image import Image

from .data.phantoms import write_phantom_dataset
from .data.scans import read_mask, read_scan
from .errors import InputError
from .pictures import montage, overlay

_TRAINING, _TEST = range(10), range(100, 103)
_SLICES, _VOLUMES = (10, 96, 96), (24, 40, 40)


class Demo:
    """Works in `folder`, with nnU-Net folders of its own. `say` hears each command before it runs."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        if folder.exists() and any(folder.iterdir()) and not (folder / "demo.log").is_file():
            raise InputError(f"{folder} holds other files. Give a new or empty folder.")
        self.folder, self.say, self.pictures = folder.resolve(), say, list[Image]()
        self.raw = self.folder / "nnUNet_raw"
        self.raw.mkdir(parents=True, exist_ok=True)
        (self.folder / "demo.log").write_text("")

    def mose(self, device: str, sam_weights: str) -> dict[str, float]:
        """Train at one site, and test at another whose contrast is stronger."""
        write_phantom_dataset(self.raw / "Dataset001_Liver", {"liver": "liver"}, _TRAINING, _SLICES, (-60, 130))
        write_phantom_dataset(self.folder / "other_site", {"liver": "liver"}, _TEST, _SLICES, (-60, 130), 1.2, "Ts")
        settings = "epochs=2", "iterations=60", "batch_size=2", "experts=128", f"sam_weights={sam_weights}"
        return self._train_and_score("1", "2d", "MoSE", settings, device, "other_site", ["liver"])

    def dodrep(self, device: str) -> dict[str, float]:
        """Learn two organs, although no training scan has both labelled."""
        write_phantom_dataset(self.raw / "Dataset002_Liver", {"liver": "liver"}, _TRAINING, _VOLUMES)
        write_phantom_dataset(self.raw / "Dataset003_Spleen", {"spleen": "spleen"}, range(10, 20), _VOLUMES)
        write_phantom_dataset(
            self.folder / "both_organs", {"liver": "liver", "spleen": "spleen"}, _TEST, _VOLUMES, part="Ts"
        )
        if not (self.raw / "Dataset004_Abdomen").exists():
            self._run("nnunet-ext", "merge", "2", "3", "-o", "Dataset004_Abdomen")
        settings = "epochs=2", "iterations=100", "batch_size=2", "base_features=8", "stages=3", "learning_rate=0.005"
        return self._train_and_score("4", "3d_fullres", "DoDRep", settings, device, "both_organs", ["liver", "spleen"])

    def save_picture(self) -> Path:
        montage([self.pictures[start : start + 3] for start in range(0, len(self.pictures), 3)]).save(
            self.folder / "overlay.png"
        )
        return self.folder / "overlay.png"

    def _train_and_score(
        self, number: str, name: str, method: str, settings: Sequence[str], device: str, test: str, organs: list[str]
    ) -> dict[str, float]:
        model = "-tr", f"{method}Trainer", "-p", f"{method}Plans", "-device", device
        self._run("nnUNetv2_plan_and_preprocess", "-d", number, "-pl", f"{method}Planner", "-npfp", "1")
        self._run("nnunet-ext", "configure", number, name, "-p", f"{method}Plans", *settings)
        self._run("nnUNetv2_train", number, name, "all", *model)
        folders = "-i", f"{test}/imagesTs", "-o", f"{test}/masks", "-npp", "0", "-nps", "0"
        self._run("nnUNetv2_predict", "-d", number, "-c", name, "-f", "all", *model, *folders)

        references = sorted((self.folder / test / "labelsTs").iterdir())
        expected = np.stack([read_mask(file).voxels for file in references])
        found = np.stack([read_mask(self.folder / test / "masks" / file.name).voxels for file in references])
        scans = map(read_scan, sorted((self.folder / test / "imagesTs").iterdir()))
        self.pictures += map(overlay, scans, found)
        masks = {organ: (found == value, expected == value) for value, organ in enumerate(organs, 1)}
        return {organ: float(2 * (a & b).sum() / (a.sum() + b.sum())) for organ, (a, b) in masks.items()}

    def _run(self, command: str, *arguments: str) -> None:
        self.say(" ".join(["$", command, *arguments]))
        folders = {name: str(self.folder / name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
        program, log = Path(sysconfig.get_path("scripts"), command), self.folder / "demo.log"
        with log.open("ab") as file:
            status = subprocess.call(
                [program, *arguments], cwd=self.folder, env=os.environ | folders, stdout=file, stderr=file
            )
        if status:
            raise InputError(f"{log.read_text(errors='replace').strip().splitlines()[-1]}\nAll output is in {log}.")
