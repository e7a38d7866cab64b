import csv
import os
import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from dicom_files import FORMS, PATIENT_ID, PATIENT_NAME, write_series
from PIL import Image
from workspace import SHARED_DATA, dice, edit_json, ext, read, stock_predict

from nnunet_ext import InputError, Model, Options
from nnunet_ext.data.geometry import Grid
from nnunet_ext.data.phantoms import phantom
from nnunet_ext.data.scans import Scan, read_scan, write_scan
from nnunet_ext.data.tasks import TaskTable


@pytest.fixture
def scan(trained):
    return read_scan(trained.images / "case_100_0000.nii.gz")


def predict(model, source, output, *options):
    return ext("predict", "-m", model, "-i", source, "-o", output, *options)


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def stamps(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.glob("*.nii.gz")}


def test_masks_agree_with_the_stock_predictors(trained, model_folder, tmp_path):
    stock_predict(model_folder, trained.images, tmp_path / "stock")
    assert predict(model_folder, trained.images, tmp_path / "ours") == 0
    for name in "case_100.nii.gz", "case_101.nii.gz":
        ours, stock = (read(tmp_path / each / name) for each in ("ours", "stock"))
        assert dice(ours > 0, stock > 0) > 0.995 and np.mean(ours == stock) > 0.999


def test_loading_and_predicting_leave_the_callers_random_state(model_folder, scan):
    before = torch.get_rng_state()
    Model(model_folder).predict(scan)
    assert torch.equal(torch.get_rng_state(), before)


def test_one_phantom_in_every_form_gives_one_mask(model_folder, scan, tmp_path):
    scans, masks = tmp_path / "scans", tmp_path / "masks"
    write_scan(scans / "clean_0000.nii.gz", scan)
    image = sitk.ReadImage(str(scans / "clean_0000.nii.gz"))
    forms = {"plain.nii": image, "a b.c é.nrrd": image, "meta.mha": image, "detached.mhd": image}
    forms |= {f"{code}.nii.gz": sitk.DICOMOrient(image, code) for code in ("RAS", "PIR", "SLA")}
    forms |= {"double.nii.gz": sitk.Cast(image, sitk.sitkFloat64), "wide.nrrd": sitk.Cast(image, sitk.sitkInt32)}
    for name, form in forms.items():
        sitk.WriteImage(form, str(scans / name))
    shutil.copy(scans / "clean_0000.nii.gz", scans / "UPPER.NII.GZ")
    original = nibabel.load(scans / "clean_0000.nii.gz")
    nibabel.Nifti1Image(original.get_fdata()[..., None], original.affine).to_filename(scans / "frame.nii.gz")
    write_scan(scans / "nested" / "padded.nii.gz", Scan(np.where(scan.voxels <= -1000, -3024, scan.voxels), scan.grid))
    for name in "plain", "jpeg", "enhanced":
        write_series(scans / "pacs" / name, scan, **FORMS[name], series=name)
    (scans / "notes.txt").write_text("not a scan")
    (scans / "._clean_0000.nii.gz").write_text("left by macOS")

    assert predict(model_folder, scans, masks) == 0
    written, expected = list(masks.rglob("*.nii.gz")), read_scan(masks / "clean.nii.gz")
    assert len(written) == len(forms) + 7 and expected.voxels.any()
    for file in written:
        assert np.array_equal(read_scan(file).aligned_to(scan.grid).voxels, expected.voxels), file
    assert np.array_equal(*(nibabel.load(folder / "PIR.nii.gz").affine for folder in (scans, masks)))


def test_a_single_slice_gets_the_mask_it_has_in_the_volume(trained, scan):
    model, image = Model(trained.mose), sitk.ReadImage(str(trained.images / "case_100_0000.nii.gz"))
    expected = sitk.GetArrayFromImage(model.segment(image))[12]
    for single in image[:, :, 12], image[:, :, 12:13]:
        mask = model.segment(single)
        assert mask.GetSize() == single.GetSize() and dice(sitk.GetArrayFromImage(mask) > 0, expected > 0) > 0.98
    assert Model(trained.dodrep).segment(image[:, :, 12]).GetSize() == (36, 40)
    with pytest.raises(InputError, match="another plane"):
        model.segment(image[:, 12:13, :])


