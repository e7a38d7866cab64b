"""A phantom version of the paper's seven data sets, with a left and right pair, from merging to scores."""

import csv
import shutil
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nnunet_ext.data.phantoms import phantom, write_phantom_dataset
from nnunet_ext.data.scans import read_mask

from .common import print_header, print_row
from .workspace import RAW, ROOT, run, trained


@dataclass(frozen=True)
class Source:
    parts: dict[str, str]
    """The phantom's part for each label."""
    cases: int
    span_mm: tuple[int, int]
    slice_mm: float
    width: int

    def grid(self, case: int) -> tuple[tuple[int, int, int], tuple[int, int]]:
        """As in the real sets, some scans are longer than the organ needs: here, every third training scan."""
        low, high = _TRUNK_MM if case % 3 == 2 else self.span_mm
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
_FIRST, _MERGED = 921, "Dataset920_MOTS"


def _merged() -> str:
    """Each source's first case is held out."""
    if not (RAW / _MERGED).exists():
        for number, (task, source) in enumerate(SOURCES.items(), _FIRST):
            for case in range(source.cases + 1):
                folder = RAW / f"Dataset{number}_{task}"
                write_phantom_dataset(folder, source.parts, [100 * number + case], *source.grid(case))
        numbers, held_out = range(_FIRST, _FIRST + len(SOURCES)), ROOT / "held_out.txt"
        held_out.write_text("\n".join(f"case_{100 * number}" for number in numbers))
        run("nnunet-ext", "merge", *numbers, "-o", _MERGED, "--hold-out", held_out, *_RELATIONS.split())
    return _MERGED


def main() -> None:
    model, data = trained(_merged(), "DoDRepTrainer", "all", _SETTINGS.split())[0], RAW / _MERGED
    shutil.rmtree(folder := ROOT / "mots", ignore_errors=True)
    run("nnunet-ext", "export", "-m", model, "-o", folder / "export")
    run("nnunet-ext", "predict", "-m", folder / "export", "-i", data / "imagesTs", "-o", folder / "masks", "--masks")
    run("nnunet-ext", "evaluate", "-r", data / "labelsTs", "-p", folder / "masks", "-o", folder / "scores")
    scores, invented_ml = defaultdict(list), defaultdict(list)
    for row in csv.DictReader((folder / "scores" / "cases.csv").read_text().splitlines()):
        scores[row["structure"]].append(100 * float(row["dice"]))
    for number, (task, source) in enumerate(SOURCES.items(), _FIRST):
        scan, truth = phantom(100 * number, *source.grid(0))
        for structure in (structure for structure in scores if not truth[_PART_OF[structure]].any()):
            mask = read_mask(folder / "masks" / "structures" / f"{task}_case_{100 * number}" / f"{structure}.nii.gz")
            invented_ml[structure].append(np.count_nonzero(mask.voxels) * scan.grid.voxel_ml)
    print_header("structure", "Dice on its own task", "other scans without it", "most mL found in one")
    for structure, own in scores.items():
        print_row(
            [structure, float(np.mean(own)), len(invented_ml[structure]), max(invented_ml[structure], default="")]
        )
