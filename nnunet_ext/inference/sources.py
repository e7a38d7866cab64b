"""Finding the scans in whatever file or folder a user points at, and naming their outputs."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.dataset import modalities
from ..data.scans import Scan, read_scan, split_ending
from ..errors import InputError

if TYPE_CHECKING:
    from ..dicom.series import Series

_ANY_MODALITY = ""


@dataclass(frozen=True)
class Source:
    """One case, or some files that will not become one."""

    name: str
    """The mask's path in the output folder, without its ending."""
    origin: str
    """Where it came from, fit for a log: a DICOM path loses every part that holds the patient's name or ID."""
    files: tuple[Path, ...]
    read: Callable[[], list[Scan]] = field(default=list, repr=False)
    series: Series | None = None
    skipped: str = ""
    """Why this is no scan for the model."""
    error: str = ""
    """Why this scan cannot be predicted."""


def find_sources(path: Path, channels: Sequence[str], outside: Path | None = None) -> list[Source]:
    """The cases at `path` for a model with these `channels`. Hidden files, and the folder `outside`, are left out."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    root, files = (
        (path, list(_walk(path, outside))) if path.is_dir() else (path.parent, _with_channels(path, len(channels)))
    )
    sources = list(_image_files([file for file in files if split_ending(file)[1]], root, len(channels)))
    if others := [file for file in files if not split_ending(file)[1]]:
        sources += _dicom_series(others, root, channels)
    uses = Counter(source.name.casefold() for source in sources if not source.skipped)
    clash = "Another input would get the same mask name. Rename one of them."
    return [replace(source, error=clash) if uses[source.name.casefold()] > 1 else source for source in sources]


def read_one(path: Path) -> Scan:
    """The one scan in a file or DICOM folder."""
    sources = [source for source in find_sources(path, [_ANY_MODALITY]) if not source.skipped]
    if len(sources) != 1:
        raise InputError(
            f"{path} holds {len(sources)} scans. Give one NIfTI, NRRD or MetaImage file, or one DICOM series."
        )
    return sources[0].read()[0]


def _walk(folder: Path, outside: Path | None, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follows links, but not in circles."""
    if (real := folder.resolve()) in above or real == outside:
        return
    for entry in sorted(folder.iterdir()):
        if not entry.name.startswith("."):
            yield from _walk(entry, outside, above | {real}) if entry.is_dir() else [entry]


def _case_and_channel(file: Path) -> tuple[str, int | None]:
    stem = split_ending(file)[0]
    match = re.fullmatch(r"(.+)_(\d{4})", stem)
    return (match[1], int(match[2])) if match else (stem, None)


def _with_channels(file: Path, channels: int) -> list[Path]:
    """One channel's file stands for its whole case."""
    case = _case_and_channel(file)[0]
    return [file] if channels == 1 else sorted(f for f in file.parent.iterdir() if _case_and_channel(f)[0] == case)


def _image_files(files: list[Path], root: Path, channels: int) -> Iterator[Source]:
    cases: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        cases[file.parent / _case_and_channel(file)[0]].append(file)
    for case, members in cases.items():
        numbers = [_case_and_channel(member)[1] for member in members]
        if numbers == list(range(channels)):
            yield _files_source(case, members, root)
        elif channels == 1:  # any digits number cases, not channels
            yield from (_files_source(file.with_name(split_ending(file)[0]), [file], root) for file in members)
        else:
            error = (
                f"The model takes {channels} channels. Name them {case.name}_0000 to {case.name}_{channels - 1:04d}."
            )
            yield replace(_files_source(case, members, root), error=error)


def _files_source(case: Path, files: list[Path], root: Path) -> Source:
    # A detached header's voxels lie beside it, and changing them changes the case.
    headers = (file for file in files if file.suffix.lower() in (".mhd", ".nhdr"))
    detached = [data for header in headers for data in sorted(header.parent.glob(f"{glob.escape(header.stem)}.*"))]
    origin = " + ".join(file.relative_to(root).as_posix() for file in files)
    return Source(case.relative_to(root).as_posix(), origin, (*files, *detached), lambda: list(map(read_scan, files)))


def _dicom_series(files: list[Path], root: Path, channels: Sequence[str]) -> Iterator[Source]:
    from ..dicom.privacy import anonymous_path
    from ..dicom.series import find_series

    def read(series: Series) -> list[Scan]:
        return [series.read()]

    found, skipped = find_series(files)
    wants_ct = modalities(list(channels))[0] == "ct"
    for series in found:
        source = Source(series.name, anonymous_path(series.files, root), series.files, partial(read, series), series)
        if series.frames and channels[0] != _ANY_MODALITY and wants_ct != (series.modality == "CT"):
            yield replace(source, skipped=f"it is {series.modality}, and the model takes {channels[0]}")
        elif len(channels) > 1:
            yield replace(source, error="The model takes several channels. Save them as NAME_0000.nii.gz and so on.")
        else:
            yield source
    for each in skipped:
        yield Source("", anonymous_path(each.files, root), each.files, skipped=each.reason)
