"""Scans and masks in memory, and the files they come from and go to."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from ..errors import InputError
from ..files import staged
from . import nifti
from .geometry import Array, Grid

FILE_ENDINGS = (".nii.gz", ".nii", ".nrrd", ".nhdr", ".mha", ".mhd", ".gipl")
MOST_VOXELS = 2**31
"""A 2 m scan at 0.5 mm with slices of 512 x 512 has half as many."""
_ITK_FORMAT = {".nrrd": "Nrrd", ".nhdr": "Nrrd", ".mha": "Meta", ".mhd": "Meta", ".gipl": "Gipl"}


@dataclass(frozen=True)
class Scan:
    voxels: Array
    """(z, y, x), in the type that the file has."""
    grid: Grid

    def aligned_to(self, grid: Grid) -> Scan | None:
        """The same voxels in the axis order of `grid`, or None if they lie elsewhere."""
        orientation = self.grid.canonical().then(grid.canonical().inverse())
        fits = grid.coincides_with(self.grid.reoriented(orientation))
        return Scan(orientation.apply(self.voxels), grid) if fits else None


def split_ending(path: Path) -> tuple[str, str]:
    """A file's name without its ending, and the ending in lower case, which is empty if it is not a scan's."""
    ending = next((ending for ending in FILE_ENDINGS if path.name.lower().endswith(ending)), "")
    return path.name[: len(path.name) - len(ending)], ending


def require_plausible_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_VOXELS:
        raise InputError(f"its header claims {math.prod(shape)} voxels, over the limit of {MOST_VOXELS}. Crop the scan")


def read_scan(path: Path, allow_blank: bool = False) -> Scan:
    ending = split_ending(path)[1]
    try:
        if not path.is_file():
            raise InputError("there is no such file. Add it, or check the name")
        if ending.startswith(".nii"):
            return _checked(*nifti.read(path, require_plausible_size, allow_blank))
        reader = sitk.ImageFileReader()
        reader.SetFileName(str(path))
        reader.SetImageIO(f"{_ITK_FORMAT[ending]}ImageIO" if ending else "")
        reader.ReadImageInformation()
        require_plausible_size([*reader.GetSize(), reader.GetNumberOfComponents()])
        return from_itk(reader.Execute())
    except InputError as error:
        raise type(error)(f"{path}: {error}.") from None
    except (RuntimeError, OSError, EOFError, ValueError, zlib.error, WrapStructError, HeaderDataError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"{path} is truncated, damaged or not a scan ({cause}). Copy or export it again.") from error


def read_mask(path: Path, allow_blank: bool = False) -> Scan:
    """A label map, as unsigned integers."""
    scan = read_scan(path, allow_blank)
    if scan.voxels.dtype == np.uint8:
        return scan
    whole = np.rint(scan.voxels) if scan.voxels.dtype.kind == "f" else scan.voxels
    if whole is not scan.voxels and np.abs(whole - scan.voxels).max() > 1e-3:
        raise InputError(f"{path} has fractional label values. Resample masks with nearest-neighbour interpolation.")
    if whole.min() < 0 or whole.max() > 65535:
        raise InputError(f"{path} has label values from {whole.min()} to {whole.max()}. Keep them within 0 to 65535.")
    return Scan(whole.astype(np.min_scalar_type(int(whole.max()))), scan.grid)


def on_grid(scan: Scan, grid: Grid, name: object, reference: object) -> Array:
    """The voxels of `scan`, called `name`, on the `grid` of `reference`."""
    if (aligned := scan.aligned_to(grid)) is None:
        raise InputError(
            f"{name} ({scan.grid}) is not on the grid of {reference} ({grid}). Resample it, or correct its header."
        )
    return aligned.voxels


def stack_channels(scans: Sequence[Scan], names: Sequence[object]) -> Array:
    """(C, z, y, x) on the grid of the first."""
    channels = [on_grid(scan, scans[0].grid, name, names[0]) for scan, name in zip(scans, names)]
    return channels[0][None] if len(channels) == 1 else np.stack(channels)


def write_scan(path: Path, scan: Scan) -> None:
    with staged(path) as temporary:
        if split_ending(path)[1].startswith(".nii"):
            nifti.write(temporary, scan.voxels, scan.grid)
        else:
            sitk.WriteImage(to_itk(scan), str(temporary), True)


def from_itk(image: sitk.Image) -> Scan:
    size, dimension = image.GetSize(), image.GetDimension()
    if image.GetNumberOfComponentsPerPixel() > 1 or math.prod(size[3:]) > 1:
        raise InputError("it has several frames or colours. Save each as a file of its own")
    space, affine = min(dimension, 3), np.eye(4)
    affine[:space, :space] = (np.reshape(image.GetDirection(), (dimension, -1)) * image.GetSpacing())[:space, :space]
    affine[:space, 3] = image.GetOrigin()[:space]
    voxels = sitk.GetArrayFromImage(image).reshape(-1, size[1], size[0])
    return _checked(voxels, Grid(voxels.shape, affine, planar=dimension == 2))


def to_itk(scan: Scan) -> sitk.Image:
    space = 2 if scan.grid.planar else 3
    image = sitk.GetImageFromArray(scan.voxels[0] if scan.grid.planar else scan.voxels, isVector=False)
    image.SetSpacing(scan.grid.spacing[::-1][:space])
    image.SetOrigin(scan.grid.affine[:space, 3].tolist())
    image.SetDirection(scan.grid.direction[:space, :space].flatten().tolist())
    return image


def _checked(voxels: Array, grid: Grid) -> Scan:
    if voxels.dtype.kind not in "uif":
        raise InputError(f"its voxels are of type {voxels.dtype}. Save it with one real number for each voxel")
    if not np.isfinite(grid.affine).all() or min(grid.spacing) == 0 or abs(np.linalg.det(grid.direction)) < 0.1:
        raise InputError("its header has a zero or undefined spacing or direction. Export it again")
    if voxels.dtype.kind == "f" and not np.isfinite([voxels.min(), voxels.max()]).all():
        raise InputError("it has NaN or infinite voxels. Replace them with the background's value")
    return Scan(voxels, grid)
