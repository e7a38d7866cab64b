"""Writing a `Scan` as DICOM, in the forms that a PACS exports."""

import copy

import imagecodecs
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate
from pydicom.valuerep import DSfloat

PATIENT_NAME, PATIENT_ID = "Secretname", "SECRET-4711"
COMPRESSIONS = {
    "jpeg": uid.JPEGLosslessSV1,
    "jpeg-ls": uid.JPEGLSLossless,
    "jpeg2000": uid.JPEG2000Lossless,
    "rle": uid.RLELossless,
}
SYNTAXES = {
    None: uid.ExplicitVRLittleEndian,
    "implicit": uid.ImplicitVRLittleEndian,
    "deflated": uid.DeflatedExplicitVRLittleEndian,
}
FORMS = {
    "plain": {},
    **{name: {"syntax": name} for name in (*COMPRESSIONS, "implicit", "deflated")},
    "enhanced": {"enhanced": True},
    "enhanced-jpeg": {"enhanced": True, "syntax": "jpeg"},
    "signed-jpeg": {"syntax": "jpeg", "intercept": 0},
    "anonymised": {"anonymised": True},
    "bare": {"syntax": "implicit", "preamble": False},
}
"""Options for `write_series`, by name."""


def write_series(
    folder,
    scan,
    *,
    syntax=None,
    enhanced=False,
    anonymised=False,
    preamble=True,
    slope=1,
    intercept=-1024,
    names="IM{:04d}",
    shuffle=True,
    series="1",
    **attributes,
):
    """Write `scan` as CT, and return the files in the order of its z axis. Its affine may be oblique or tilted.

    `series` seeds the UIDs: calls with the same `series` and different `names` add to one series. `attributes` are
    DICOM keywords. They, `slope` and `intercept` may be functions of the slice's z. Files are numbered by `names`, in
    random order if `shuffle`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    depth = len(scan.voxels)
    numbers = np.random.default_rng(0).permutation(depth) if shuffle else np.arange(depth)
    slopes, intercepts = (np.array([_at(value, z) for z in range(depth)], float) for value in (slope, intercept))
    stored = np.rint((scan.voxels - intercepts[:, None, None]) / slopes[:, None, None])
    stored = stored.astype(np.int16 if stored.min() < 0 else np.uint16)
    images = []
    for z in range(depth):
        image = _image(scan.grid, z, series, anonymised)
        image.SOPInstanceUID = uid.generate_uid(entropy_srcs=[series, names, str(z)])
        image.InstanceNumber, image.PixelRepresentation = int(numbers[z]) + 1, int(stored.dtype == np.int16)
        image.RescaleSlope, image.RescaleIntercept = _decimals([slopes[z], intercepts[z]])
        for keyword, value in attributes.items():
            setattr(image, keyword, _at(value, z))
        images.append(image)
    if enhanced:
        order = np.argsort(numbers)
        return [_save(folder / names.format(0), _enhanced([images[z] for z in order]), stored[order], syntax, preamble)]
    return [_save(folder / names.format(numbers[z]), images[z], stored[z], syntax, preamble) for z in range(depth)]


def _at(value, z):
    return value(z) if callable(value) else value


def _decimals(values):
    return [DSfloat(float(value), auto_format=True) for value in values]


def _image(grid, z, series, anonymised):
    image = Dataset()
    image.SOPClassUID, image.Modality, image.ImageType = uid.CTImageStorage, "CT", ["ORIGINAL", "PRIMARY", "AXIAL"]
    image.StudyInstanceUID = uid.generate_uid(entropy_srcs=["study"])
    image.SeriesInstanceUID = uid.generate_uid(entropy_srcs=["series", series])
    if not anonymised:
        image.PatientName, image.PatientID, image.SeriesDescription = PATIENT_NAME, PATIENT_ID, f"CT {PATIENT_NAME}"
        image.PatientBirthDate, image.PatientSex, image.AccessionNumber, image.StudyID = "19700101", "O", "1", "1"
        image.StudyDate, image.StudyTime, image.SeriesNumber, image.AcquisitionNumber = "20200101", "120000", 1, 1
        image.FrameOfReferenceUID = uid.generate_uid(entropy_srcs=["frame of reference"])
        image.SliceThickness = _decimals(grid.spacing)[0]
    image.ImagePositionPatient = _decimals((grid.affine @ (0, 0, z, 1))[:3])
    image.ImageOrientationPatient = _decimals(grid.direction[:, :2].T.ravel())
    image.PixelSpacing = _decimals(grid.spacing[1:])
    image.Rows, image.Columns = grid.shape[1:]
    image.SamplesPerPixel, image.PhotometricInterpretation = 1, "MONOCHROME2"
    image.BitsAllocated, image.BitsStored, image.HighBit = 16, 16, 15
    return image


def _enhanced(images):
    def groups(image, **macros):
        item = Dataset()
        for sequence, keywords in macros.items():
            macro = Dataset()
            macro.update({keyword: image.pop(keyword).value for keyword in keywords if keyword in image})
            setattr(item, sequence, [macro])
        return item

    per_frame = [
        groups(
            image,
            PlanePositionSequence=["ImagePositionPatient"],
            PixelValueTransformationSequence=["RescaleSlope", "RescaleIntercept"],
            FrameContentSequence=["TemporalPositionIndex"],
        )
        for image in images
    ]
    whole = copy.deepcopy(images[0])
    whole.SOPClassUID, whole.NumberOfFrames = uid.EnhancedCTImageStorage, len(images)
    whole.PerFrameFunctionalGroupsSequence = per_frame
    whole.SharedFunctionalGroupsSequence = [
        groups(
            whole,
            PlaneOrientationSequence=["ImageOrientationPatient"],
            PixelMeasuresSequence=["PixelSpacing", "SliceThickness"],
        )
    ]
    return whole


def _save(path, image, stored, syntax, preamble):
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = SYNTAXES.get(syntax, uid.ExplicitVRLittleEndian)
    image.add_new("PixelData", "OW", stored.tobytes())
    if syntax == "jpeg":  # pydicom has no encoder for it
        frames = stored.view(np.uint16).reshape(-1, image.Rows, image.Columns)
        encoded = [imagecodecs.jpeg8_encode(frame, lossless=True, predictor=1, bitspersample=16) for frame in frames]
        image.add_new("PixelData", "OB", encapsulate(encoded))
        image.file_meta.TransferSyntaxUID = COMPRESSIONS[syntax]
    elif syntax not in SYNTAXES:
        image.compress(COMPRESSIONS[syntax], generate_instance_uid=False)
    if not preamble:
        del image.file_meta
    image.save_as(path, enforce_file_format=preamble, implicit_vr=syntax == "implicit")
    return path
