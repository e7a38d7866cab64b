"""Where a scan's voxels lie in the patient, and how to turn its array into a chosen axis order.

Arrays are indexed (z, y, x), as in nnU-Net. Patient space is LPS, as in DICOM and ITK.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.orientations import io_orientation
from numpy.typing import NDArray

Array = NDArray[Any]

FIRST_AXES = ("axial", "coronal", "sagittal")
"""The slices that you get along each canonical axis. Those run towards the head, the back and the left."""


@dataclass(frozen=True)
class Orientation:
    """New axis i is old axis `order[i]`, reversed if `flips[i]`."""

    order: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    def permute[T](self, per_axis: list[T] | tuple[T, ...]) -> list[T]:
        return [per_axis[axis] for axis in self.order]

    def apply(self, array: Array) -> Array:
        """A view of `array`, whose last three axes are space."""
        moved = np.moveaxis(array, [axis - 3 for axis in self.order], (-3, -2, -1))
        return np.flip(moved, tuple(axis - 3 for axis in range(3) if self.flips[axis]))

    def move(self, box: tuple[slice, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
        """Where `apply` puts this `box` of an array of `shape`."""
        sides = zip(self.permute(box), self.permute(shape), self.flips)
        return tuple(slice(length - side.stop, length - side.start) if flip else side for side, length, flip in sides)

    def inverse(self) -> Orientation:
        order = tuple(self.order.index(axis) for axis in range(3))
        return Orientation(order, tuple(self.flips[axis] for axis in order))

    def then(self, other: Orientation) -> Orientation:
        flips = tuple(first != second for first, second in zip(other.permute(self.flips), other.flips))
        return Orientation(tuple(other.permute(self.order)), flips)

    def with_first(self, axis: int) -> Orientation:
        """Followed by moving `axis` to the front."""
        return self.then(Orientation((axis, *(other for other in range(3) if other != axis))))


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    affine: Array
    """From an index (x, y, z, 1) to millimetres."""
    planar: bool = False
    """Whether the file is a 2D image."""
    nifti_fields: dict[str, Any] | None = None
    """The geometry exactly as a NIfTI header stated it. Readers differ over which of its two matrices counts."""

    @property
    def spacing(self) -> list[float]:
        """In mm, along (z, y, x)."""
        return [float(length) for length in np.linalg.norm(self.affine[:3, 2::-1], axis=0)]

    @property
    def direction(self) -> Array:
        """Unit vectors of x, y and z, as columns. They are not orthogonal under gantry tilt."""
        return np.asarray(self.affine[:3, :3] / self.spacing[::-1])

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def canonical(self) -> Orientation:
        return canonical_orientation(self.direction)

    def reoriented(self, orientation: Orientation) -> Grid:
        """The grid of the array after `orientation.apply`."""
        to_old = np.zeros((4, 4))
        to_old[3, 3] = 1
        for new, (old, flip) in enumerate(zip(orientation.order, orientation.flips)):
            to_old[2 - old, 2 - new], to_old[2 - old, 3] = (-1, self.shape[old] - 1) if flip else (1, 0)
        return Grid(tuple(orientation.permute(self.shape)), self.affine @ to_old)

    def coincides_with(self, other: Grid) -> bool:
        """Whether no voxel is off by more than a tenth of its size, which allows for rounding in headers."""
        corners = np.array([(x, y, z, 1) for z, y, x in itertools.product(*((0, side - 1) for side in self.shape))])
        shifts = np.linalg.solve(self.affine, other.affine @ corners.T) - corners.T
        return self.shape == other.shape and bool(np.abs(shifts).max() <= 0.1)

    def __str__(self) -> str:
        spacing, origin = (" x ".join(f"{v:.4g}" for v in each) for each in (self.spacing[::-1], self.affine[:3, 3]))
        axes = "".join("LPSRAI"[int(axis) + 3 * (sign < 0)] for axis, sign in io_orientation(self.affine))
        return f"{' x '.join(map(str, self.shape[::-1]))} voxels of {spacing} mm, {axes}, origin {origin}"


def canonical_orientation(direction: Array) -> Orientation:
    """What brings an array with these axis directions closest to the canonical order."""
    affine = np.eye(4)
    affine[:3, :3] = direction[::-1, ::-1]
    targets, signs = io_orientation(affine).T
    order = tuple(int(axis) for axis in np.argsort(targets))
    return Orientation(order, tuple(bool(signs[axis] < 0) for axis in order))