def test_further_outputs_volumes_and_legend(trained, scan, tmp_path):
    assert predict(trained.dodrep, trained.images, tmp_path, "--masks", "--probabilities", "--preview") == 0
    labels, volumes = read(tmp_path / "case_100.nii.gz"), table(tmp_path / "volumes.csv")
    liver, spleen = (read(tmp_path / f"structures/case_100/{name}.nii.gz") > 0 for name in ("liver", "spleen"))
    assert liver[np.isin(labels, (1, 2))].all()
    probability = read(tmp_path / "probabilities/case_100/spleen.nii.gz")
    assert dice(probability > 0.5, spleen) > 0.995
    assert [(row["case"], row["structure"]) for row in volumes[:3]] == [
        ("case_100", s) for s in ("liver", "spleen", "cancer")
    ]
    assert float(volumes[0]["volume_ml"]) == pytest.approx(liver.sum() * (310 / 21) * 9 * 10 / 1000, rel=1e-4)
    assert table(tmp_path / "legend.csv")[0] == {"value": "1", "structure": "liver", "all_values": "1 2"}
    assert Image.open(tmp_path / "previews/case_100.png").height == 320

    assert predict(trained.dodrep, trained.images, tmp_path, "--task", "spleen") == 0
    assert np.array_equal(read(tmp_path / "case_100.nii.gz"), 3 * spleen)
    assert not list(tmp_path.glob("structures/*/*"))
    assert predict(trained.mose, trained.images, tmp_path / "mose", "--shape-map") == 0
    assert dice(read(tmp_path / "mose/shape_maps/case_100/liver.nii.gz") > 0.5, liver) > 0.5


def test_a_pacs_export_gets_a_seg_and_leaks_no_patient(trained, scan, tmp_path, capsys):
    import highdicom

    export, output = tmp_path / "export", tmp_path / "out"
    write_series(export / f"{PATIENT_NAME.upper()}_{PATIENT_ID}" / "SE1", scan)
    write_series(export / PATIENT_ID.replace("-", "") / "SE2", scan, series="broken")
    damaged = sorted((export / PATIENT_ID.replace("-", "")).rglob("*"))[5]
    damaged.write_bytes(damaged.read_bytes()[:-500])
    assert predict(trained.dodrep, export, output, "--dry-run") == 0 and not output.exists()
    assert predict(trained.dodrep, export, output, "--dicom-seg", "--masks") == 1

    (row,) = (row for row in table(output / "cases.csv") if row["status"] == "done")
    assert row["source"].startswith("*/SE1 (series ")
    segmentation = highdicom.seg.segread(output / "dicom_seg" / f"{row['case']}.dcm")
    assert (
        segmentation.get_volume().array[..., 0].sum()
        == read(output / "structures" / row["case"] / "liver.nii.gz").sum()
    )
    texts = [*capsys.readouterr(), *map(str, (p.relative_to(output) for p in output.rglob("*")))]
    texts += [file.read_text() for file in (*output.glob("*.csv"), *output.rglob("*.json"))]
    assert not [text for text in texts if "secret" in text.lower()]


def test_a_second_run_skips_exactly_what_is_finished(trained, scan, tmp_path):
    scans, masks, model = shutil.copytree(trained.images, tmp_path / "scans"), tmp_path / "masks", tmp_path / "model"
    shutil.copytree(trained.mose, model)

    def redone(*options):
        before = stamps(masks)
        assert predict(model, scans, masks, *options) == 0
        return sorted(name[5:8] for name, stamp in stamps(masks).items() if before.get(name) != stamp)

    assert redone("--part", "2/2") == ["101"]
    assert redone() == ["100"] and redone() == []
    assert len(table(masks / "cases.csv")) == 2
    write_scan(scans / "case_101_0000.nii.gz", scan)
    assert redone() == ["101"]
    (masks / "case_100.nii.gz").unlink()
    assert redone() == ["100"]
    checkpoint = torch.load(model / "fold_all/checkpoint_final.pth")
    checkpoint["network_weights"]["decoder.class_tokens"] += 0.01
    torch.save(checkpoint, model / "fold_all/checkpoint_final.pth")
    assert redone() == redone("--fast") == ["100", "101"]


def test_bad_scans_are_reported_and_the_rest_go_on(trained, scan, tmp_path, capsys):
    scans = shutil.copytree(trained.images, tmp_path / "scans")
    (scans / "cut.nii.gz").write_bytes((scans / "case_100_0000.nii.gz").read_bytes()[:5000])
    write_scan(scans / "=offset.nii.gz", Scan(scan.voxels + 1024, scan.grid))
    for name in "twin.nrrd", "twin.mha":
        write_scan(scans / name, scan)
    assert predict(trained.mose, scans, tmp_path / "masks") == 1
    output = capsys.readouterr().out
    assert all(
        part in output
        for part in ("truncated", "Hounsfield", "same mask name", "2 predicted, 0 already done, 4 failed")
    )
    assert sorted(stamps(tmp_path / "masks")) == ["case_100.nii.gz", "case_101.nii.gz"]
    assert table(tmp_path / "masks/cases.csv")[0]["case"] == "'=offset"

    assert predict(trained.mose, scans / "=offset.nii.gz", tmp_path / "stated", "--ct-offset", 1024) == 0
    assert np.array_equal(read(tmp_path / "stated/=offset.nii.gz"), read(tmp_path / "masks/case_100.nii.gz"))


