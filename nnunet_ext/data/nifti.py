"""NIfTI through nibabel. SimpleITK reads truncated files without complaint, and refuses skewed direction matrices."""

import gzip
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from ..errors import InputError
from .geometry import Array, Grid

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by the low bits of xyzt_units: metres and microns
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


class BlankHeaderError(InputError):
    """The header states no orientation."""


def read(path: Path, check_size: Callable[[Sequence[int]], None], allow_blank: bool) -> tuple[Array, Grid]:
    """Voxels (z, y, x) and their grid. `check_size` sees the shape before any voxel is read."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as stream:
        second_version = nibabel.Nifti2Header.may_contain_header(stream.read(540))
        stream.seek(0)
        kind: Any = nibabel.Nifti2Image if second_version else nibabel.Nifti1Image
        image = kind.from_file_map(kind.make_file_map({"image": stream}), mmap=False)
        header, shape = image.header, image.shape
        check_size(shape)
        if math.prod(shape[3:]) > 1:
            raise InputError(f"it has {math.prod(shape[3:])} frames. Save each as a file of its own")
        if len(shape) > 2 and not (allow_blank or header["qform_code"] or header["sform_code"]):
            raise BlankHeaderError(
                "its header is blank, so left and right are unknown. Export it again with its orientation"
            )
        voxels = image.dataobj.get_unscaled().T.reshape(-1, shape[1], shape[0])
        stream.read(1)  # gzip checks its CRC on reaching the end
    voxels = voxels.astype(voxels.dtype.newbyteorder("="), copy=False)
    if (image.dataobj.slope, image.dataobj.inter) != (1, 0):
        voxels = voxels * np.float32(image.dataobj.slope) + np.float32(image.dataobj.inter)
    affine = _RAS_TO_LPS @ image.affine
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    fields = {name: header[name].tolist() for name in _GEOMETRY_FIELDS}
    return voxels, Grid(voxels.shape, affine, len(shape) == 2, fields)


def write(path: Path, voxels: Array, grid: Grid) -> None:
    """Only geometry is carried over from the input's header, whose text fields may name the patient."""
    array = (voxels[0] if grid.planar else voxels).T
    image = nibabel.Nifti1Image(array, None, dtype=array.dtype)
    if grid.nifti_fields is None:
        image.header.set_qform(_RAS_TO_LPS @ grid.affine, "scanner")
        image.header.set_sform(_RAS_TO_LPS @ grid.affine, "scanner")
        image.header.set_xyzt_units("mm")
    for name, value in (grid.nifti_fields or {}).items():
        image.header[name] = value
    image.to_filename(path)
