import gzip
import itertools
import resource
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO, SimpleITKIOWithReorient
from scipy.spatial.transform import Rotation

from nnunet_ext.data.normalization import is_hounsfield
from nnunet_ext.data.phantoms import phantom
from nnunet_ext.data.readers import ScanIO, ScanIOWithReorient
from nnunet_ext.data.scans import Scan, from_itk, read_mask, read_scan, write_scan
from nnunet_ext.errors import InputError

CODES = ["".join(code) for axes in itertools.permutations(["LR", "PA", "SI"]) for code in itertools.product(*axes)]


def itk_image(degrees=0):
    image = sitk.GetImageFromArray(np.random.default_rng(0).integers(0, 900, (9, 10, 11), np.int16))
    image.SetSpacing((0.7, 0.9, 2.5))
    image.SetOrigin((10, -20, 30))
    image.SetDirection(Rotation.from_euler("xz", (degrees, degrees), degrees=True).as_matrix().flatten().tolist())
    return image


@pytest.mark.parametrize("degrees", [0, 20])
def test_all_48_axis_orders_give_one_canonical_array(degrees):
    reference = from_itk(itk_image(degrees))
    for code in CODES:
        scan = from_itk(sitk.DICOMOrient(itk_image(degrees), code))
        orientation = scan.grid.canonical()
        assert np.array_equal(orientation.apply(scan.voxels), reference.voxels), code
        assert np.array_equal(orientation.inverse().apply(reference.voxels), scan.voxels), code
        assert np.allclose(scan.grid.reoriented(orientation).affine, reference.grid.affine), code
        assert np.array_equal(reference.aligned_to(scan.grid).voxels, scan.voxels), code


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".nrrd", ".mha"])
@pytest.mark.parametrize("ours, stock", [(ScanIO, SimpleITKIO), (ScanIOWithReorient, SimpleITKIOWithReorient)])
def test_readers_agree_with_nnunets_and_write_on_the_inputs_grid(ours, stock, ending, tmp_path):
    source, target = str(tmp_path / f"scan{ending}"), str(tmp_path / f"mask{ending}")
    sitk.WriteImage(sitk.DICOMOrient(itk_image(10), "ASL"), source)
    (array, properties), (expected, stock_properties) = ours().read_images([source]), stock().read_images([source])
    assert np.array_equal(array, expected)
    assert np.allclose(properties["spacing"], stock_properties["spacing"])
    ours().write_seg(array[0], target, properties)
    scan, mask = sitk.ReadImage(source), sitk.ReadImage(target)
    assert np.array_equal(sitk.GetArrayFromImage(mask), sitk.GetArrayFromImage(scan))  # values above 255 survive
    for part in "GetOrigin", "GetSpacing", "GetDirection":
        assert np.allclose(getattr(mask, part)(), getattr(scan, part)(), atol=1e-9)


def test_a_skewed_matrix_and_both_header_forms_are_kept_but_no_text(tmp_path):
    affine = np.diag([0.8, 0.8, 3, 1]) + np.eye(4, k=1) * [0, 0, 0.9, 0]
    image = nibabel.Nifti1Image(np.ones((4, 5, 6), np.int16), affine)
    image.header.set_qform(np.diag([0.8, 0.8, 3, 1]), 1)
    image.header["descrip"] = b"a patient's name"
    image.to_filename(tmp_path / "tilted.nii.gz")
    scan = read_scan(tmp_path / "tilted.nii.gz")
    assert scan.grid.voxel_ml == pytest.approx(0.8 * 0.8 * 3 / 1000)
    write_scan(tmp_path / "mask.nii.gz", Scan(scan.voxels.astype(np.uint8), scan.grid))
    header = nibabel.load(tmp_path / "mask.nii.gz").header
    assert np.array_equal(header.get_sform(), image.header.get_sform())
    assert np.array_equal(header.get_qform(), image.header.get_qform())
    assert header["descrip"] == b""


