"""MoSE on real scans: trained on Dataset901, and scored on held-out patients or on another hospital's scan."""

from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from nnunet_ext import Model
from nnunet_ext.data.geometry import Array, Grid
from nnunet_ext.data.scans import Scan, read_mask, read_scan
from nnunet_ext.files import write_json

from .common import Scores, dice
from .shifts import DEGRADATIONS, SHIFTS, Shift
from .workspace import DATA, PREPROCESSED, shared_dataset, stock_masks, trained

LENGTH = ["epochs=5", "iterations=50", "batch_size=2"]
HELD_OUT = ["liver_02", "liver_03", "liver_05"]  # scans 00 to 01 are one patient, as are 06 to 10


def model(fold: str, settings: list[str], trainer: str = "MoSETrainer") -> tuple[Path, float]:
    dataset = shared_dataset("Dataset901_Liver")
    training = [name for number in range(11) if (name := f"liver_{number:02d}") not in HELD_OUT]
    write_json(PREPROCESSED / dataset / "splits_final.json", [{"train": training, "val": HELD_OUT}])
    return trained(dataset, trainer, fold, [*LENGTH, *settings])


def shifted(every: int, shifts: dict[str, Shift]) -> list[tuple[str, Scan, Array]]:
    """Each held-out patient under each shift, keeping one slice in `every`: the shift's name, scan and liver mask."""
    cases = []
    for case in HELD_OUT:
        scan = read_scan(DATA / "Dataset901_Liver" / "imagesTr" / f"{case}_0000.nii.gz")
        labels = read_mask(DATA / "Dataset901_Liver" / "labelsTr" / f"{case}.nii.gz").voxels[1::every]
        for name, shift in shifts.items():
            voxels, moved = shift(scan.voxels[1::every].astype(np.float32), labels)
            cases.append((name, Scan(voxels, Grid(voxels.shape, scan.grid.affine * [1, 1, every, 1])), moved > 0))
    return cases


def unseen(settings: list[str], trainer: str = "MoSETrainer") -> Scores:
    folder, seconds = model("all", settings, trainer)
    found = read_mask(stock_masks(folder, DATA / "unseen_chaos" / "imagesTs")[1] / "chaos_01.nii.gz").voxels > 0
    expected = read_mask(DATA / "unseen_chaos" / "labelsTs" / "chaos_01.nii.gz").voxels > 0
    slices = expected.any((1, 2))
    scores = {"whole scan": dice(found, expected), "liver slices": dice(found[slices], expected[slices])}
    return scores | {"training, min": seconds / 60}


def comparison() -> dict[str, Scores]:
    rows = {"stock nnU-Net 2d": unseen([], "StockTrainer:2d")}
    return (
        rows
        | {setting: unseen([setting]) for setting in ("experts=0", "top_k=1024", "recipe=paper")}
        | {"default": unseen([])}
    )


def validation(settings: list[str], trainer: str = "MoSETrainer") -> Scores:
    held_out, scores = Model(model("0", settings, trainer)[0]), dict[str, list[float]]()
    for shift, scan, expected in shifted(1, SHIFTS):
        scores.setdefault(shift, []).append(dice(held_out.predict(scan).labels.voxels > 0, expected))
    means = {shift: float(np.mean(each)) for shift, each in scores.items()}
    return means | {"mean": float(np.mean(list(means.values())))}


def agreement(settings: list[str]) -> Scores:
    """How well `Prediction.agreement` ranks true Dice, on held-out scans that are made worse."""
    held_out, scores, agreements = Model(model("0", settings)[0]), [], []
    for _, scan, expected in shifted(8, SHIFTS | DEGRADATIONS):
        prediction = held_out.predict(scan)
        agreements.append(prediction.agreement)
        scores.append(dice(prediction.labels.voxels > 0, expected))
    correlation = spearmanr(agreements, scores).statistic
    return {"scans": len(scores), "lowest Dice": min(scores), "highest Dice": max(scores), "Spearman": correlation}
