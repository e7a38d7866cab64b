"""Intensity normalisation schemes for nnU-Net's plans."""

import math
import os

import numpy as np
from nnunetv2.preprocessing.normalization.default_normalization_schemes import ImageNormalization

from ..errors import InputError
from .geometry import Array

CT_OFFSET_VARIABLE = "NNUNET_EXT_CT_OFFSET"
"""How to state `--ct-offset` to the stock commands."""


class CTWindow(ImageNormalization):
    """Clips to `low` and `high`, then subtracts `zero` and divides by `unit`."""

    leaves_pixels_outside_mask_at_zero_if_use_mask_for_norm_is_true = False

    def run(self, image: Array, seg: Array | None = None) -> Array:
        window = self.intensityproperties
        np.clip(image, window["low"], window["high"], out=image)
        image -= window["zero"]
        image /= window["unit"]
        return image


class PercentileRescale(ImageNormalization):
    """Maps a scan's own 0.5th and 99.5th percentiles to 0 and 1, and clips."""

    leaves_pixels_outside_mask_at_zero_if_use_mask_for_norm_is_true = False

    def run(self, image: Array, seg: Array | None = None) -> Array:
        low, high = np.percentile(thinned(image), (0.5, 99.5))
        if high == low:
            low, high = image.min(), image.max()
        image -= low
        image /= max(high - low, 1e-8)
        return np.clip(image, 0, 1, out=image)


def thinned(image: Array) -> Array:
    """About a million evenly spread voxels of `image` (z, y, x), which is plenty for its statistics."""
    step = math.ceil((image.size / 1e6) ** (1 / 3))
    return image[::step, ::step, ::step].ravel()


def is_hounsfield(image: Array) -> bool:
    """Whether `image` could be CT in Hounsfield units, perhaps clipped to a window.

    Such a scan has soft tissue near zero and fat, lung or air below it. Stored values, rescaled values and MRI have
    nothing below zero but padding, which lies at or under the value of air.
    """
    values = thinned(image)
    if np.mean((values > -200) & (values < 300)) < 0.002:
        return False
    above_air = values[values > -900]
    has_air = len(above_air) < len(values)
    return bool(np.mean(above_air < -25) > 0.002 or (has_air and np.percentile(above_air, 90) < 700))


def require_hounsfield(image: Array) -> None:
    if is_hounsfield(image):
        return
    low, high = float(image.min()), float(image.max())
    cause = "it was rescaled" if high <= 255 else "it is stored with an offset, often 1024, or is not CT"
    raise InputError(
        f"The model needs CT in Hounsfield units, but the values run from {low:g} to {high:g}, so {cause}. "
        f"Use the original CT, or state what water reads with --ct-offset (stock commands: {CT_OFFSET_VARIABLE})."
    )


def stated_ct_offset() -> float | None:
    text = os.environ.get(CT_OFFSET_VARIABLE)
    try:
        return float(text) if text else None
    except ValueError:
        raise InputError(f"{CT_OFFSET_VARIABLE}={text} is not a number. Set it like 1024.") from None
