"""DICOM series in, DICOM segmentations out."""

from pydicom import config

# pydicom warns of a malformed value by quoting it, and the value may identify the patient.
config.settings.reading_validation_mode = config.IGNORE
