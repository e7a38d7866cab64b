"""Partial labels on real scans: trained on Dataset902 and 903, which each label one part of the hippocampus."""

from pathlib import Path

import numpy as np

from nnunet_ext.data.scans import read_mask
from nnunet_ext.evaluation.metrics import score
from nnunet_ext.files import read_json, write_json

from .common import Scores
from .workspace import DATA, RAW, ROOT, run, shared_dataset, stock_masks, trained

LENGTH = ["epochs=6", "iterations=100", "batch_size=2"]
HALF_LENGTH = ["epochs=3", "iterations=100", "batch_size=2"]  # what each of two tasks gets of LENGTH
UNSEEN = DATA / "unseen_hippocampus"
SOURCES = "Dataset902_Anterior", "Dataset903_Posterior"


def merged() -> str:
    name = "Dataset904_Hippocampus"
    if not (RAW / name).exists():
        run("nnunet-ext", "merge", *map(shared_dataset, SOURCES), "-o", name)
    return name


def model(fold: str, settings: list[str], trainer: str = "DoDRepTrainer") -> tuple[Path, float]:
    return trained(merged(), trainer, fold, [*LENGTH, *settings])


def scored(*models: tuple[Path, float]) -> Scores:
    """Of one model of both parts, or of one for each. Each comes with the seconds that it took to train."""
    costs, masks = zip(*(stock_masks(folder, UNSEEN / "imagesTs") for folder, _ in models))
    drawn = [(masks[0], 1), (masks[0], 2)] if len(models) == 1 else [(folder, 1) for folder in masks]
    cases: list[list[dict[str, float]]] = [[], []]
    for file in sorted((UNSEEN / "labelsTs").iterdir()):
        reference = read_mask(file)
        for part, (folder, value) in enumerate(drawn):
            found = read_mask(folder / file.name).voxels == value
            cases[part].append(score(found, reference.voxels == part + 1, reference.grid.spacing))
    anterior, posterior = (100 * float(np.mean([case["dice"] for case in part])) for part in cases)
    return {
        "anterior": anterior,
        "posterior": posterior,
        "mean": (anterior + posterior) / 2,
        "HD95, mm": float(np.mean([case["hd95"] for part in cases for case in part])),
        "training, min": sum(training for _, training in models) / 60,
        "prediction, s": sum(cost.seconds for cost in costs),
    }


def unseen(settings: list[str], trainer: str = "DoDRepTrainer") -> Scores:
    return scored(model("all", settings, trainer))


def validation(settings: list[str], trainer: str = "DoDRepTrainer") -> Scores:
    summary = read_json(model("0", settings, trainer)[0] / "fold_0" / "validation" / "summary.json")
    rows = {"anterior": summary["mean"]["1"], "posterior": summary["mean"]["2"], "mean": summary["foreground_mean"]}
    return {name: 100 * row["Dice"] for name, row in rows.items()}


def comparison() -> dict[str, Scores]:
    rows = {trainer: unseen([], trainer) for trainer in ("DoDRepTrainer", "DoDNetTrainer", "PartialLabelTrainer")}
    return rows | {
        "one stock model for each task": separate(),
        "Anterior, then add-task": grown(),
        "complete-labels, then stock": completed(),
    }


def separate() -> Scores:
    return scored(
        *(trained(shared_dataset(name), "QuickStockTrainer:3d_fullres", "all", HALF_LENGTH) for name in SOURCES)
    )


def grown() -> Scores:
    first, second = map(shared_dataset, SOURCES)
    (old, seconds), new = trained(first, "DoDRepTrainer", "all", HALF_LENGTH), ROOT / "grown" / "model"
    if not (timing := new / "seconds.json").is_file():
        write_json(timing, run("nnunet-ext", "add-task", "-m", old, "-d", second, "-o", new, *HALF_LENGTH).seconds)
    return scored((new, seconds + read_json(timing)))


def completed() -> Scores:
    """The training time is the stock model's alone."""
    if not (RAW / (name := "Dataset905_Complete")).exists():
        run("nnunet-ext", "complete-labels", "-m", model("all", [])[0], "-d", merged(), "-o", name)
    return scored(trained(name, "QuickStockTrainer:3d_fullres", "all", LENGTH))
