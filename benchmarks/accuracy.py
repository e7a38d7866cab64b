"""Dice on real scans after a short training on the stock commands. docs/accuracy.md has the results."""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

from nnunet_ext import Model, Options
from nnunet_ext.data.geometry import Array, Grid
from nnunet_ext.data.scans import Scan, read_mask, read_scan
from nnunet_ext.evaluation.metrics import score
from nnunet_ext.files import read_json, write_json

from .common import print_header, print_row
from .shifts import DEGRADATIONS, SHIFTS, Shift
from .workspace import DATA, PREPROCESSED, ROOT, merged_hippocampus, run, shared_dataset, trained

LIVER_LENGTH = ["epochs=5", "iterations=50", "batch_size=2"]
HIPPOCAMPUS_LENGTH = ["epochs=6", "iterations=100", "batch_size=2"]
HELD_OUT_LIVERS = ["liver_02", "liver_03", "liver_05"]  # scans 00 to 01 are one patient, as are 06 to 10


def dice(found: Array, expected: Array) -> float:
    return float(200 * (found & expected).sum() / (found.sum() + expected.sum()))


def stock_masks(model: Path, images: Path, device: str) -> Path:
    """The masks of fold `all`, from the stock command."""
    output = ROOT / "masks" / model.parent.name / model.name / images.parent.name
    options = "-f", "all", "-device", device, "-npp", 1, "-nps", 1
    run("nnUNetv2_predict_from_modelfolder", "-m", model, "-i", images, "-o", output, *options)
    return output


def liver_model(fold: str, settings: list[str], device: str) -> tuple[Path, float]:
    dataset = shared_dataset("Dataset901_Liver")
    training = [name for number in range(11) if (name := f"liver_{number:02d}") not in HELD_OUT_LIVERS]
    write_json(PREPROCESSED / dataset / "splits_final.json", [{"train": training, "val": HELD_OUT_LIVERS}])
    return trained(dataset, "MoSETrainer", fold, [*LIVER_LENGTH, *settings], device)


def shifted_livers(every: int, shifts: dict[str, Shift]) -> list[tuple[str, Scan, Array]]:
    """Each held-out patient under each shift, keeping one slice in `every`: the shift's name, scan and liver mask."""
    cases = []
    for case in HELD_OUT_LIVERS:
        scan = read_scan(DATA / "Dataset901_Liver" / "imagesTr" / f"{case}_0000.nii.gz")
        labels = read_mask(DATA / "Dataset901_Liver" / "labelsTr" / f"{case}.nii.gz").voxels[1::every]
        for name, shift in shifts.items():
            voxels, moved = shift(scan.voxels[1::every].astype(np.float32), labels)
            cases.append((name, Scan(voxels, Grid(voxels.shape, scan.grid.affine * [1, 1, every, 1])), moved > 0))
    return cases


def liver(settings: list[str], device: str) -> dict[str, float]:
    folder, seconds = liver_model("all", settings, device)
    found = read_mask(stock_masks(folder, DATA / "unseen_chaos" / "imagesTs", device) / "chaos_01.nii.gz").voxels > 0
    expected = read_mask(DATA / "unseen_chaos" / "labelsTs" / "chaos_01.nii.gz").voxels > 0
    slices = expected.any((1, 2))
    scores = {"whole scan": dice(found, expected), "liver slices": dice(found[slices], expected[slices])}
    return scores | {"training, min": seconds / 60}


def liver_validation(settings: list[str], device: str) -> dict[str, float]:
    model, scores = Model(liver_model("0", settings, device)[0], device=device), dict[str, list[float]]()
    for shift, scan, expected in shifted_livers(4, SHIFTS):
        scores.setdefault(shift, []).append(dice(model.predict(scan).labels.voxels > 0, expected))
    means = {shift: float(np.mean(each)) for shift, each in scores.items()}
    return means | {"mean": float(np.mean(list(means.values())))}


def agreement(settings: list[str], device: str) -> dict[str, float]:
    """How well the soft Dice between SAM and the shape map ranks true Dice, on held-out scans that are made worse."""
    model, scores, agreements = Model(liver_model("0", settings, device)[0], device=device), [], []
    for _, scan, expected in shifted_livers(8, SHIFTS | DEGRADATIONS):
        prediction = model.predict(scan, Options(probabilities=True, shape_map=True))
        sam, prior = (prediction.extras[name][0].astype(float) for name in ("probabilities", "shape_map"))
        agreements.append(2 * (sam * prior).sum() / (sam + prior).sum())
        scores.append(dice(prediction.labels.voxels > 0, expected))
    correlation = spearmanr(agreements, scores).statistic
    return {"scans": len(scores), "lowest Dice": min(scores), "highest Dice": max(scores), "Spearman": correlation}


def hippocampus_scores(masks: Path) -> dict[str, float]:
    references = sorted((DATA / "unseen_hippocampus" / "labelsTs").iterdir())
    pairs = [(read_mask(masks / file.name).voxels, read_mask(file)) for file in references]
    scores = {
        name: [score(found == value, expected.voxels == value, expected.grid.spacing) for found, expected in pairs]
        for name, value in (("anterior", 1), ("posterior", 2))
    }
    means = {name: 100 * float(np.mean([case["dice"] for case in each])) for name, each in scores.items()}
    hd95 = float(np.mean([case["hd95"] for each in scores.values() for case in each]))
    return means | {"mean": sum(means.values()) / 2, "HD95, mm": hd95}


def hippocampus(settings: list[str], device: str, trainer: str) -> dict[str, float]:
    folder, seconds = trained(merged_hippocampus(), trainer, "all", [*HIPPOCAMPUS_LENGTH, *settings], device)
    masks = stock_masks(folder, DATA / "unseen_hippocampus" / "imagesTs", device)
    return hippocampus_scores(masks) | {"training, min": seconds / 60}


def hippocampus_validation(settings: list[str], device: str, trainer: str) -> dict[str, float]:
    folder, _ = trained(merged_hippocampus(), trainer, "0", [*HIPPOCAMPUS_LENGTH, *settings], device)
    summary = read_json(folder / "fold_0" / "validation" / "summary.json")
    rows = {"anterior": summary["mean"]["1"], "posterior": summary["mean"]["2"], "mean": summary["foreground_mean"]}
    return {name: 100 * row["Dice"] for name, row in rows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=("liver", "hippocampus", "agreement"))
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--validate", action="store_true", help="score held-out training cases, to choose settings")
    parser.add_argument("--trainer", default="DoDRepTrainer", help="for the hippocampus")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_intermixed_args()
    if arguments.data == "agreement":
        scores = agreement(arguments.settings, arguments.device)
    elif arguments.data == "liver":
        scores = (liver_validation if arguments.validate else liver)(arguments.settings, arguments.device)
    else:
        measure = hippocampus_validation if arguments.validate else hippocampus
        scores = measure(arguments.settings, arguments.device, arguments.trainer)
    print_header("settings", *scores)
    print_row([" ".join(arguments.settings) or "default", *(f"{value:.2f}" for value in scores.values())])


if __name__ == "__main__":
    main()