def test_the_stock_predictor_also_refuses_other_units(model_folder, scan, tmp_path, monkeypatch):
    write_scan(tmp_path / "scans/offset_0000.nii.gz", Scan(scan.voxels + 1024, scan.grid))
    with pytest.raises(InputError, match=r"offset_0000.*Hounsfield"):
        stock_predict(model_folder, tmp_path / "scans", tmp_path / "masks")
    monkeypatch.setenv("NNUNET_EXT_CT_OFFSET", "1024")
    stock_predict(model_folder, tmp_path / "scans", tmp_path / "masks")
    assert read(tmp_path / "masks/offset.nii.gz").any()


def test_no_file_of_the_users_is_overwritten(trained, scan, tmp_path):
    write_scan(tmp_path / "scan.nii.gz", scan)
    before = (tmp_path / "scan.nii.gz").read_bytes()
    assert predict(trained.mose, tmp_path, tmp_path) == predict(trained.mose, tmp_path / "scan.nii.gz", tmp_path) == 1
    assert (tmp_path / "scan.nii.gz").read_bytes() == before

    assert (
        predict(trained.mose, tmp_path, tmp_path / "masks") == predict(trained.mose, tmp_path, tmp_path / "masks") == 0
    )
    assert list(stamps(tmp_path / "masks")) == ["scan.nii.gz"]  # the first run's mask was not taken for a scan
    (tmp_path / "masks/scan.nii.gz").write_bytes(b"corrected by hand")
    assert predict(trained.mose, tmp_path, tmp_path / "masks") == 1
    assert (tmp_path / "masks/scan.nii.gz").read_bytes() == b"corrected by hand"


def test_structure_names_stay_inside_the_output_folder(trained, tmp_path):
    model = shutil.copytree(trained.mose, tmp_path / "model")
    for file in "dataset.json", "plans.json":
        (model / file).write_text((model / file).read_text().replace('"cancer"', '"../../../x"'))
    assert predict(model, trained.images, tmp_path / "out", "--masks") == 0
    assert sorted(file.name for file in (tmp_path / "out/structures/case_100").iterdir()) == [
        "%2E.%2F..%2F..%2Fx.nii.gz",
        "liver.nii.gz",
    ]


def test_clean_up_rules_reach_labels_masks_and_volumes(trained, scan, tmp_path):
    model = shutil.copytree(trained.mose, tmp_path / "model")
    voxels = scan.voxels[[*range(8, 17), *[20] * 34, 11, 12]]  # a liver, a long way without one, and a piece of another
    twice = Scan(voxels, Grid(voxels.shape, scan.grid.affine))
    assert Model(model).predict(twice, Options(keep_strays=True)).labels.voxels[43:].any()
    assert ext("cleanup", "-m", model, "--keep", "liver=1", "--inside", "cancer=liver") == 0
    prediction = Model(model).predict(twice, Options(masks=True, keep_strays=True))
    assert not prediction.labels.voxels[43:].any() and not prediction.extras["masks"][0, 43:].any()
    assert prediction.volumes_ml["liver"] == pytest.approx((prediction.labels.voxels == 1).sum() * scan.grid.voxel_ml)
    assert any(flag.startswith("scan length is 664.3 mm, against 310 to 310") for flag in prediction.flags)


def test_agreement_is_the_soft_dice_of_both_predictions_and_falls_on_a_strange_scan(trained, tmp_path):
    model, scan = Model(trained.mose), phantom(100, (16, 64, 64), (-150, 160))[0]
    usual = model.predict(scan, Options(probabilities=True, shape_map=True, keep_strays=True))
    masks, shapes = (usual.extras[name].astype(float) for name in ("probabilities", "shape_map"))
    assert usual.agreement == pytest.approx(2 * (masks * shapes).sum() / (masks + shapes).sum(), abs=0.03)
    write_scan(tmp_path / "in" / "usual.nii.gz", scan)
    write_scan(tmp_path / "in" / "turned.nii.gz", Scan(np.rot90(scan.voxels, axes=(1, 2)), scan.grid))

    def column(folder):
        assert predict(folder, tmp_path / "in", tmp_path / folder.name) == 0
        return [row["agreement"] for row in table(tmp_path / folder.name / "cases.csv")]

    turned, plain = map(float, column(trained.mose))
    assert plain == round(usual.agreement, 4) and turned < plain - 0.1
    assert column(trained.dodrep) == ["", ""]


