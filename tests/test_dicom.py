import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_files import FORMS, PATIENT_ID, PATIENT_NAME, write_series
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.fileset import FileSet
from scipy.spatial.transform import Rotation

from nnunet_ext.data.geometry import Grid
from nnunet_ext.data.scans import Scan, from_itk
from nnunet_ext.dicom.series import find_series
from nnunet_ext.errors import InputError


def noise(depth=6, start=0.0, step=2.5, seed=0, angles=(0, 0, 0), tilt_mm=0.0):
    affine = np.diag([0.7, 0.9, step, 1])
    affine[1, 2], affine[:3, 3] = tilt_mm, (-10, 20, start)
    affine[:3, :3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() @ affine[:3, :3]
    voxels = np.random.default_rng(seed).integers(-1000, 1000, (depth, 33, 35), np.int16)
    return Scan(voxels, Grid(voxels.shape, affine))


def found_in(folder):
    return find_series([path for path in folder.rglob("*") if path.is_file()])


def only_series(folder):
    (series,) = found_in(folder)[0]
    return series


def assert_same(scan, expected):
    np.testing.assert_array_equal(scan.voxels, expected.voxels)
    np.testing.assert_allclose(scan.grid.affine, expected.grid.affine, atol=1e-4)


def edit(path, **attributes):
    image = pydicom.dcmread(path)
    image.update(attributes)
    image.save_as(path)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_back_equal(tmp_path, form):
    files = write_series(tmp_path, noise(), **FORMS[form])
    series = only_series(tmp_path)
    assert (series.modality, series.shape, series.files) == ("CT", (6, 33, 35), tuple(files))
    assert series.read().voxels.dtype == np.int16
    assert_same(series.read(), noise())


@pytest.mark.parametrize(("seed", "form"), list(enumerate(["plain", "jpeg", "signed-jpeg", "jpeg2000", "jpeg-ls"])))
def test_oblique_series_agree_with_simpleitk(tmp_path, seed, form):
    write_series(tmp_path, noise(angles=np.random.default_rng(seed).uniform(-180, 180, 3)), **FORMS[form])
    expected = from_itk(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path))))
    assert_same(only_series(tmp_path).read(), expected)


def test_gantry_tilt_skews_the_grid(tmp_path):
    write_series(tmp_path, noise(tilt_mm=0.8))
    np.testing.assert_allclose(only_series(tmp_path).read().grid.affine @ (0, 0, 5, 1), (-10, 20 + 4, 12.5, 1))


@pytest.mark.parametrize("enhanced", [False, True])
def test_each_frame_has_its_own_rescaling(tmp_path, enhanced):
    scan = noise()
    scan = Scan(np.where(np.arange(6)[:, None, None] == 4, scan.voxels / 2, scan.voxels), scan.grid)
    write_series(tmp_path, scan, enhanced=enhanced, slope=lambda z: 0.5 if z % 2 == 0 else 1, intercept=lambda z: -z)
    assert only_series(tmp_path).read().voxels.dtype == np.float32
    assert_same(only_series(tmp_path).read(), scan)


def test_values_beyond_int16_do_not_wrap(tmp_path):
    scan = Scan(noise().voxels.astype(int) + 40000, noise().grid)
    write_series(tmp_path, scan, intercept=0, Modality="MR")
    assert_same(only_series(tmp_path).read(), scan)


@pytest.mark.parametrize(("vr", "value"), [("SS", -2000), ("US", 65536 - 2000)])
def test_padding_becomes_air(tmp_path, vr, value):
    scan = noise()
    scan.voxels[:, 0] = -2000 - 1024
    for file in write_series(tmp_path, scan):
        image = pydicom.dcmread(file)
        image.add_new("PixelPaddingValue", vr, value)
        image.save_as(file)
    scan.voxels[:, 0] = -1024
    assert_same(only_series(tmp_path).read(), scan)


def test_a_single_slice_is_a_scan(tmp_path):
    write_series(tmp_path, noise(depth=1))
    assert_same(only_series(tmp_path).read(), noise(depth=1))


