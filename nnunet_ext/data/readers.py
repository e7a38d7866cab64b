"""Our scan reading behind nnU-Net's reader interface.

A reader keeps the axis order that the stock reader for the data set would, because nnU-Net saves probabilities in
that order and ensembles by adding arrays. Turning scans into canonical orientation is the preprocessor's first step.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from nnunetv2.imageio.reader_writer_registry import (
    determine_reader_writer_from_dataset_json,
    recursive_find_reader_writer_by_name,
)

from ..errors import InputError
from ..files import Json
from .geometry import Array, Grid, Orientation
from .scans import FILE_ENDINGS, Scan, on_grid, read_mask, read_scan, stack_channels, write_scan


class ScanIO(BaseReaderWriter):
    """Arrays in the file's own axis order."""

    supported_file_endings = FILE_ENDINGS

    def orientation(self, grid: Grid) -> Orientation:
        return Orientation()

    def present(self, voxels: Array, grid: Grid) -> tuple[Array, Json]:
        """Voxels (C, z, y, x) on `grid`, and their properties, as nnU-Net passes them on."""
        orientation = self.orientation(grid)
        shown = grid.reoriented(orientation)
        return orientation.apply(voxels), {"spacing": shown.spacing, "direction": shown.direction, "grid": grid}

    def restore(self, array: Array, properties: Json) -> Scan:
        """Undo `present` for one array (z, y, x)."""
        grid = properties["grid"]
        return Scan(self.orientation(grid).inverse().apply(array), grid)

    def read_images(self, image_fnames: Sequence[str | Path]) -> tuple[Array, Json]:
        scans = [read_scan(Path(name)) for name in image_fnames]
        return self.present(stack_channels(scans, image_fnames).astype(np.float32, copy=False), scans[0].grid)

    def read_seg(self, seg_fname: str | Path) -> tuple[Array, Json]:
        mask = read_mask(Path(seg_fname))
        return self.present(mask.voxels[None], mask.grid)

    def write_seg(self, seg: Array, output_fname: str | Path, properties: Json) -> None:
        write_scan(Path(output_fname), self.restore(seg.astype(np.min_scalar_type(int(seg.max()))), properties))


class ScanIOWithReorient(ScanIO):
    """Arrays in RAS order, for data sets that ask for one of nnU-Net's reorienting readers."""

    def orientation(self, grid: Grid) -> Orientation:
        return grid.canonical().then(Orientation(flips=(False, True, True)))


def reader_for(dataset_json: Json) -> BaseReaderWriter:
    """Ours for medical formats, and nnU-Net's for pictures and for a reader that the user wrote."""
    asked = dataset_json.get("overwrite_image_reader_writer", "None")
    if dataset_json["file_ending"].lower() in FILE_ENDINGS:
        if asked in ("None", "SimpleITKIO", "NibabelIO"):
            return ScanIO()
        if asked in ("SimpleITKIOWithReorient", "NibabelIOWithReorient"):
            return ScanIOWithReorient()
    try:
        if asked != "None":
            return recursive_find_reader_writer_by_name(asked)()
        return determine_reader_writer_from_dataset_json(dataset_json, verbose=False)()
    except RuntimeError as error:
        raise InputError(f'No reader fits dataset.json ({error}) Check its "file_ending".') from error


def read_labels(reader: BaseReaderWriter, file: Path, image: Path, properties: Json) -> Array:
    """The mask (1, z, y, x) in `file`, in the axis order of the `image` that has these `properties`."""
    if not isinstance(reader, ScanIO):
        return np.asarray(reader.read_seg(str(file))[0]).astype(np.int32)
    grid = properties["grid"]
    return reader.present(on_grid(read_mask(file), grid, file, image)[None], grid)[0]


def direction_of(properties: Json) -> Array | None:
    """The axis directions in any reader's properties, in `Grid.direction`'s form. Pictures have none."""
    if "direction" in properties:
        return np.asarray(properties["direction"])
    if "nibabel_stuff" in properties:
        affines = properties["nibabel_stuff"]
        return np.asarray(affines.get("reoriented_affine", affines["original_affine"])[:3, :3] * [[-1], [-1], [1]])
    if len(cosines := properties.get("sitk_stuff", {}).get("direction", ())) == 9:
        return np.reshape(cosines, (3, 3))
    return None
