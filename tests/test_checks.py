import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from workspace import SHARED_DATA, edit_json, ext

from nnunet_ext import registry
from nnunet_ext.data.dataset import RawDataset
from nnunet_ext.data.geometry import Grid
from nnunet_ext.data.scans import Scan, read_scan, write_scan
from nnunet_ext.errors import InputError


def change(folder, case, image=None, mask=None, affine=None, mask_affine=None):
    for name, on_voxels, on_affine in (
        (f"imagesTr/case_{case:03d}_0000.nii.gz", image, affine),
        (f"labelsTr/case_{case:03d}.nii.gz", mask, mask_affine or affine),
    ):
        scan = read_scan(folder / name)
        scan = replace(scan, voxels=on_voxels(scan.voxels)) if on_voxels else scan
        write_scan(folder / name, Scan(scan.voxels, Grid(scan.grid.shape, (on_affine or np.array)(scan.grid.affine))))


def test_every_fault_is_found_in_one_pass_with_its_file(space, capsys):
    folder = space.dataset("Dataset001_Faulty", {"liver": "liver"}, range(24))
    edit_json(folder / "dataset.json", lambda content: content["labels"].update(ghost=2))
    (folder / "imagesTr/case_000_0000.nii.gz").write_bytes(
        (folder / "imagesTr/case_000_0000.nii.gz").read_bytes()[:999]
    )
    change(folder, 1, mask_affine=lambda affine: affine + 20 * np.eye(4, k=3))
    change(folder, 2, mask=lambda labels: labels * 7)
    change(folder, 3, mask=lambda labels: labels * np.float32(0.5))
    change(folder, 4, image=lambda ct: np.where(ct > 400, np.nan, ct))
    change(folder, 5, affine=lambda affine: affine * [0.001, 0.001, 0.001, 1])
    change(folder, 6, affine=lambda affine: np.eye(4))
    change(folder, 7, affine=lambda affine: affine * [-1, 1, 1, 1])
    change(folder, 8, image=lambda ct: ct + 1024)
    (folder / "labelsTr/case_009.nii.gz").unlink()
    shutil.copy(folder / "imagesTr/case_010_0000.nii.gz", folder / "imagesTr/case_011_0000.nii.gz")
    (folder / "splits_final.json").write_text(json.dumps([{"train": ["case_010"], "val": ["case_011"]}]))
    change(folder, 12, mask_affine=lambda affine: affine * (1 + 1e-5))

    assert ext("check", 1) == 1
    lines = capsys.readouterr().out.splitlines()
    causes = ["truncated", "not on the grid", "undeclared label values [7]", "fractional", "NaN", "implausible spacing"]
    causes += ["blank header", "opposite side", "not in Hounsfield", "no such file", "both sides"]
    for case, cause in enumerate(causes):
        assert any(f"case_{case:03d}" in line and cause in line for line in lines), cause
    assert any("ghost never occurs" in line for line in lines)
    assert not any("case_012" in line for line in lines)  # rounding noise
    with pytest.raises(InputError, match=r"(?s)case_000.*case_009"):
        registry.find("MoSEPlanner")(1)


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the real scans")
@pytest.mark.parametrize("name", ["Dataset902_Anterior", "Dataset903_Posterior"])
def test_real_data_raises_no_false_alarm(space, name):
    (space.raw / name).symlink_to(SHARED_DATA / name)
    assert ext("check", name) == 0


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ('"liver": 1', '"liver": 1,', "not valid JSON"),
        ('"liver": 1', '"liver": 1, "liver": 2', "appears twice"),
        ('"liver": 1', '"1": "liver"', "whole numbers"),
        ('"liver": 1', '"liver": [1, 2]', "regions_class_order"),
        ('"background"', '"Background"', '"background": 0'),
        ('"channel_names"', '"channels"', '"channel_names" is missing'),
        ('"CT"', "null", "channel has no name"),
        (".nii.gz", ".nrrd", 'Check the names and "file_ending"'),
    ],
)
def test_a_mistyped_dataset_json_gets_one_clear_error(space, old, new, cause, capsys):
    file = space.dataset("Dataset001_Liver", {"liver": "liver"}, [0]) / "dataset.json"
    file.write_text(file.read_text().replace(old, new))
    assert ext("check", 1) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_dataset_json_as_windows_saves_it(space, encoding):
    file = space.dataset("Dataset001_Liver", {"liver": "liver"}, [0]) / "dataset.json"
    file.write_text(file.read_text().replace('"liver": 1', '"liver": "1"'), encoding, newline="\r\n")
    assert ext("check", 1) == 0


@pytest.mark.parametrize("name, is_ct", [("ct", True), (" CT.", True), ("\uff23\uff34", True), ("OCT", False)])
def test_ct_is_recognised_however_it_is_typed(name, is_ct, tmp_path):
    content = {"channel_names": {"0": name}, "labels": {"background": 0, "liver": 1}, "file_ending": ".nii.gz"}
    assert RawDataset(tmp_path, content).is_ct == [is_ct]
