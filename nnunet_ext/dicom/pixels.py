"""Decoding slices into real values, such as Hounsfield units."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.pixels.utils import pixel_array

from ..data.geometry import Array
from ..errors import InputError
from . import jpeg
from .headers import Frame
from .stacks import grouped

_AIR_HU = -1024

jpeg.register()


def read_voxels(frames: Sequence[Frame], modality: str) -> Array:
    """(z, y, x), as int16 if that loses nothing and else as float32. Padding becomes air in CT, and 0 elsewhere."""
    voxels: Array = np.zeros((len(frames), *frames[0].size), np.int16)
    depth = {frame: z for z, frame in enumerate(frames)}
    for in_file in grouped(frames, lambda frame: frame.path):
        for frame, values in zip(in_file, _real_values(in_file, _AIR_HU if modality == "CT" else 0)):
            if voxels.dtype == np.int16 and not _fits_int16(values):
                voxels = voxels.astype(np.float32)
            voxels[depth[frame]] = values
    return voxels


def _real_values(frames: list[Frame], background: int) -> Iterator[Array]:
    """For frames of one file."""
    try:
        dataset = dcmread(frames[0].path, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:
            implicit = dataset.original_encoding[0]
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        for frame in frames:
            stored = pixel_array(dataset, index=frame.index).reshape(frame.size)
            if frame.slope == 1 and frame.intercept.is_integer() and stored.itemsize <= 2:
                values = np.add(stored, int(frame.intercept), dtype=np.int32)
            else:
                values = stored * frame.slope + frame.intercept
            if dataset.get("PixelPaddingValue") is not None:
                values[_is_padding(stored, dataset)] = background
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise ValueError("a pixel is undefined")
            yield values
    except MemoryError:
        raise
    except Exception:  # pydicom meets damage with errors of many types, whose messages may quote the header
        raise InputError(
            f"the pixels of {frames[0].path} cannot be decoded: the file is truncated, damaged or compressed in an "
            "unsupported way. Export it again"
        ) from None


def _is_padding(stored: Array, dataset: Dataset) -> Array:
    value, limit = dataset.PixelPaddingValue, dataset.get("PixelPaddingRangeLimit")
    # Scanners often write these as unsigned for signed pixels, or the reverse. The cast wraps them round.
    low, high = np.sort(np.array([value, value if limit is None else limit]).astype(stored.dtype))
    return np.asarray((stored >= low) & (stored <= high))


def _fits_int16(values: Array) -> bool:
    whole = values.dtype.kind == "i" or np.array_equal(values, np.rint(values))
    return bool(whole and values.min() >= -(2**15) and values.max() < 2**15)
