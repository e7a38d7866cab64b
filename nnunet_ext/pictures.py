"""Overlay pictures of masks on scans, as a radiologist would view them."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image

from .data.geometry import Array
from .data.normalization import is_hounsfield, thinned
from .data.scans import Scan

Colour = tuple[int, int, int]


def colour_of(value: int) -> Colour:
    """A bright colour for each label value. Steps of the golden ratio keep neighbours apart."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((value - 1) * 0.618 % 1, 0.8, 1))
    return red, green, blue


def overlay(image: Scan, labels: Array, axis: int = 0, index: int | None = None, height: int = 320) -> Image.Image:
    """One slice of `image` with `labels`, which are on its grid, in colour.

    `axis` is 0 for axial, 1 for coronal and 2 for sagittal. `index` counts along the canonical axis, and defaults to
    the slice with the most labelled voxels.
    """
    orientation = image.grid.canonical().with_first(axis)
    voxels, labels = orientation.apply(image.voxels), orientation.apply(labels)
    if index is None:
        areas = np.count_nonzero(labels, axis=(1, 2))
        index = int(areas.argmax()) if areas.any() else len(areas) // 2
    low, high = (-200, 300) if is_hounsfield(voxels) else np.percentile(thinned(voxels), (0.5, 99.5))
    grey = 255 * np.clip((voxels[index].astype(np.float32) - low) / max(high - low, 1e-8), 0, 1)[..., None]
    palette = np.array([colour_of(value) for value in range(int(labels[index].max()) + 1)])
    pixels = np.where(labels[index, ..., None] > 0, 0.55 * grey + 0.45 * palette[labels[index].astype(int)], grey)
    _, row_mm, column_mm = orientation.permute(image.grid.spacing)
    width = round(height * pixels.shape[1] * column_mm / (pixels.shape[0] * row_mm))
    picture = Image.fromarray((pixels[::-1] if axis else pixels).astype(np.uint8))  # head up
    return picture.resize((min(max(width, 1), 4 * height), height), Image.Resampling.BILINEAR)


def montage(rows: Sequence[Sequence[Image.Image]], gap: int = 4) -> Image.Image:
    width = max(sum(picture.width + gap for picture in row) for row in rows) - gap
    sheet, top = Image.new("RGB", (width, sum(row[0].height + gap for row in rows) - gap), "white"), 0
    for row in rows:
        left = 0
        for picture in row:
            sheet.paste(picture, (left, top))
            left += picture.width + gap
        top += row[0].height + gap
    return sheet
