"""The commands of docs/reproducing.md, on phantoms laid out like the real downloads."""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_series
from documentation import ROOT, code_blocks, commands_in
from nnunetv2.experiment_planning.plan_and_preprocess_entrypoints import plan_experiment_entry
from nnunetv2.run.run_training import run_training
from PIL import Image
from workspace import CPU, TINY, Workspace

from nnunet_ext.cli.main import main
from nnunet_ext.data.geometry import Grid
from nnunet_ext.data.scans import Scan, write_scan
from nnunet_ext.files import read_json

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="the commands are written for bash")

GRID = Grid((12, 32, 32), np.diag([0.8, 0.8, 1.5, 1]))
ORGAN, TUMOUR, OTHER = np.s_[2:10, 6:20, 6:20], np.s_[4:7, 10:14, 10:14], np.s_[2:10, 24:28, 24:28]
ORGAN_VOXELS, TUMOUR_VOXELS = 8 * 14 * 14, 3 * 4 * 4


@pytest.fixture(autouse=True)
def nnunet_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Workspace(tmp_path).enter(monkeypatch)


def phantom(name, organ, tumour, other=0):
    image = np.random.default_rng(list(name.encode())).integers(-120, -80, GRID.shape, np.int16)
    mask = np.zeros(GRID.shape, np.uint8)
    for place, hounsfield, value in (ORGAN, 100, organ), (TUMOUR, 40, tumour), (OTHER, 200, other):
        image[place], mask[place] = hounsfield, value
    return image, mask


def write_pairs(images, masks, cases, *values, mask_grid=GRID):
    for case in cases:
        image, mask = phantom(images.format(case), *values)
        write_scan(Path(images.format(case)), Scan(image, GRID))
        write_scan(Path(masks.format(case)), Scan(mask, mask_grid))


def write_lits():
    for batch, case, grid in (1, 0, GRID), (2, 48, Grid(GRID.shape, np.eye(4))):
        folder = f"LiTS/Training Batch {batch}/"
        write_pairs(folder + "volume-{}.nii", folder + "segmentation-{}.nii", [case], 1, 2, mask_grid=grid)


def documented_commands(section):
    text = (ROOT / "docs/reproducing.md").read_text("utf-8").split(f"\n## {section}")[1].split("\n## ")[0]
    for language, block in code_blocks(text):
        yield from commands_in(block) if language == "bash" else []


def follow(section, monkeypatch):
    """Run a section with tiny networks on the CPU. Returns each run's configuration, as the section left it."""
    runs = {}
    for program, *arguments in documented_commands(section):
        if program == "nnUNetv2_plan_experiment":
            monkeypatch.setattr(sys, "argv", [program, *arguments])
            plan_experiment_entry()
        elif program == "nnUNetv2_train":
            (number, configuration, fold), options = arguments[:3], dict(zip(arguments[3::2], arguments[4::2]))
            trainer, plans = options["-tr"], options["-p"]
            (file,) = Path("preprocessed").glob(f"Dataset{number}_*/{plans}.json")
            runs[plans] = read_json(file)["configurations"][configuration]
            tiny = [each for each in TINY[trainer.removesuffix("Trainer")].split() if not each.startswith("experts=")]
            tiny += ["epochs=1", "iterations=1", *(["patch_size=12,32,32"] if configuration != "2d" else [])]
            assert main(["configure", number, configuration, "-p", plans, *tiny]) == 0
            run_training(number, configuration, fold, trainer, plans, device=CPU)
        else:
            assert main([*arguments, "--worst", "0"] if arguments[0] == "evaluate" else arguments) == 0
    return runs


def voxels_in(file, values):
    return np.isin(sitk.GetArrayFromImage(sitk.ReadImage(file)), values).sum()


def scores(folder):
    return list(csv.DictReader(Path(folder, "cases.csv").read_text("utf-8").splitlines()))


