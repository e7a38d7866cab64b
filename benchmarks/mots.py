"""A phantom version of the paper's seven data sets, with a left and right pair, from merging to scores."""

import csv
import shutil
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from nnunet_ext.data.geometry import Array
from nnunet_ext.data.phantoms import phantom, write_phantom_dataset
from nnunet_ext.data.scans import read_mask

from .common import Scores
from .workspace import RAW, ROOT, run, trained


@dataclass(frozen=True)
class Source:
    parts: dict[str, str]
    """The phantom's part for each label."""
    cases: int
    span_mm: tuple[int, int]
    slice_mm: float
    width: int

    def grid(self, long: bool) -> tuple[tuple[int, int, int], tuple[int, int]]:
        low, high = _TRUNK_MM if long else self.span_mm
        return (round((high - low) / self.slice_mm), self.width, self.width), (low, high)


_TRUNK_MM = -200, 260
SOURCES = {
    "Liver": Source({"liver": "liver", "cancer": "liver_tumour"}, 8, (-110, 200), 11, 40),
    "Kidney": Source({"kidney": "left_kidney", "tumor": "kidney_tumour"}, 12, (-170, 110), 8, 36),
    "HepaticVessel": Source({"Vessel": "vessel", "Tumour": "liver_tumour"}, 14, (-60, 130), 13, 44),
    "Pancreas": Source({"pancreas": "pancreas", "cancer": "pancreas_tumour"}, 10, (-110, 120), 10, 40),
    "Colon": Source({"colon cancer primaries": "colon_tumour"}, 7, (-200, 100), 14, 38),
    "Lung": Source({"cancer": "lung_tumour"}, 6, (60, 260), 8, 48),
    "Spleen": Source({"spleen": "spleen"}, 5, (-120, 140), 13, 36),
    "Lungs": Source({"left_lung": "left_lung", "right_lung": "right_lung"}, 6, (40, 260), 11, 40),
}
_PART_OF = {
    name: part
    for task, source in SOURCES.items()
    for label, part in source.parts.items()
    for name in (label, f"{task}_{label}")
} | {"liver_tumour": "liver_tumour"}
"""The phantom's part behind each name in the merged data set, the joined one included."""
_RELATIONS = (
    "--join liver_tumour=Liver/cancer,HepaticVessel/Tumour --nest liver=liver_tumour,Vessel --nest kidney=tumor "
    "--nest pancreas=Pancreas/cancer --nest right_lung=Lung/cancer"
)
_SETTINGS = "epochs=3 iterations=1000 batch_size=2 base_features=8 max_features=32 stages=3 patch_size=16,40,40"
_TEST_SEEDS = {task: 92100 + 100 * position for position, task in enumerate(SOURCES)}


def _merged(long_scans: bool) -> str:
    """With `long_scans`, every third training scan covers the whole trunk, as some do in the real sets."""
    first = 921 if long_scans else 931
    if not (RAW / (name := f"Dataset{first - 1}_MOTS")).exists():
        for number, (task, source) in enumerate(SOURCES.items(), first):
            for case in range(source.cases + 1):
                folder, grid = RAW / f"Dataset{number}_{task}", source.grid(long_scans and case % 3 == 2)
                write_phantom_dataset(folder, source.parts, [_TEST_SEEDS[task] + case], *grid)
        numbers, held_out = range(first, first + len(SOURCES)), ROOT / "held_out.txt"
        held_out.write_text("\n".join(f"case_{seed}" for seed in _TEST_SEEDS.values()))
        run("nnunet-ext", "merge", *numbers, "-o", name, "--hold-out", held_out, *_RELATIONS.split())
    return name


def scores(settings: list[str], long_scans: bool) -> dict[str, Scores]:
    data = RAW / _merged(long_scans)
    model = trained(data.name, "DoDRepTrainer", "all", [*_SETTINGS.split(), *settings])[0]
    shutil.rmtree(folder := ROOT / "mots" / data.name / model.name, ignore_errors=True)
    run("nnunet-ext", "export", "-m", model, "-o", folder / "export")
    run("nnunet-ext", "predict", "-m", folder / "export", "-i", data / "imagesTs", "-o", folder / "masks", "--masks")
    run("nnunet-ext", "evaluate", "-r", data / "labelsTs", "-p", folder / "masks", "-o", folder / "scores")
    dice, errors = defaultdict(list), defaultdict(list)
    for row in csv.DictReader((folder / "scores" / "cases.csv").read_text().splitlines()):
        dice[row["structure"]].append(100 * float(row["dice"]))
    for task, seed in _TEST_SEEDS.items():
        scan, truth = phantom(seed, *SOURCES[task].grid(long=False))
        for structure in dice:
            found = read_mask(folder / "masks" / "structures" / f"{task}_case_{seed}" / f"{structure}.nii.gz").voxels
            errors[structure].append(_Errors.of(found > 0, truth[_PART_OF[structure]], scan.grid.voxel_ml))
    means = {structure: fmean(own) for structure, own in dice.items()}
    rows = {structure: _row(mean, errors[structure]) for structure, mean in means.items()}
    return rows | {"all": _row(fmean(means.values()), [each for own in errors.values() for each in own])}


@dataclass(frozen=True)
class _Errors:
    """Of one structure in one scan."""

    false_ml: float
    missed_ml: float
    absent: bool

    @classmethod
    def of(cls, found: Array, expected: Array, voxel_ml: float) -> Self:
        return cls((found & ~expected).sum() * voxel_ml, (expected & ~found).sum() * voxel_ml, not expected.any())


def _row(dice: float, errors: list[_Errors]) -> Scores:
    return {
        "Dice on its own task": dice,
        "most mL invented": max((each.false_ml for each in errors if each.absent), default=0),
        "false mL": sum(each.false_ml for each in errors),
        "missed mL": sum(each.missed_ml for each in errors),
    }