def test_scaling_units_and_byte_order_are_applied(tmp_path):
    header = nibabel.Nifti1Header(endianness=">")
    header.set_data_dtype(np.int16)
    image = nibabel.Nifti1Image(np.full((2, 3, 4, 1), 600, np.int16), np.diag([0.001, 0.001, 0.002, 1]), header)
    image.header.set_slope_inter(2, -1024)
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "scan.nii")
    scan = read_scan(tmp_path / "scan.nii")
    assert scan.voxels.shape == (4, 3, 2) and (scan.voxels == 176).all()
    assert scan.grid.spacing == pytest.approx([2, 1, 1])


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".nrrd", ".mha"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("share", [0, 0.1, 0.7, 0.98])
def test_a_truncated_file_is_refused_by_name(ending, compress, share, tmp_path):
    path = tmp_path / f"cut{ending}"
    sitk.WriteImage(itk_image(), str(path), compress)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=r"cut\..* truncated"):
        read_scan(path)


def test_a_flipped_bit_is_noticed(tmp_path):
    sitk.WriteImage(itk_image(), str(tmp_path / "scan.nii"))
    content = bytearray(gzip.compress((tmp_path / "scan.nii").read_bytes(), 0))
    content[1000] ^= 1
    (tmp_path / "scan.nii.gz").write_bytes(content)
    with pytest.raises(InputError, match="CRC"):
        read_scan(tmp_path / "scan.nii.gz")


@pytest.mark.parametrize(
    "voxels, affine, reader, cause",
    [
        (np.full((3, 3, 3), np.nan), np.eye(4), read_scan, "NaN"),
        (np.zeros((3, 3, 3, 2)), np.eye(4), read_scan, "2 frames"),
        (np.zeros((3, 3, 3)), None, read_scan, "header is blank"),
        (np.zeros((3, 3, 3), np.complex64), np.eye(4), read_scan, "complex"),
        (np.full((3, 3, 3), 0.5), np.eye(4), read_mask, "fractional"),
        (np.full((3, 3, 3), -1.0), np.eye(4), read_mask, "from -1"),
    ],
)
def test_unusable_content_is_refused_with_its_cause(voxels, affine, reader, cause, tmp_path):
    nibabel.Nifti1Image(voxels, affine).to_filename(tmp_path / "bad.nii.gz")
    with pytest.raises(InputError, match=f"bad.nii.gz.*{cause}"):
        reader(tmp_path / "bad.nii.gz")


def test_a_huge_header_is_refused_under_a_memory_cap(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((3000, 3000, 3000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    (tmp_path / "huge.mha").write_text(
        "NDims = 3\nDimSize = 3000 3000 3000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    script = """
import sys; from pathlib import Path; from nnunet_ext.data.scans import read_scan
for name in sys.argv[1:]:
    try: read_scan(Path(name))
    except ValueError as error: print(error)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script, *tmp_path.iterdir()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
        text=True,
    )
    assert output.count("27000000000 voxels, over the limit") == 2


@pytest.mark.parametrize(
    "change, expected",
    [
        (lambda ct: ct, True),
        (lambda ct: ct.clip(-160, 240), True),
        (lambda ct: ct[:, 12:36, 10:38], True),
        (lambda ct: np.where(ct < -900, -3024, ct), True),
        (lambda ct: ct + 1024, False),
        (lambda ct: np.where(ct < -1005, -2000, ct + 1024), False),
        (lambda ct: ct - 1024, False),
        (lambda ct: (ct.clip(-160, 240) + 160) / 400, False),
        (lambda ct: (ct.clip(-160, 240) + 160) * 255 // 400, False),
        (lambda ct: (ct - ct.mean()) / ct.std(), False),
        (lambda ct: np.abs(ct) * (ct > -900), False),
    ],
)
def test_hounsfield_units_are_told_from_everything_else(change, expected):
    assert is_hounsfield(change(phantom(0)[0].voxels.astype(np.float32))) == expected
