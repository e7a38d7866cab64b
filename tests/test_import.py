import csv
import json
import shlex
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_series
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from PIL import Image
from pydicom import uid
from workspace import Workspace

from nnunet_ext.cli.main import main
from nnunet_ext.data.geometry import Grid
from nnunet_ext.data.scans import Scan, write_scan

GRID = Grid((12, 16, 20), np.array([[0.8, 0, 0, -5], [0, 0.9, 0, 7], [0, 0, 2.5, 30], [0, 0, 0, 1]]))
OUT = Path("raw/Dataset101_Test")
FILES = "--images in/img{case}.nii.gz --masks in/seg{case}.nii.gz"
PNG = "--images in/{case}/dicom --masks in/{case}/png --label liver=255"


@pytest.fixture(autouse=True)
def nnunet_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Workspace(tmp_path).enter(monkeypatch)


def ct(seed=0):
    return np.random.default_rng(seed).integers(-1000, 300, GRID.shape, np.int16)


def mask(seed=0):
    return np.random.default_rng(seed).integers(0, 7, GRID.shape, np.uint8)


def write_case(name, image=None, labels=None, grid=GRID):
    write_scan(Path(f"in/img{name}.nii.gz"), Scan(ct() if image is None else image, GRID))
    write_scan(Path(f"in/seg{name}.nii.gz"), Scan(mask() if labels is None else labels, grid))


def run(options):
    return main(["import", "-o", OUT.name, *shlex.split(options)])


def refusal(options, capsys):
    assert run(options) == 1
    assert not list(OUT.parent.iterdir())
    return capsys.readouterr().err


def written(name):
    image = sitk.ReadImage(OUT / f"{name}.nii.gz")
    assert image.GetOrigin() + image.GetSpacing() == pytest.approx((-5, 7, 30, 0.8, 0.9, 2.5))
    return sitk.GetArrayFromImage(image)


def dataset_json():
    return json.loads((OUT / "dataset.json").read_text())


def cases():
    return sorted(file.name.removesuffix(".nii.gz") for file in (OUT / "labelsTr").iterdir())


def test_labels_are_chosen_joined_and_numbered_in_order(capsys):
    write_case("1")
    assert run(f"{FILES} --label liver=6 --label kidney=2,3") == 0
    np.testing.assert_array_equal(written("labelsTr/1"), np.array([0, 0, 2, 2, 0, 0, 1])[mask()])
    np.testing.assert_array_equal(written("imagesTr/1_0000"), ct())
    assert dataset_json() == {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0, "liver": 1, "kidney": 2},
        "numTraining": 1,
        "file_ending": ".nii.gz",
    }
    assert "background: 1, 4, 5" in capsys.readouterr().out
    assert main(["check", "101"]) == 0


@pytest.mark.parametrize("seed", range(6))
def test_nested_labels_in_any_order_are_regions_that_nnunet_redraws(seed):
    write_case("1")
    sources = {"organ": [1, 2, 3, 4], "tumour": [2, 3], "core": [3], "cyst": [4], "other": [6], "ignore": [5]}
    names = np.random.default_rng(seed).permutation(list(sources))
    assert run(f"{FILES} --label " + " ".join(f"{n}={','.join(map(str, sources[n]))}" for n in names)) == 0
    content, labels = dataset_json(), written("labelsTr/1")
    for name, values in sources.items():
        np.testing.assert_array_equal(np.isin(labels, content["labels"][name]), np.isin(mask(), values))
    manager = LabelManager(content["labels"], content["regions_class_order"])
    regions = np.array([np.isin(labels, region) for region in manager.foreground_regions], float)
    np.testing.assert_array_equal(manager.convert_probabilities_to_segmentation(regions), labels * (mask() != 5))


def test_channels_and_masks_are_turned_to_the_first_image():
    write_case("1")
    for name, voxels in ("t2_1", ct(1)), ("seg1", mask()):
        write_scan(Path("upright.nii"), Scan(voxels, GRID))
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage("upright.nii"), "IRA"), f"in/{name}.nrrd")
    options = "--images in/img{case}.nii.gz in/t2_{case}.nrrd --masks in/seg{case}.nrrd --label a=3"
    assert run(f"{options} --channel T1 T2") == 0
    np.testing.assert_array_equal(written("imagesTr/1_0001"), ct(1))
    np.testing.assert_array_equal(written("labelsTr/1"), mask() == 3)
    assert dataset_json()["channel_names"] == {"0": "T1", "1": "T2"}


def test_names_stay_text_and_hidden_files_are_ignored():
    for name in "=1+1", "é [a].b", "x", "y":
        for kind, voxels in ("img", ct()), ("seg", mask()):
            write_scan(Path(f"in [1]/{name}/{name}_{kind}.nii"), Scan(voxels, GRID))
    Path("in [1]/x/._x_img.nii").write_text("resource fork")
    options = "--images 'in [1]/{case}/{case}_img.*' --masks 'in [1]/*/{case}_seg.nii' --label a=1"
    assert run(f"{options} --exclude y") == 0
    assert cases() == ["=1+1", "x", "é [a].b"]
    assert list(csv.reader((OUT / "sources.csv").read_text("utf-8").splitlines()))[1][0] == "'=1+1"


def test_selection_spares_cases_without_a_mask():
    for name in "10", "11", "20":
        write_case(name)
    Path("in/seg20.nii.gz").unlink()
    assert run(f"{FILES} --label a=1 --prefix c_ --only 'c_1*' --exclude c_10") == 0
    assert cases() == ["c_11"]


