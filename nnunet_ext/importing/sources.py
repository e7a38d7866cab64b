"""Reading images and masks in the forms in which they are published."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.geometry import Array
from ..data.nifti import BlankHeaderError
from ..data.scans import Scan, read_mask, read_scan, split_ending
from ..dicom.series import Series, find_series
from ..dicom.stacks import parallel_stacks, volumes_of
from ..errors import InputError


@dataclass(frozen=True)
class Source:
    scan: Scan
    slice_files: tuple[Path, ...] = ()
    """For DICOM, the file of each slice."""


def read_image(path: Path) -> Source:
    """A scan's file, or DICOM as one file or a folder."""
    if split_ending(path)[1]:
        return Source(read_scan(path))
    found, skipped = find_series([file for file in (path, *path.rglob("*")) if file.is_file()])
    found = _rejoined(found)
    if not found:
        reason = f" ({skipped[0].files[0].name} is {skipped[0].reason})" if skipped else ""
        raise InputError(f"{path} holds no DICOM scan{reason}. Give a NIfTI, NRRD or MetaImage file, or DICOM.")
    series = next((series for series in found if series.damaged), None)
    if series is None and len(found) > 1:
        raise InputError(f"{path} holds {len(found)} DICOM scans. Put each in a folder of its own.")
    series = series or found[0]
    return Source(series.read(), tuple(frame.path for frame in series.frames))


def _rejoined(found: list[Series]) -> list[Series]:
    """Some anonymisers give every slice a series UID of its own."""
    if len(found) < 2 or any(series.shape[0] != 1 or series.damaged for series in found):
        return found
    stacks = parallel_stacks([series.frames[0] for series in found])
    return [replace(found[0], frames=tuple(volume)) for stack in stacks for volume in volumes_of(stack)]


def read_slice_masks(folder: Path, image: Source) -> Array:
    """A PNG for each DICOM file, as (z, y, x). They pair by name, which need not follow the slices' positions."""
    files = sorted((file for file in folder.glob("[!.]*") if file.suffix.lower() == ".png"), key=_natural_order)
    slices = sorted(set(image.slice_files), key=_natural_order)
    if len(slices) != len(image.scan.voxels):
        raise InputError(f"{folder} is a folder, which suits only DICOM with a file for each slice. Give a mask file.")
    by_stem = {file.stem: file for file in files}
    named = [by_stem[each.stem] for each in slices if each.stem in by_stem]
    files = named or files
    if len(set(files)) != len(slices):
        raise InputError(f"{folder} has {len(set(files))} PNG masks for {len(slices)} slices. Give each slice one.")
    paired = dict(zip(slices, files))
    return np.stack([_read_png(paired[each], image.scan.grid.shape[1:]) for each in image.slice_files])


def _natural_order(path: Path) -> list[Any]:
    """2 comes before 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.stem + " " + path.suffix)]


def _read_png(path: Path, size: tuple[int, ...]) -> Array:
    try:
        with Image.open(path) as picture:
            if picture.size[::-1] != size:
                raise InputError(f"{path} has {picture.size} pixels, but its slice has {size[::-1]}. Export it again.")
            stored = np.asarray(picture.convert("L") if picture.mode in ("1", "LA") else picture)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is truncated, damaged or not a PNG ({error}). Copy it again.") from error
    pixels: Array = np.atleast_3d(stored)[..., :3]
    if (pixels != pixels[..., :1]).any():
        raise InputError(f"{path} is in colour. Save it with one grey value for each label.")
    return pixels[..., 0]


def read_mask_file(path: Path, image: Source) -> tuple[Array, str | None]:
    """The mask on the image's grid. If its header disagrees: the voxels as stored, and what the header says."""
    try:
        mask = read_mask(path)
    except BlankHeaderError:
        return read_mask(path, allow_blank=True).voxels, "a blank header"
    aligned = mask.aligned_to(image.scan.grid)
    return (aligned.voxels, None) if aligned else (mask.voxels, str(mask.grid))
