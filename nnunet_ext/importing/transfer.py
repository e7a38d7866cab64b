"""Making an nnU-Net data set from downloads or clinic folders."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from ..data.dataset import Case, RawDataset
from ..data.geometry import Array
from ..data.normalization import is_hounsfield
from ..data.scans import Scan, on_grid, split_ending, write_scan
from ..data.tasks import Structure
from ..errors import InputError
from ..files import new_folder, write_json
from ..parallel import map_cases
from ..tables import write_csv
from .labels import relabelling
from .sources import Source, read_image, read_mask_file, read_slice_masks

Mismatch = Literal["refuse", "exclude", "use-image"]
"""What to do with a mask whose header disagrees with its image's."""

_ENDING = ".nii.gz"
_MOST_LISTED = 20
_LARGE_OFFSET = 500


@dataclass(frozen=True)
class Outcome:
    case: Case
    values: frozenset[int] | None = None
    """Those in the source's mask, or None if the case was not imported."""
    note: str = ""
    is_error: bool = False


def import_dataset(
    cases: Sequence[Case],
    labels: Sequence[Structure],
    output: Path,
    channels: Sequence[str] = ("CT",),
    mismatch: Mismatch = "refuse",
    ct_offset: float | None = None,
) -> tuple[RawDataset, list[Outcome]]:
    """Write `cases` to `output`. `labels` hold the source's values. `ct_offset` is what water reads in CT channels."""
    new_labels = relabelling(labels)
    content = {"channel_names": {str(number): name for number, name in enumerate(channels)}, **new_labels.entries}
    is_ct = RawDataset(output, content | {"file_ending": _ENDING}).is_ct
    if len(channels) != len(cases[0].images):
        raise InputError(f"There are {len(cases[0].images)} image patterns. Give a --channel for each, in order.")
    if ct_offset is not None and not (any(is_ct) and math.isfinite(ct_offset)):
        raise InputError("--ct-offset needs a number and a channel called CT. Correct it, or leave it out.")

    with new_folder(output) as folder:

        def transfer(case: Case) -> Outcome:
            try:
                images = [read_image(path) for path in case.images]
                mask, note = _mask_of(case, images[0], mismatch)
                if mask is None:
                    return Outcome(case, note=note)
                _write_images(case, images, is_ct, ct_offset, folder / "imagesTr")
            except InputError as error:
                return Outcome(case, note=str(error), is_error=True)
            write_scan(
                folder / "labelsTr" / f"{case.name}{_ENDING}", Scan(new_labels.lookup[mask], images[0].scan.grid)
            )
            return Outcome(case, frozenset(np.unique(mask[mask > 0]).tolist()), note)

        outcomes = map_cases(transfer, cases, "Importing")
        _require_complete(outcomes, labels)
        count = sum(outcome.values is not None for outcome in outcomes)
        write_json(folder / "dataset.json", content | {"numTraining": count, "file_ending": _ENDING})
        header = ["case", *(f"image_{number}" for number in range(len(channels))), "mask", "note"]
        rows = ([each.case.name, *map(str, (*each.case.images, each.case.label)), each.note] for each in outcomes)
        write_csv(folder / "sources.csv", header, rows)
    return RawDataset(output), outcomes


def _mask_of(case: Case, image: Source, mismatch: Mismatch) -> tuple[Array | None, str]:
    """The mask on the image's grid, or None to leave the case out, and a note of what was done."""
    if case.label.is_dir():
        return read_slice_masks(case.label, image), ""
    mask, header = read_mask_file(case.label, image)
    if header is None:
        return mask, ""
    if mismatch == "exclude":
        return None, "excluded: the mask is not on the image's grid"
    has_same_shape = mask.shape == image.scan.grid.shape
    if mismatch == "use-image" and has_same_shape:
        return mask, "the mask took the image's geometry"
    remedy = ", or use --mismatch use-image if only the mask's header is wrong" if has_same_shape else ""
    raise InputError(
        f"{case.label} ({header}) is not on the grid of {case.images[0]} ({image.scan.grid}). Leave it out with "
        f"--exclude or --mismatch exclude{remedy}."
    )


def _write_images(case: Case, images: list[Source], is_ct: list[bool], ct_offset: float | None, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    grid = images[0].scan.grid
    for channel, (path, image) in enumerate(zip(case.images, images)):
        voxels = on_grid(image.scan, grid, path, case.images[0])
        if is_ct[channel]:
            voxels = _in_hounsfield_units(voxels, ct_offset, path)
        target = folder / f"{case.name}_{channel:04d}{_ENDING}"
        if channel == 0 and split_ending(path)[1] == _ENDING and not (is_ct[0] and ct_offset):
            shutil.copyfile(path, target)
        else:
            write_scan(target, Scan(voxels, grid))


def _in_hounsfield_units(voxels: Array, offset: float | None, path: Path) -> Array:
    if offset:
        # Shifted this far, bone would pass for soft tissue in the check below.
        if abs(offset) >= _LARGE_OFFSET and is_hounsfield(voxels):
            raise InputError(f"{path} is already in Hounsfield units. Leave out --ct-offset, or exclude the case.")
        is_whole = voxels.dtype.kind != "f" and offset == round(offset)
        voxels = np.subtract(voxels, offset, dtype=np.float32)
        if is_whole and max(-voxels.min(), voxels.max()) < 2**15:
            voxels = voxels.astype(np.int16)
    if not is_hounsfield(voxels):
        raise InputError(
            f"{path} runs from {voxels.min():g} to {voxels.max():g}{' after --ct-offset' if offset else ''}, so it is "
            "not in Hounsfield units. State what water reads with --ct-offset, or name another modality with --channel."
        )
    return voxels


def _require_complete(outcomes: list[Outcome], labels: Sequence[Structure]) -> None:
    if errors := [f"{outcome.case.name}: {outcome.note}" for outcome in outcomes if outcome.is_error]:
        summary = f"{len(errors)} of {len(outcomes)} cases cannot be imported, so nothing was written:"
        raise InputError("\n".join([summary, *errors[:_MOST_LISTED]]))
    if all(outcome.values is None for outcome in outcomes):
        raise InputError("No mask is on its image's grid. Check the patterns, or try --mismatch use-image.")
    found = values_found(outcomes)
    if absent := [label for label in labels if not found & set(label.values)]:
        raise InputError(
            f"No mask has a value of {absent[0].name}. They hold {sorted(found)[:_MOST_LISTED]}. Correct its --label."
        )


def values_found(outcomes: Sequence[Outcome]) -> set[int]:
    return {value for outcome in outcomes for value in outcome.values or ()}
