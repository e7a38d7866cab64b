"""What one file's header says: the slices that it holds, or why it holds none."""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydicom import Dataset, uid
from pydicom.filereader import read_partial

from ..data.geometry import Array

_PIXEL_TAGS = {0x7FE00008, 0x7FE00009, 0x7FE00010}
_PREAMBLE = 128
_MODALITIES = ("CT", "MR", "PT", "NM", "US", "XA", "OPT")  # anything else could be free text
_BY_IMAGE_TYPE = {
    r"LOCALIZER|SCOUT": "a scout or localizer",
    r"SCREEN|DOSE|\bPROT\b": "a screen capture or dose report",
    r"PROJECTION IMAGE": "a projection",
    r"MOSAIC": "a mosaic, which must be converted to NIfTI first",
}


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice, which is a whole file or a frame of an enhanced image."""

    path: Path
    index: int | None
    """Within an enhanced image."""
    instance_uid: str
    size: tuple[int, int]
    """Rows and columns."""
    position: Array
    cosines: Array
    """Of the x axis, then of the y axis."""
    spacing: Array
    """In mm, along y and x."""
    thickness: float
    slope: float
    intercept: float
    acquisition: int
    contrasts: tuple[str, ...]
    """Whatever else tells apart slices that lie in one place."""
    is_capture: bool


@dataclass(frozen=True)
class Header:
    """With neither frames nor a reason to skip it, the file is damaged."""

    path: Path
    series: tuple[str, ...]
    """Equal for the files of one series. It identifies the patient, so it must never be shown."""
    modality: str = "OT"
    frames: tuple[Frame, ...] = ()
    skip_reason: str | None = None


def read_header(path: Path) -> Header | None:
    """None if the file is not DICOM."""
    try:
        with path.open("rb") as file:
            start = file.read(_PREAMBLE + 4)
            named_dicom = path.suffix.lower() in (".dcm", ".ima") and not path.name.startswith(".")
            declared = named_dicom or start[_PREAMBLE:] == b"DICM"
            if not declared and len(start) < _PREAMBLE + 4 and not any(start[:_PREAMBLE]):
                return Header(path, (), skip_reason="an empty file, perhaps cut off while copying")
            # Old archives leave out the preamble, and begin with an element of group 2 or 8.
            if not declared and start[:2] not in (b"\x02\x00", b"\x08\x00"):
                return None
            file.seek(0)
            header = _parse(path, file)
            return header or (Header(path, (_content_hash(path),)) if declared else None)
    except OSError:
        return Header(path, (str(path),))


def _parse(path: Path, file: BinaryIO) -> Header | None:
    """None if the header does not even say which series the file belongs to."""
    has_pixels, header = False, None

    def at_pixels(tag: int, _vr: str | None, _length: int) -> bool:
        nonlocal has_pixels
        has_pixels = int(tag) in _PIXEL_TAGS
        return has_pixels

    try:
        dataset = read_partial(file, at_pixels, force=True)
        kind = uid.UID(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.SOPClassUID)
        if kind.keyword and "ImageStorage" not in kind.keyword:
            return Header(path, (kind,), skip_reason=f"not a scan ({kind.name})")
        series = str(dataset.get("SeriesInstanceUID") or (path.parent if has_pixels else ""))
        if not series:
            return None
        key = str(dataset.get("PatientID")), str(dataset.get("StudyInstanceUID")), series
        modality = dataset.Modality if dataset.get("Modality") in _MODALITIES else "OT"
        header = Header(path, key, modality)
        if not has_pixels:
            return header if kind.keyword else Header(path, key, skip_reason="not a scan (it has no pixels)")
        if reason := _skip_reason(dataset):
            return Header(path, key, skip_reason=reason)
        return Header(path, key, modality, _frames(path, dataset, "SecondaryCapture" in kind.keyword))
    except Exception:  # pydicom meets damage with errors of many types, whose messages may quote the header
        return header


def _skip_reason(dataset: Dataset) -> str | None:
    image_type = str(dataset.get("ImageType")).upper()
    for pattern, reason in _BY_IMAGE_TYPE.items():
        if re.search(pattern, image_type):
            return reason
    if dataset.get("SamplesPerPixel", 1) != 1 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        return "a colour picture"
    sources = _sources(dataset)
    if not _find(sources[0], "ImagePositionPatient") or not _find(sources[0], "ImageOrientationPatient"):
        return "a picture with no position in the patient, such as a screen capture"
    return None


def _sources(dataset: Dataset) -> list[list[Dataset]]:
    """For each frame, where its attributes may be: its own functional groups, the shared ones, the file's top level."""

    def macros(groups: Dataset) -> list[Dataset]:
        return [group.value[0] for group in groups if group.VR == "SQ" and group.value and not group.is_private]

    shared = [macro for groups in dataset.get("SharedFunctionalGroupsSequence", []) for macro in macros(groups)]
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()]
    return [[*macros(groups), *shared, dataset] for groups in per_frame]


def _find(sources: list[Dataset], keyword: str, default: Any = None) -> Any:
    return next((value for source in sources if (value := source.get(keyword)) not in (None, "")), default)


def _frames(path: Path, dataset: Dataset, is_capture: bool) -> tuple[Frame, ...]:
    sources = _sources(dataset)
    if len(sources) != int(dataset.get("NumberOfFrames") or 1):
        raise ValueError("not every frame has a position")
    instance_uid = str(dataset.get("SOPInstanceUID") or "") or f"2.25.{int(_content_hash(path)[:32], 16)}"
    contrasts = (
        *("EchoNumbers", "EchoTime", "EffectiveEchoTime", "TemporalPositionIdentifier", "TemporalPositionIndex"),
        *("DiffusionBValue", "NominalPercentageOfCardiacPhase", "ImageType", "FrameType", "StackID"),
    )
    frames = tuple(
        Frame(
            path=path,
            index=index if "PerFrameFunctionalGroupsSequence" in dataset else None,
            instance_uid=instance_uid,
            size=(int(dataset.Rows), int(dataset.Columns)),
            position=np.array(_find(own, "ImagePositionPatient"), float).reshape(3),
            cosines=np.array(_find(own, "ImageOrientationPatient"), float).reshape(2, 3),
            spacing=np.array(_find(own, "PixelSpacing", (0, 0)), float).reshape(2),
            thickness=abs(float(_find(own, "SliceThickness") or _find(own, "SpacingBetweenSlices") or 1)),
            slope=float(_find(own, "RescaleSlope", 1)),
            intercept=float(_find(own, "RescaleIntercept", 0)),
            acquisition=int(_find(own, "AcquisitionNumber", 0)),
            contrasts=tuple(str(_find(own, keyword)) for keyword in contrasts),
            is_capture=is_capture,
        )
        for index, own in enumerate(sources)
    )
    for frame in frames:
        total = frame.position.sum() + frame.cosines.sum() + frame.spacing.sum() + frame.slope + frame.intercept
        if not math.isfinite(total + frame.thickness) or not frame.slope or not min(frame.size):
            raise ValueError("a number is undefined")
    return frames


def _content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