@pytest.mark.parametrize("header", ["wrong", "blank"])
def test_a_mask_with_another_header_is_refused_excluded_or_moved(header, capsys):
    write_case("1")
    write_case("2", labels=mask(2), grid=Grid(GRID.shape, np.diag([-1, 1, 1, 1.0])))
    if header == "blank":
        nibabel.Nifti1Image(mask(2).T, None).to_filename("in/seg2.nii.gz")
    assert "--mismatch use-image" in refusal(f"{FILES} --label a=1", capsys)
    assert run(f"{FILES} --label a=1 --mismatch exclude") == 0
    assert cases() == ["1"] and dataset_json()["numTraining"] == len(list((OUT / "imagesTr").iterdir())) == 1
    assert "2: excluded" in capsys.readouterr().out
    OUT.rename("first")
    assert run(f"{FILES} --label a=1 --mismatch use-image") == 0
    np.testing.assert_array_equal(written("labelsTr/2"), mask(2) == 1)


def test_all_faulty_cases_are_named_at_once(capsys):
    write_case("1", labels=mask()[1:], grid=Grid((11, 16, 20), GRID.affine))
    write_case("2")
    Path("in/img2.nii.gz").write_bytes(Path("in/img2.nii.gz").read_bytes()[:-99])
    write_case("3")
    message = refusal(f"{FILES} --label a=1 --mismatch use-image", capsys)
    assert "2 of 3" in message and "seg1.nii.gz" in message and "img2.nii.gz is truncated" in message


def test_an_offset_must_be_stated_and_is_subtracted(capsys):
    write_case("1", image=(ct() + 1024).astype(np.uint16))
    assert "--ct-offset" in refusal(f"{FILES} --label a=1", capsys)
    assert run(f"{FILES} --label a=1 --ct-offset 1024") == 0
    np.testing.assert_array_equal(written("imagesTr/1_0000"), ct(), strict=True)


def write_slices(name_mask, mode="L", **options):
    files = write_series(Path("in/1/dicom"), Scan(ct(), GRID), names="i{}.dcm", **options)
    Path("in/1/png").mkdir()
    for file, labels in zip(files, mask() == 1):
        Image.fromarray(labels).convert(mode).save(f"in/1/png/{name_mask(file)}.png")


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "RGBA"])
def test_png_masks_pair_by_name_not_position(mode):
    write_slices(lambda file: f"liver_GT_{int(file.stem[1:]):03d}", mode)
    assert run(PNG) == 0
    np.testing.assert_array_equal(written("imagesTr/1_0000"), ct())
    np.testing.assert_array_equal(written("labelsTr/1"), mask() == 1)


def test_equal_names_pair_among_other_pictures_and_across_series_uids():
    write_slices(lambda file: file.stem, SeriesInstanceUID=lambda z: uid.generate_uid())
    Image.new("L", (20, 16)).save("in/1/png/a.png")
    assert run(PNG) == 0
    np.testing.assert_array_equal(written("labelsTr/1"), mask() == 1)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (Path.unlink, "11 PNG masks for 12 slices"),
        (lambda file: file.rename(file.with_stem("other")), "11 PNG masks for 12 slices"),
        (lambda file: file.write_bytes(file.read_bytes()[:60]), "truncated"),
        (Image.new("L", (16, 20)).save, "(16, 20) pixels"),
        (Image.new("RGB", (20, 16), "red").save, "in colour"),
        (lambda _: write_series(Path("in/1/dicom/more"), Scan(ct(), GRID), series="2"), "2 DICOM scans"),
        (lambda _: Path("in/1/dicom/i3.dcm").write_bytes(b""), "i3.dcm is truncated"),
    ],
)
def test_faulty_slices_are_refused(spoil, cause, capsys):
    write_slices(lambda file: file.stem)
    spoil(Path("in/1/png/i3.png"))
    assert cause in refusal(PNG, capsys)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--label a=9", "They hold [1, 2, 3, 4, 5, 6]"),
        ("--label a", "like liver=6"),
        ("--label a=70000", "over 65535"),
        ("--label a:b=1", "colon"),
        ("--label a=1 A=2", "twice"),
        ("--label a=1,2 b=2,3", "share values"),
        ("--label a=1 b=1", "share values"),
        ("--label a=1,2 ignore=2", "share values"),
        ("--label ignore=1", "Give --label"),
        ("--label Background=1", "is background"),
        ("--label a=1 --exclude 7", "No case is called 7"),
        ("--label a=1 --exclude '*'", "Every case"),
        ("--label a=1 --prefix ../", "plain name"),
        ("--label a=1 --channel CT MRI", "--channel for each"),
        ("--label a=1 --channel MRI --ct-offset 1024", "channel called CT"),
        ("--label a=1 --ct-offset 1024", "already in Hounsfield"),
        ("--label a=1 --ct-offset nan", "needs a number"),
        ("--label a=1 --masks in/seg1.nii.gz", "has no {case}"),
        ("--label a=1 --masks nowhere/{case}", "matches nothing"),
        ("--label a=1 --masks in/se{case}.nii.gz", "matches nothing for 2 of 4"),
        ("--label a=1 --masks in/*g{case}.nii.gz", "both case 1"),
        ("--label a=1 --masks in/img{case}.nii.gz", "same file"),
    ],
)
def test_bad_options_are_refused(options, cause, capsys):
    write_case("1")
    write_case("2")
    assert cause in refusal(f"{FILES} {options}", capsys)


def test_an_existing_data_set_is_kept():
    write_case("1")
    assert run(f"{FILES} --label a=1") == 0
    assert run(f"{FILES} --label b=2") == 1
    assert "a" in dataset_json()["labels"]
