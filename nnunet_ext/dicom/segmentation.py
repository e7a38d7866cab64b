"""Writing masks as a DICOM segmentation (SEG) of the series that they were drawn on."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import highdicom
import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import DSfloat

from ..data.geometry import Array
from ..data.tasks import Structure
from ..errors import InputError
from ..files import staged
from ..pictures import colour_of
from .headers import Frame
from .series import Series

_PRODUCT = "nnunet-ext"
_TISSUE = Code("85756007", "SCT", "Tissue")  # a label's name does not say which coded structure it is
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_TYPE_2 = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)


def write_segmentation(
    path: Path, series: Series, masks: Array, structures: Sequence[Structure], algorithm: str
) -> None:
    """`masks` (K, z, y, x) are boolean, lie on the grid of `series.read()` and may overlap. Mask k is segment k + 1."""
    if masks.shape != (len(structures), *series.shape):
        raise ValueError(f"Expected masks of shape {(len(structures), *series.shape)}, not {masks.shape}.")
    source = dcmread(series.frames[0].path, stop_before_pixels=True, force=True)
    if not all(source.get(keyword) for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")):
        raise InputError(f"DICOM series {series.name} lacks the UIDs that a SEG refers to. Export it again with them.")
    source.decode()
    reference_frame = source.get("FrameOfReferenceUID") or uid.generate_uid(entropy_srcs=[series.name])
    # Empty slices are left out, but a SEG must have a frame.
    kept = np.flatnonzero(masks.any(axis=(0, 2, 3))).tolist() or [0]
    segmentation = highdicom.seg.Segmentation(
        source_images=[_stand_in(series, z, source, reference_frame) for z in kept],
        pixel_array=np.moveaxis(masks[:, kept].astype(bool, copy=False), 0, -1),
        segmentation_type="BINARY",
        segment_descriptions=[_describe(k + 1, structure, algorithm) for k, structure in enumerate(structures)],
        series_instance_uid=highdicom.UID(),
        series_number=9000,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer=_PRODUCT,
        manufacturer_model_name=_PRODUCT,
        software_versions=version(_PRODUCT),
        device_serial_number="0",
        content_label="SEGMENTATION",
        series_description=_long_string(algorithm),
        specific_character_set="ISO_IR 192",
    )
    segmentation.copy_patient_and_study_information(source)
    _refer_to_sources(segmentation, series.frames, source.SOPClassUID)
    with staged(path) as temporary:
        segmentation.save_as(temporary)


def _stand_in(series: Series, z: int, source: Dataset, reference_frame: str) -> Dataset:
    """Slice `z` as a plain image of nobody, whose UID is `z`.

    highdicom refuses real sources with missing attributes, rounded orientations or several multi-frame files, and its
    warnings quote the patient's name.
    """

    def decimals(values: Array) -> list[DSfloat]:
        return [DSfloat(value, auto_format=True) for value in values.ravel().tolist()]

    image, first = Dataset(), series.frames[0]
    for keyword in _TYPE_2:
        setattr(image, keyword, None)
    image.SOPClassUID, image.SOPInstanceUID, image.Modality = uid.CTImageStorage, str(z), series.modality
    image.StudyInstanceUID, image.SeriesInstanceUID = source.StudyInstanceUID, source.SeriesInstanceUID
    image.FrameOfReferenceUID = reference_frame
    image.LossyImageCompression = source.get("LossyImageCompression") or "00"
    image.Rows, image.Columns = first.size
    image.ImagePositionPatient = decimals(series.frames[z].position)
    image.ImageOrientationPatient, image.PixelSpacing = decimals(first.cosines), decimals(first.spacing)
    height = float((series.frames[-1].position - first.position) @ np.cross(*first.cosines))
    step = height / (len(series.frames) - 1) if height else first.thickness
    image.SliceThickness = image.SpacingBetweenSlices = DSfloat(step, auto_format=True)
    return image


def _refer_to_sources(segmentation: Dataset, frames: Sequence[Frame], sop_class: str) -> None:
    """Replace the references to stand-ins."""

    def reference(instance_uid: str) -> Dataset:
        item = Dataset()
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class, instance_uid
        return item

    derivations = (groups.DerivationImageSequence[0] for groups in segmentation.PerFrameFunctionalGroupsSequence)
    items = [derivation.SourceImageSequence[0] for derivation in derivations]
    # Segments share their items, so all are looked up before any is changed.
    for item, frame in [(item, frames[int(item.ReferencedSOPInstanceUID)]) for item in items]:
        item.update(reference(frame.instance_uid))
        if frame.index is not None:
            item.ReferencedFrameNumber = frame.index + 1
    instances = [reference(each) for each in dict.fromkeys(frame.instance_uid for frame in frames)]
    segmentation.SourceImageSequence = segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = instances


def _describe(number: int, structure: Structure, algorithm: str) -> highdicom.seg.SegmentDescription:
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=_long_string(structure.name),
        segmented_property_category=_TISSUE,
        segmented_property_type=_TISSUE,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            _long_string(algorithm), _ARTIFICIAL_INTELLIGENCE, version(_PRODUCT)
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*colour_of(structure.value)),
    )


def _long_string(text: str) -> str:
    """DICOM's LO holds 64 characters, none of them a control character. A backslash would start a second value."""
    return re.sub(r"[\\\x00-\x1f]", " ", text)[:64]