def test_rounded_positions_are_accepted(tmp_path):
    write_series(tmp_path, noise(17, step=0.625), ImagePositionPatient=lambda z: [-10, 20, round(0.625 * z, 1)])
    assert_same(only_series(tmp_path).read(), noise(17, step=0.625))


@pytest.mark.parametrize(
    "options", [{"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, {}], ids=["marked", "unmarked"]
)
def test_a_localizer_inside_a_series_changes_nothing(tmp_path, options):
    write_series(tmp_path, noise())
    localizer = write_series(tmp_path, noise(1, start=-80, angles=(90, 0, 0)), names="A{}", **options)
    (series,), (skipped,) = found_in(tmp_path)
    assert_same(series.read(), noise())
    assert skipped.files == tuple(localizer) and "localizer" in skipped.reason


def test_an_export_with_clutter_gives_its_scan_and_a_reason_for_the_rest(tmp_path):
    export = FileSet()
    for file in write_series(tmp_path / "loose", noise()):
        export.add(file)
    folder = tmp_path / "export"
    export.write(folder)
    clutter = {
        "Dose SR": {"SOPClassUID": uid.XRayRadiationDoseSRStorage},
        "Segmentation": {"SOPClassUID": uid.SegmentationStorage},
        "screen capture": {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        "dose report": {"ImageType": ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"]},
        "no position": {"ImagePositionPatient": None},
        "colour": {"PhotometricInterpretation": "PALETTE COLOR"},
    }
    for name, options in clutter.items():
        write_series(folder, noise(1), series=name, names=name, **options)
    (folder / "README").write_text("Viewer instructions. " * 20)
    (folder / "._IM0001.dcm").write_bytes(b"\x00\x05\x16\x07" * 99)
    (series,), skipped = found_in(folder)
    assert_same(series.read(), noise())
    reasons = {each.files[0].name: each.reason for each in skipped}
    assert "Directory" in reasons.pop("DICOMDIR")
    assert reasons.keys() == clutter.keys() and all(name in reason for name, reason in reasons.items())


@pytest.mark.parametrize(
    ("second", "options"),
    [
        (noise(seed=1), {"AcquisitionNumber": 2}),
        (noise(seed=1, start=1), {"AcquisitionNumber": 2}),
        (noise(seed=1, start=100), {"AcquisitionNumber": 2}),
        (noise(seed=1, start=15, step=5), {"AcquisitionNumber": 2}),
        (noise(seed=1), {"EchoNumbers": 2}),
        (noise(seed=1, angles=(90, 0, 0)), {}),
    ],
    ids=["phase", "shifted phase", "region", "thickness", "echo", "orientation"],
)
def test_two_volumes_in_one_series_are_split(tmp_path, second, options):
    write_series(tmp_path, noise(), names="A{}")
    write_series(tmp_path, second, names="B{}", **options)
    one, other = sorted(found_in(tmp_path)[0], key=lambda series: series.files)
    assert one.name != other.name
    assert_same(one.read(), noise())
    assert_same(other.read(), second)


def test_time_points_of_an_enhanced_image_are_split(tmp_path):
    options = {"ImagePositionPatient": lambda z: [0, 0, z % 3], "TemporalPositionIndex": lambda z: z // 3 + 1}
    write_series(tmp_path, noise(), enhanced=True, **options)
    volumes = sorted(series.read().voxels.tolist() for series in found_in(tmp_path)[0])
    assert volumes == sorted([noise().voxels[:3].tolist(), noise().voxels[3:].tolist()])


@pytest.mark.parametrize("slices_each", [1, 2, 3])
def test_consecutive_acquisitions_stay_one_volume_in_each_phase(tmp_path, slices_each):
    write_series(tmp_path, noise(), names="A{}", AcquisitionNumber=lambda z: z // slices_each)
    assert_same(only_series(tmp_path).read(), noise())
    write_series(tmp_path, noise(seed=1), names="B{}", AcquisitionNumber=lambda z: (6 + z) // slices_each)
    assert [series.shape[0] for series in found_in(tmp_path)[0]] == [6, 6]


@pytest.mark.parametrize("slices_each", [1, 3, 6])
@pytest.mark.parametrize("lost", [1, 2, 3, 4])
def test_a_missing_slice_is_refused_by_name(tmp_path, slices_each, lost):
    write_series(tmp_path, noise(), AcquisitionNumber=lambda z: z // slices_each)[lost].unlink()
    series = only_series(tmp_path)
    with pytest.raises(InputError, match=f"{series.name}.*missing slices"):
        series.read()


def test_a_copy_is_no_repeat_but_another_slice_in_its_place_is(tmp_path):
    files = write_series(tmp_path, noise())
    name = only_series(tmp_path).name
    shutil.copyfile(files[2], tmp_path / "copy")
    assert only_series(tmp_path).name == name
    assert_same(only_series(tmp_path).read(), noise())
    edit(tmp_path / "copy", RescaleIntercept=0)
    with pytest.raises(InputError, match="repeated slices"):
        only_series(tmp_path).read()


def test_a_slice_shifted_in_its_plane_is_refused(tmp_path):
    edit(write_series(tmp_path, noise())[2], ImagePositionPatient=[-7, 20, 5])
    with pytest.raises(InputError, match="shifted"):
        only_series(tmp_path).read()


@pytest.mark.filterwarnings("ignore:End of file", "ignore:Expected")
@pytest.mark.parametrize("form", ["plain", "jpeg", "jpeg2000", "rle", "deflated"])
def test_a_file_cut_anywhere_fails_and_spares_other_series(tmp_path, form):
    sound = write_series(tmp_path, noise(1), series="2", names="sound")
    last = write_series(tmp_path, noise(2), **FORMS[form])[-1]
    content = last.read_bytes()
    for length in [*range(132, 1000, 23), len(content) // 2, len(content) - 12]:
        last.write_bytes(content[:length])
        found = found_in(tmp_path)[0]
        (cut,) = (series for series in found if last in series.files)
        with pytest.raises(InputError, match=f"{cut.name}.*{last.name}") as error:
            cut.read()
        assert "secret" not in str(error.value).lower()
        assert_same(next(series for series in found if list(series.files) == sound).read(), noise(1))


def test_a_file_cut_within_its_preamble_is_reported(tmp_path):
    (tmp_path / "IM1").write_bytes(bytes(60))
    (tmp_path / "2.dcm").write_bytes(b"")
    (series,), (skipped,) = found_in(tmp_path)
    assert skipped.files == (tmp_path / "IM1",)
    with pytest.raises(InputError, match=r"2\.dcm is truncated"):
        series.read()


def test_a_short_jpeg_stream_in_a_whole_file_is_refused(tmp_path):
    (file,) = write_series(tmp_path, noise(1), syntax="jpeg")
    stream = next(generate_frames(pydicom.dcmread(file).PixelData))
    edit(file, PixelData=encapsulate([stream[:500]]))
    with pytest.raises(InputError, match="cannot be decoded"):
        only_series(tmp_path).read()


def test_a_huge_header_is_refused(tmp_path):
    write_series(tmp_path, noise(), Rows=65535, Columns=65535)
    with pytest.raises(InputError, match="over the limit"):
        only_series(tmp_path).read()


def test_names_are_stable_distinct_and_anonymous(tmp_path):
    write_series(tmp_path / "a", noise(), Modality="SECRET")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for number, file in enumerate(sorted((tmp_path / "b").iterdir())):
        file.rename(file.with_name(f"{9 - number}.dcm"))
    write_series(tmp_path / "c", noise(), Modality="SECRET", series="2")
    a, b, c = (only_series(tmp_path / folder) for folder in "abc")
    assert a.name == b.name != c.name and a.name.isidentifier()
    assert not any(text in repr(a) for text in (PATIENT_NAME, PATIENT_ID, "SECRET"))


def test_the_documented_example_runs(tmp_path, monkeypatch, capsys):
    write_series(tmp_path / "export", noise())
    monkeypatch.chdir(tmp_path)
    exec((Path(__file__).parents[1] / "docs/dicom.md").read_text("utf-8").split("```")[1].removeprefix("python"), {})
    assert "35 x 33 x 6 voxels of 0.7 x 0.9 x 2.5 mm" in capsys.readouterr().out
