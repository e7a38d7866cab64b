"""The manual's examples in order, on phantoms, with tiny networks as the defaults."""

import re
import shutil
import sys
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
from documentation import ROOT, code_blocks, commands_in
from workspace import TINY, dice, ext, read, reorient_file

from nnunet_ext.data.phantoms import phantom
from nnunet_ext.data.scans import Scan, write_scan
from nnunet_ext.files import write_json
from nnunet_ext.planners.base import ExtPlanner
from nnunet_ext.settings import SETTINGS, parse_assignments

PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("mose", "dodrepnet", "training", "prediction", "export", "growing")),
]
ON_A_SMALL_MACHINE = {
    "nnUNetv2_plan_and_preprocess": "-npfp 1 -np 1 -c 2d",
    "nnUNetv2_train": "-device cpu",
    "nnUNetv2_predict": "-device cpu -npp 0 -nps 0",
    "nnUNetv2_predict_from_modelfolder": "-device cpu -npp 1 -nps 1",
}


def follow(page, monkeypatch):
    for language, code in code_blocks((ROOT / page).read_text()):
        if language == "python":
            exec(code, {})
        for program, *arguments in commands_in(code) if language == "bash" else []:
            monkeypatch.setattr(sys, "argv", [program, *arguments, *ON_A_SMALL_MACHINE.get(program, "").split()])
            assert not entry_points(group="console_scripts")[program].load()(), sys.argv


def test_every_example_runs(space, monkeypatch):
    monkeypatch.chdir(space.root)
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    for method, settings in SETTINGS.items():
        for key, value in parse_assignments(method, TINY[method].split()).items():
            monkeypatch.setitem(settings, key, replace(settings[key], default=value))
    monkeypatch.setattr(
        ExtPlanner, "schedule", lambda self, settings, steps: settings.update(epochs=1, iterations=2) or 2
    )
    for number, (name, labels) in enumerate(
        {
            "Dataset901_Liver": {"liver": "liver"},
            "Dataset902_Anterior": {"anterior": "pancreas"},
            "Dataset903_Posterior": {"posterior": "spleen"},
            "Dataset003_Liver": {"liver": "liver", "cancer": "liver_tumour"},
            "Dataset006_Lung": {"cancer": "spleen"},
            "Dataset008_HepaticVessel": {"Vessel": "vessel", "Tumour": "liver_tumour"},
        }.items()
    ):
        space.dataset(name, labels, range(5 * number, 5 * number + 5))
    for file in (space.raw / "Dataset003_Liver").glob("*/case_015*"):
        file.rename(file.with_name(file.name.replace("case_015", "liver_1")))
    Path("scans").mkdir()
    shutil.copy(space.raw / "Dataset901_Liver/imagesTr/case_000_0000.nii.gz", "scans/patient_0000.nii.gz")
    Path("MODEL").symlink_to(space.results / "Dataset904_Hippocampus/DoDRepTrainer__nnUNetPlans__3d_fullres")
    for page in PAGES:
        follow(page, monkeypatch)
    for mask in "liver_masks/patient", "hippocampus_masks/patient", "found/patient", "patient_mask", "onnx_mask":
        assert read(f"{mask}.nii.gz").shape == (12, 24, 24)


def test_the_examples_of_importing_and_evaluating_run(trained, space, monkeypatch):
    monkeypatch.chdir(space.root)
    scan, masks = phantom(0)
    liver = Scan(masks["liver"].astype(np.uint8), scan.grid)
    write_scan(Path("RawData/Training/img/img0001.nii.gz"), scan)
    for folder, value in ("RawData/Training/label", 6), ("LiTS/labelsTs", 2), ("CHAOS/labelsTs", 255):
        write_scan(Path(folder, "label0001.nii.gz"), replace(liver, voxels=value * liver.voxels))
    methods = (f"{method}/{site}" for method in ("stock", "first", "second") for site in ("lits", "chaos"))
    for folder in "Dataset901_Liver/labelsTs", "masks", *methods:
        write_scan(Path(folder, "label0001.nii.gz"), liver)
        write_json(Path(folder, "dataset.json"), {"labels": {"background": 0, "liver": 1}})
    Path("MODEL").mkdir()
    for name in "plans.json", "dataset.json":
        Path("MODEL", name).write_text((trained.mose / name).read_text().replace("cancer", "liver_tumour"))
    for page in "docs/importing.md", "docs/evaluation.md":
        follow(page, monkeypatch)
    assert np.array_equal(read(space.raw / "Dataset101_BTCV/labelsTr/0001.nii.gz"), liver.voxels)
    assert Path("comparison/cases.csv").read_text().count("label0001,liver,1") == 6


def test_the_onnx_example_gives_predicts_mask_without_torch(trained, onnx_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shared_model").symlink_to(onnx_export)
    Path("scans").mkdir()
    reorient_file(shutil.copy(trained.images / "case_100_0000.nii.gz", "scans/patient_0000.nii.gz"), "PIR")
    assert ext("predict", "-m", "shared_model", "-i", "scans", "-o", "masks") == 0
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "torch", None)
        exec(dict(code_blocks((ROOT / "docs/export.md").read_text()))["python"], {})
    found, expected = read("onnx_mask.nii.gz"), read("masks/patient.nii.gz")
    assert dice(found > 0, expected > 0) > 0.99 and np.mean(found == expected) > 0.995


def test_links_between_pages_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for target in re.findall(r"\]\(([\w/]+\.md)", page.read_text()):
            assert (page.parent / target).is_file(), (page, target)
