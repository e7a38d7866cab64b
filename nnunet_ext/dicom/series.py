"""Finding the scans in a PACS export."""

import filecmp
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..data.scans import Scan, require_plausible_size
from ..errors import InputError
from ..files import digest_of
from .headers import Frame, Header, read_header
from .pixels import read_voxels
from .stacks import grid_of, grouped, parallel_stacks, volumes_of


@dataclass(frozen=True)
class Skipped:
    files: tuple[Path, ...]
    reason: str


@dataclass(frozen=True)
class Series:
    """One volume of a DICOM series. Damaged files that belong to no known series form one with no frames."""

    name: str
    """The modality and a hash, which is the same wherever the files lie."""
    modality: str
    frames: tuple[Frame, ...] = field(repr=False)
    """In the order of the z axis."""
    damaged: tuple[Path, ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        return (*dict.fromkeys(frame.path for frame in self.frames), *self.damaged)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (len(self.frames), *self.frames[0].size) if self.frames else (0, 0, 0)

    def read(self) -> Scan:
        try:
            if self.damaged:
                raise InputError(f"{self.damaged[0]} is truncated, damaged or unreadable. Export it again")
            require_plausible_size(self.shape)
            grid = grid_of(self.frames)
            return Scan(read_voxels(self.frames, self.modality), grid)
        except InputError as error:
            raise InputError(f"DICOM series {self.name}: {error}.") from None


def find_series(files: Sequence[Path]) -> tuple[list[Series], list[Skipped]]:
    """The scans among `files`, from their headers alone, and the DICOM files that are not part of one."""
    headers = [header for path in sorted(set(files)) if (header := read_header(path))]
    found = [each for group in grouped(headers, lambda header: header.series) for each in _sort_out(group)]
    return [each for each in found if isinstance(each, Series)], [each for each in found if isinstance(each, Skipped)]


def _sort_out(headers: list[Header]) -> Iterator[Series | Skipped]:
    """For the files of one DICOM series."""
    for group in grouped(headers, lambda header: header.skip_reason):
        if reason := group[0].skip_reason:
            yield Skipped(tuple(header.path for header in group), reason)
    damaged = tuple(header.path for header in headers if not header.frames and not header.skip_reason)
    images, copies = _without_copies([header for header in headers if header.frames])
    if copies:
        yield Skipped(copies, "an identical copy of another file")
    stacks, volumes = parallel_stacks([frame for header in images for frame in header.frames]), []
    for stack in stacks:
        if len(stack) == 1 and (len(stacks) > 1 or stack[0].is_capture):
            reason = "a screen capture" if stack[0].is_capture else "a localizer, or a slice unlike the rest"
            yield Skipped((stack[0].path,), reason)
        else:
            volumes += volumes_of(stack)
    first = (images or headers)[0]
    # There is no telling which volume a damaged file belongs to, so it fails them all.
    for volume in volumes or ([[]] if damaged else []):
        slices = [(frame.instance_uid, frame.index, *frame.position.tolist()) for frame in volume]
        uids = [part for part in first.series if part != str(first.path.parent)]
        yield Series(f"{first.modality}_{digest_of([uids, slices])}", first.modality, tuple(volume), damaged)


def _without_copies(headers: list[Header]) -> tuple[list[Header], tuple[Path, ...]]:
    kept, copies = [], []
    for first, *others in grouped(headers, lambda each: (each.frames[0].instance_uid, *each.frames[0].position)):
        kept.append(first)
        for other in others:
            if filecmp.cmp(first.path, other.path, shallow=False):
                copies.append(other.path)
            else:
                kept.append(other)
    return kept, tuple(copies)
