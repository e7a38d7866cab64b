"""Saying where DICOM files lie without saying whose they are. PACS exports often name folders after the patient."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pydicom

_IDENTIFYING = "PatientName", "PatientID", "OtherPatientIDs", "PatientBirthDate", "AccessionNumber"
_HIDDEN = "*"


def anonymous_path(files: Sequence[Path], root: Path) -> str:
    """The file or folder below `root` that holds `files`, with * for each part that shares a word with the patient's
    name or IDs, and the series' UID."""
    parts = Path(os.path.commonpath(files)).relative_to(root).parts
    try:
        header = pydicom.dcmread(files[0], force=True, specific_tags=[*_IDENTIFYING, "SeriesInstanceUID"])
        words = {word for keyword in _IDENTIFYING for word in _words(str(header.get(keyword) or ""))}
        uid = str(header.get("SeriesInstanceUID") or "")
    except Exception:  # pydicom has many ways to fail on a damaged file, which gives no words to look for
        return "/".join([_HIDDEN] * len(parts)) or "."

    def identifies(part: str) -> bool:
        return not uid or any(word in (_words(part) if len(word) < 3 else "".join(_words(part))) for word in words)

    path = "/".join(_HIDDEN if identifies(part) else part for part in parts) or "."
    return f"{path} (series {uid})" if re.fullmatch(r"[\d.]+", uid) else path


def _words(text: str) -> list[str]:
    """In lower case and without accents, as a folder name may have lost them."""
    letters = (char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))
    return re.findall(r"[^\W_]+", "".join(letters))
