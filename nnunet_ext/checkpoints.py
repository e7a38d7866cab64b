"""Checkpoints that nnU-Net's predictor reads, of tensors and plain values only, so that opening one runs no code."""

import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .errors import InputError
from .files import FORMAT_VERSION, Json, digest_of, require_known_format, staged


def write_checkpoint(
    path: Path,
    weights: Mapping[str, Tensor],
    trainer_name: str,
    configuration_name: str,
    mirror_axes: Sequence[int] | None,
    training_state: Json | None = None,
) -> None:
    checkpoint = {
        "format_version": FORMAT_VERSION,
        "network_weights": weights,
        "trainer_name": trainer_name,
        "init_args": {"configuration": configuration_name},
        "inference_allowed_mirroring_axes": tuple(mirror_axes or ()) or None,  # nnU-Net fails on ()
    }
    try:
        with staged(path) as temporary, temporary.open("wb") as file:
            torch.save(checkpoint | (training_state or {}), file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise OSError(
            f"Could not write {path} ({cause}). Free some disk space; earlier checkpoints are intact."
        ) from error


def read_checkpoint(path: Path, lazily: bool = False) -> Json:
    """`lazily` maps the file, so that tensors that are never used are never read."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=lazily)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} holds Python objects, so nnunet-ext did not write it. It was not loaded.") from error
    except (RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"{path} is truncated or damaged. Copy it again.") from error
    require_known_format(checkpoint, path)
    return dict(checkpoint)


def checkpoint_digest(path: Path) -> str:
    """A hash of the content, from the checksums that the archive already holds."""
    with zipfile.ZipFile(path) as archive:
        return digest_of([member.CRC for member in archive.infolist()])
