"""Synthetic CT of a torso, with organs and tumours whose masks are known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..files import write_json
from .geometry import Array, Grid
from .scans import Scan, write_scan
from .tasks import Structure, label_entries

_FIELD_OF_VIEW_MM = 360


@dataclass(frozen=True)
class Part:
    """An ellipsoid, in mm towards the head, the back and the left. Later parts are drawn over earlier ones."""

    centre: tuple[float, float, float]
    radii: tuple[float, float, float]
    hounsfield: float
    inside: str | None = None
    """The organ that it moves with and is clipped to."""


PARTS = {
    "right_lung": Part((170, 0, -68), (75, 65, 48), -800),
    "left_lung": Part((170, 0, 68), (75, 65, 48), -800),
    "heart": Part((135, -40, 10), (38, 38, 42), 115),  # as bright as the liver
    "lung_tumour": Part((170, 15, -72), (24, 22, 22), 30, "right_lung"),
    "liver": Part((35, -12, -62), (62, 66, 62), 110),
    "liver_tumour": Part((40, -32, -72), (24, 22, 22), 50, "liver"),
    "vessel": Part((25, 22, -55), (40, 16, 18), 200, "liver"),
    "spleen": Part((45, 25, 88), (42, 38, 30), 135),
    "pancreas": Part((5, -42, 52), (26, 24, 46), 85),
    "pancreas_tumour": Part((5, -42, 68), (19, 19, 19), -5, "pancreas"),
    "right_kidney": Part((-72, 38, -66), (44, 32, 30), 180),
    "left_kidney": Part((-58, 38, 66), (44, 32, 30), 180),
    "kidney_tumour": Part((-66, 42, 70), (21, 20, 20), 75, "left_kidney"),
    "colon_tumour": Part((-130, -35, 30), (26, 26, 26), 100),
    "spine": Part((0, 72, 0), (1e4, 20, 20), 450),
}


def phantom(
    seed: int, shape: Sequence[int] = (24, 48, 48), span_mm: tuple[float, float] = (-120, 120), contrast: float = 1
) -> tuple[Scan, dict[str, Array]]:
    """A scan that covers `span_mm` along the body, and each part's mask. An organ's includes what is inside it."""
    random = np.random.default_rng(seed)
    extents = np.array([span_mm[1] - span_mm[0], _FIELD_OF_VIEW_MM, _FIELD_OF_VIEW_MM])
    spacing, corner = extents / shape, np.array([span_mm[0], -_FIELD_OF_VIEW_MM / 2, -_FIELD_OF_VIEW_MM / 2])
    axes = np.ix_(*(corner[axis] + (np.arange(shape[axis]) + 0.5) * spacing[axis] for axis in range(3)))
    size = random.uniform(0.92, 1.08)

    def ellipsoid(centre: Array | Sequence[float], radii: Array | Sequence[float]) -> Array:
        z, y, x = (((axis / size - c) / r).astype(np.float32) ** 2 for axis, c, r in zip(axes, centre, radii))
        return np.asarray(z < 1 - (y + x))

    voxels = np.full(shape, -1000, np.int16)
    voxels[ellipsoid((0, 0, 0), (1e4, 118, 158))] = -100
    voxels[ellipsoid((0, 0, 0), (1e4, 102, 140))] = 20
    masks: dict[str, Array] = {}
    shifts: dict[str | None, Array] = {None: np.zeros(3)}
    for name, part in PARTS.items():
        shifts[name] = shifts[part.inside] + random.uniform(-6, 6, 3)
        mask = ellipsoid(part.centre + shifts[name], part.radii * random.uniform(0.88, 1.12, 3))
        if part.inside:
            mask &= masks[part.inside]
        for earlier in masks.keys() - {part.inside}:
            masks[earlier] &= ~mask
        masks[name] = mask
        voxels[mask] = part.hounsfield * (contrast if part.hounsfield > 0 else 1) + random.normal(0, 4)
    for plane in voxels:
        plane += (10 * random.standard_normal(plane.shape, np.float32)).astype(np.int16)
    affine = np.diag([*spacing[::-1], 1])
    affine[:3, 3] = (corner + spacing / 2)[::-1]
    return Scan(voxels, Grid(tuple(shape), affine)), masks


def label_phantom(masks: Mapping[str, Array], parts: Sequence[str]) -> Array:
    """A label map with `parts` numbered from 1."""
    labels = np.zeros(masks[parts[0]].shape, np.uint8)
    for value, part in enumerate(parts, 1):
        labels[masks[part]] = value
    return labels


def write_phantom_dataset(
    folder: Path,
    labels: Mapping[str, str],
    seeds: Sequence[int],
    shape: Sequence[int] = (24, 48, 48),
    span_mm: tuple[float, float] = (-120, 120),
    contrast: float = 1,
    part: str = "Tr",
) -> None:
    """A raw nnU-Net data set in which `labels` maps each label's name to its part. `part="Ts"` writes test cases."""
    for seed in seeds:
        scan, masks = phantom(seed, shape, span_mm, contrast)
        write_scan(folder / f"images{part}" / f"case_{seed:03d}_0000.nii.gz", scan)
        mask = Scan(label_phantom(masks, list(labels.values())), scan.grid)
        write_scan(folder / f"labels{part}" / f"case_{seed:03d}.nii.gz", mask)
    entries = label_entries([Structure(name, (value,), value) for value, name in enumerate(labels, 1)])
    count = len(list(folder.glob("labelsTr/*")))
    write_json(
        folder / "dataset.json",
        {"channel_names": {"0": "CT"}, **entries, "numTraining": count, "file_ending": ".nii.gz"},
    )
