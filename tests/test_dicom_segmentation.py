import logging
import warnings

import highdicom
import numpy as np
import pydicom
import pytest
from dicom_files import FORMS, PATIENT_ID, PATIENT_NAME, write_series
from test_dicom import noise, only_series

from nnunet_ext.data.tasks import Structure
from nnunet_ext.dicom.segmentation import write_segmentation
from nnunet_ext.errors import InputError

STRUCTURES = [Structure("liver", (1, 2), 1), Structure("Läsion\\腫瘍", (2,), 2), Structure("absent", (3,), 3)]


def overlapping_masks(shape):
    masks = np.random.default_rng(0).random((3, *shape)) < 0.4
    masks[2] = masks[:, 1:2] = masks[1, 3:4] = False
    return masks


def segment(folder, masks):
    write_segmentation(folder.parent / "seg.dcm", only_series(folder), masks, STRUCTURES, "MoSE")
    return pydicom.dcmread(folder.parent / "seg.dcm")


def masks_by_position(seg, grid):
    """Read with pydicom alone, placing each frame by its own position."""
    masks = np.zeros((len(seg.SegmentSequence), *grid.shape), bool)
    for pixels, groups in zip(seg.pixel_array.reshape(-1, *grid.shape[1:]), seg.PerFrameFunctionalGroupsSequence):
        x, y, z, _ = np.linalg.solve(grid.affine, [*groups.PlanePositionSequence[0].ImagePositionPatient, 1])
        np.testing.assert_allclose((x, y, z), (0, 0, round(z)), atol=1e-4)
        masks[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1, round(z)] = pixels
    return masks


@pytest.mark.parametrize("form", ["plain", "enhanced", "anonymised", "bare"])
@pytest.mark.parametrize(
    "scan", [noise(), noise(angles=(20, 130, 5), tilt_mm=0.6), noise(1)], ids=["axial", "tilted", "one slice"]
)
def test_masks_read_back_equal_and_refer_to_their_slices(tmp_path, form, scan):
    files = write_series(tmp_path / "in", scan, **FORMS[form])
    masks = overlapping_masks(scan.grid.shape)
    seg = segment(tmp_path / "in", masks)
    np.testing.assert_array_equal(masks_by_position(seg, scan.grid), masks)
    shared = seg.SharedFunctionalGroupsSequence[0]
    cosines = shared.PlaneOrientationSequence[0].ImageOrientationPatient
    np.testing.assert_allclose(cosines, scan.grid.direction[:, :2].T.ravel(), atol=1e-6)
    assert shared.PixelMeasuresSequence[0].PixelSpacing == pytest.approx([0.9, 0.7])

    sources = {image.SOPInstanceUID: image for image in (pydicom.dcmread(file, force=True) for file in files)}
    (referenced,) = seg.ReferencedSeriesSequence
    assert sorted(item.ReferencedSOPInstanceUID for item in referenced.ReferencedInstanceSequence) == sorted(sources)
    for groups in seg.PerFrameFunctionalGroupsSequence:
        item = groups.DerivationImageSequence[0].SourceImageSequence[0]
        source = sources[item.ReferencedSOPInstanceUID]
        assert item.ReferencedSOPClassUID == source.SOPClassUID
        assert referenced.SeriesInstanceUID == source.SeriesInstanceUID
        if form == "enhanced":
            source = source.PerFrameFunctionalGroupsSequence[item.ReferencedFrameNumber - 1].PlanePositionSequence[0]
        assert groups.PlanePositionSequence[0].ImagePositionPatient == pytest.approx(source.ImagePositionPatient)


def test_highdicom_finds_the_masks_by_source_instance(tmp_path):
    uids = [pydicom.dcmread(file).SOPInstanceUID for file in write_series(tmp_path / "in", noise())]
    masks = overlapping_masks(noise().grid.shape)
    seg = highdicom.seg.Segmentation.from_dataset(segment(tmp_path / "in", masks))
    pixels = seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    np.testing.assert_array_equal(np.moveaxis(pixels, -1, 0), masks)
    assert [item.SegmentLabel for item in seg.SegmentSequence] == ["liver", "Läsion 腫瘍", "absent"]
    assert seg.SegmentsOverlap == "YES"


def test_empty_masks_give_a_valid_file(tmp_path):
    write_series(tmp_path / "in", noise())
    seg = segment(tmp_path / "in", np.zeros((3, 6, 33, 35), bool))
    assert len(seg.SegmentSequence) == 3 and seg.NumberOfFrames >= 1 and not seg.pixel_array.any()


def test_the_patient_reaches_the_file_but_no_warning_or_log(tmp_path, caplog):
    name = f"{PATIENT_NAME}é"
    malformed = {"StudyInstanceUID": f"1.{PATIENT_ID}", "PatientBirthDate": PATIENT_ID, "PatientSex": "unknown"}
    write_series(tmp_path / "in", noise(), SpecificCharacterSet="ISO_IR 100", PatientName=name, **malformed)
    caplog.clear()
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.INFO):
        warnings.simplefilter("always")
        seg = segment(tmp_path / "in", overlapping_masks(noise().grid.shape))
    assert "secret" not in f"{[str(each.message) for each in caught]} {caplog.text}".lower()
    assert (seg.PatientName, seg.PatientID, seg.StudyDate) == (name, PATIENT_ID, "20200101")


def test_a_source_without_uids_is_refused(tmp_path):
    write_series(tmp_path / "in", noise(), SeriesInstanceUID=None)
    with pytest.raises(InputError, match="lacks the UIDs"):
        segment(tmp_path / "in", overlapping_masks(noise().grid.shape))
    assert not (tmp_path / "seg.dcm").exists()
