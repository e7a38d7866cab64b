"""Reading and writing what we store: versioned JSON, and files and folders that appear whole or not at all."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError

Json = dict[str, Any]

FORMAT_VERSION = 1
"""Of plans, merged data sets, checkpoints and exports."""
OUR_KEY = "nnunet_ext"
"""The entry under which we add to nnU-Net's plans and dataset.json."""
_STAGING_PREFIX = ".partial-"


def require_known_format(record: Mapping[str, Any], source: object) -> None:
    if (found := record.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {found}, but this nnunet-ext reads version {FORMAT_VERSION}. "
            "Upgrade nnunet-ext."
        )


def read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"the key {repeated[0]!r} appears twice")
        return dict(pairs)

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it in a text editor.") from error


def write_json(path: Path, content: object) -> None:
    with staged(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n")


def copy_file(source: Path, target: Path) -> None:
    with staged(target) as temporary:
        shutil.copyfile(source, temporary)


def digest_of(content: object) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def file_name(text: str) -> str:
    """`text` as one part of a path on any system. Different texts stay different."""
    return re.sub(r'[\x00-\x1f%/\\:*?"<>|]|^\.', lambda match: f"%{ord(match[0]):02X}", text)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write a file or folder, which takes the place of `path` only if the block ends without error."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=path.parent) as staging:
        temporary = Path(staging, path.name)
        yield temporary
        if temporary.is_file():
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
        elif path.is_dir():
            path.rmdir()
        temporary.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """`staged`, for an output folder that must not hold anything yet."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not empty. Choose another name, or move it away.")
    with staged(path) as temporary:
        temporary.mkdir()
        yield temporary


def remove_unfinished(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must hold the lock that all its writers take."""
    for leftover in folder.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(leftover)