def test_mose_protocol(monkeypatch):
    write_pairs("RawData/Training/img/img{}.nii.gz", "RawData/Training/label/label{}.nii.gz", ["0001", "0002"], 6, 6, 1)
    write_lits()
    write_pairs("amos22/imagesVa/amos_{}.nii.gz", "amos22/labelsVa/amos_{}.nii.gz", ["0409", "0544"], 6, 6, 1)
    write_pairs("WORD-V0.1.0/imagesVal/word_{}.nii.gz", "WORD-V0.1.0/labelsVal/word_{}.nii.gz", ["0001"], 1, 1, 6)
    image, mask = phantom("chaos", 1, 1)
    Path("Train_Sets/CT/1/Ground").mkdir(parents=True)
    files = write_series(Path("Train_Sets/CT/1/DICOM_anon"), Scan(image, GRID), names="i{:04d},0000b.dcm")
    for file, labels in zip(files, mask):
        Image.fromarray(labels > 0).save(f"Train_Sets/CT/1/Ground/liver_GT_{file.name[2:5]}.png")

    runs = follow("MoSE", monkeypatch)

    assert [voxels_in(file, 1) for file in Path("raw").glob("*/labelsTr/*")] == [ORGAN_VOXELS] * 7
    assert len(runs) == 9 and all(run["ext_recipe"] == "paper" for run in runs.values())
    assert (runs["adapters_seed1"]["ext_experts"], runs["dense_seed2"]["ext_top_k"]) == (0, 1024)
    assert runs["mose_seed3"]["ext_seed"] == 3 and "ext_top_k" not in runs["mose_seed3"]
    rows = scores("scores/mose")
    assert len(rows) == 9 * 5 and {row["method"] for row in rows} == {"adapters", "dense", "mose"}
    cases = {("LiTS", "0"), ("LiTS", "48"), ("CHAOS", "1"), ("AMOS", "0409"), ("WORD", "0001")}
    assert {(row["site"], row["case"]) for row in rows} == cases


def test_mots_protocol(monkeypatch):
    write_lits()
    kits = "kits19/data/case_{}/imaging.nii.gz", "kits19/data/case_{}/segmentation.nii.gz"
    write_pairs(*kits, ["00000", "00209", "00210"], 1, 2)
    Path(kits[1].format("00210")).unlink()
    lines = [
        "spaced/0Liver/imagesTr/liver_0.nii.gz     spaced/0Liver/labelsTr/liver_0.nii.gz",
        "spaced/1Kidney/origin/case_00000/imaging.nii.gz     spaced/1Kidney/origin/case_00000/segmentation.nii.gz",
    ]
    decathlon = {"08_HepaticVessel": (1, 2), "07_Pancreas": (1, 2), "10_Colon": (0, 1), "06_Lung": (0, 1)}
    for task, values in (decathlon | {"09_Spleen": (1, 1)}).items():
        images, masks = (f"Task{task}/{part}/{task[3:].lower()}_{{}}.nii.gz" for part in ("imagesTr", "labelsTr"))
        write_pairs(images, masks, ["001", "002"], *values)
        Path(f"Task{task}/imagesTr/._{task[3:].lower()}_001.nii.gz").write_text("resource fork")
        lines.append(f"{images}     {masks}".format("001", "001"))
    Path("MOTS_test.txt").write_text("\n".join(lines) + "\n")

    assert follow("DoDRepNet", monkeypatch)["DoDRepPlans"]["ext_recipe"] == "paper"

    merged, rows = read_json(Path("raw/Dataset110_MOTS/dataset.json")), scores("scores/mots")
    assert merged["numTraining"] == 7 and len(rows) == 11
    files = {row["structure"]: f"raw/Dataset110_MOTS/labelsTs/{row['case']}.nii.gz" for row in rows}
    sizes = {name: voxels_in(file, merged["labels"][name]) for name, file in files.items()}
    assert sizes == {
        **dict.fromkeys(["liver", "kidney", "pancreas", "spleen"], ORGAN_VOXELS),
        **{f"{organ}_tumour": TUMOUR_VOXELS for organ in ("liver", "kidney", "hepatic", "pancreas", "colon", "lung")},
        "hepatic_vessel": ORGAN_VOXELS - TUMOUR_VOXELS,
    }