def test_agreement_leaves_out_a_structure_inside_another(trained, scan):
    model, logits = Model(trained.mose), torch.tensor([0.75, 0.9, 0.5, 0.1]).logit()  # SAM's, then the shape maps'
    regions = {"labels": {"background": 0, "liver": [1, 2], "cancer": 2}, "regions_class_order": [1, 2]}
    model.segmenter.table = TaskTable.of(regions, "Dataset001_Liver")
    model.segmenter.networks[0].predict = lambda tiles, shape_map: logits[:, None, None] + 0 * tiles
    assert model.predict(scan).agreement == pytest.approx(2 * 0.75 * 0.5 / (0.75 + 0.5), abs=1e-4)


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_opening_a_shared_model_runs_no_code(trained, tmp_path):
    model = shutil.copytree(trained.dodrep, tmp_path / "model")
    plans = (model / "plans.json").read_text()
    for ours, foreign in ("nnunet_ext.dodrep.network.DoDRepNet", "os.system"), ("resample_image", "load_pickle"):
        (model / "plans.json").write_text(plans.replace(ours, foreign))
        with pytest.raises(InputError, match=foreign):
            Model(model)
    (model / "plans.json").write_text(plans)
    torch.save(
        {"format_version": 1, "network_weights": RunsCode(tmp_path / "ran")}, model / "fold_all/checkpoint_final.pth"
    )
    with pytest.raises(InputError, match="Python objects"):
        Model(model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "options, message",
    [
        (["--task", "Lung"], "Choose from: Liver, Spleen"),
        (["--folds", 3], "Choose from: all"),
        (["--step", 0], "step 0"),
        (["--shape-map"], "no shape experts"),
        (["--device", "gpu"], "Choose cpu"),
    ],
)
def test_wrong_options_are_refused_before_any_work(trained, options, message, tmp_path, capsys):
    assert predict(trained.dodrep, trained.images, tmp_path / "out", *options) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_newer_format_asks_for_an_upgrade(trained, tmp_path):
    model = shutil.copytree(trained.dodrep, tmp_path / "model")
    edit_json(
        model / "plans.json", lambda plans: plans["configurations"]["3d_fullres"]["nnunet_ext"].update(format_version=2)
    )
    with pytest.raises(InputError, match="Upgrade nnunet-ext"):
        Model(model)


def test_a_bare_script_needs_no_variables_network_compiler_or_triton(trained, tmp_path):
    script = """
import socket, sys
sys.modules["triton"] = None
socket.socket.connect = None
import nnunet_ext
print(nnunet_ext.Model(sys.argv[1]).segment(sys.argv[2]).GetSize())
"""
    (tmp_path / "script.py").write_text(script)
    output = subprocess.check_output(
        [sys.executable, tmp_path / "script.py", trained.mose, trained.images / "case_100_0000.nii.gz"],
        env={"PATH": ""},
        text=True,
    )
    assert output.strip() == "(36, 40, 21)"


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the real scans")
def test_a_real_scan_as_dicom_gives_its_niftis_mask_and_a_seg_that_reads_back(trained, tmp_path):
    import highdicom

    nifti = SHARED_DATA / "unseen_chaos/imagesTs/chaos_01_0000.nii.gz"
    write_series(tmp_path / "export", read_scan(nifti))
    assert predict(trained.mose, nifti, tmp_path / "from_nifti") == 0
    assert predict(trained.mose, tmp_path / "export", tmp_path / "from_dicom", "--dicom-seg") == 0
    expected, (mask,) = read(tmp_path / "from_nifti/chaos_01.nii.gz"), (tmp_path / "from_dicom").glob("*.nii.gz")
    assert expected.any() and np.array_equal(read(mask), expected)
    sources = sorted(map(pydicom.dcmread, (tmp_path / "export").iterdir()), key=lambda s: s.ImagePositionPatient[2])
    segmentation = highdicom.seg.segread(next((tmp_path / "from_dicom/dicom_seg").iterdir()))
    options = {"assert_missing_frames_are_empty": True, "ignore_spatial_locations": True}
    pixels = segmentation.get_pixels_by_source_instance([source.SOPInstanceUID for source in sources], **options)
    assert np.array_equal(pixels[..., 0], expected == 1)
