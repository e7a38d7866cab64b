"""Sorting the slices of a DICOM series into volumes, and finding each volume's grid."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from ..data.geometry import Array, Grid
from ..errors import InputError
from .headers import Frame

_SAME_PLACE_MM = 0.005
_MOST_SHIFT = 0.25  # of a voxel, which allows for positions rounded to a tenth of a millimetre
_SEPARATE_STEPS = 3.5  # a wider gap between successive acquisitions means two regions, not lost files


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def parallel_stacks(frames: Sequence[Frame]) -> list[list[Frame]]:
    """The frames that share a size, a pixel spacing and an orientation, up to rounding."""
    stacks: list[list[Frame]] = []
    for frame in frames:
        if stack := next((stack for stack in stacks if _are_alike(stack[0], frame)), None):
            stack.append(frame)
        else:
            stacks.append([frame])
    return stacks


def volumes_of(stack: Sequence[Frame]) -> list[list[Frame]]:
    """Parallel frames as volumes sorted by position. One with faults stays whole, for `grid_of` to refuse."""
    frames = [stack[index] for index in np.argsort(_heights(stack), kind="stable")]
    places = 1 + np.count_nonzero(np.diff(_heights(frames)) >= _SAME_PLACE_MM)
    if places < len(frames):
        for values in zip(*(frame.contrasts for frame in frames)):
            parts = grouped(frames, dict(zip(frames, values)).get)
            if len(parts) > 1 and min(map(len, parts)) > places / 2:
                return [volume for part in parts for volume in volumes_of(part)]
    passes = _passes(frames)
    # Evenly spaced slices are one volume, however they are numbered, unless whole acquisitions interleave.
    interleaved = len(passes) == len({frame.acquisition for frame in frames}) and min(map(len, passes)) > 1
    if len(passes) == 1 or (_fault(frames) is None and not interleaved):
        return [frames]
    return [volume for part in passes for volume in volumes_of(part)]


def grid_of(frames: Sequence[Frame]) -> Grid:
    """The grid of sorted frames. It is skewed under gantry tilt."""
    if fault := _fault(frames):
        raise InputError(fault)
    return Grid((len(frames), *frames[0].size), _affine(frames))


def _are_alike(first: Frame, second: Frame) -> bool:
    return bool(
        first.size == second.size
        and np.abs(first.cosines - second.cosines).max() < 1e-3
        and np.abs(first.spacing - second.spacing).max() <= 1e-3 * abs(first.spacing.max())
    )


def _heights(frames: Sequence[Frame]) -> Array:
    return np.asarray(np.array([frame.position for frame in frames]) @ np.cross(*frames[0].cosines))


def _passes(frames: list[Frame]) -> list[list[Frame]]:
    """Split sorted frames by acquisition, keeping together acquisitions that continue one another."""
    passes: list[list[Frame]] = []
    last: list[Frame] = []
    for acquisition in sorted(grouped(frames, lambda frame: frame.acquisition), key=lambda part: part[0].acquisition):
        if passes and _gap(passes[-1], acquisition) > _SAME_PLACE_MM and not _are_separate(last, acquisition):
            passes[-1].extend(acquisition)
        else:
            passes.append(list(acquisition))
        last = acquisition
    return passes


def _gap(first: list[Frame], second: list[Frame]) -> float:
    """In mm, and negative if they overlap."""
    one, other = np.split(_heights(first + second), [len(first)])
    return float(max(one.min() - other.max(), other.min() - one.max()))


def _are_separate(first: list[Frame], second: list[Frame]) -> bool:
    if min(len(first), len(second)) < 2:
        return False
    step, other_step = (float(np.diff(_heights(part)).min()) for part in (first, second))
    if not np.isclose(step, other_step, rtol=_MOST_SHIFT) and first[0].thickness != second[0].thickness:
        return True
    return second[0].acquisition == first[0].acquisition + 1 and _gap(first, second) > _SEPARATE_STEPS * step


def _affine(frames: Sequence[Frame]) -> Array:
    first, affine = frames[0], np.eye(4)
    affine[:3, :2] = first.cosines.T * first.spacing[::-1]
    if len(frames) > 1:
        affine[:3, 2] = (frames[-1].position - first.position) / (len(frames) - 1)
    else:
        affine[:3, 2] = np.cross(*first.cosines) * first.thickness
    affine[:3, 3] = first.position
    return affine


def _fault(frames: Sequence[Frame]) -> str | None:
    """Why sorted frames do not form a regular grid."""
    cosines = frames[0].cosines
    if frames[0].spacing.min() <= 0 or not np.allclose(cosines @ cosines.T, np.eye(2), atol=0.05):
        return "its pixel spacing or orientation is missing or invalid. Export it again"
    gaps = np.diff(_heights(frames))
    if len(gaps) and gaps.min() < _SAME_PLACE_MM:
        one, other = (frame.path for frame in frames[int(gaps.argmin()) :][:2])
        return f"it has repeated slices: {one} and {other} lie in one place. Keep one of each"
    if len(gaps) and gaps.max() > 1.5 * gaps.min():
        return (
            f"it has missing slices or uneven spacing: a gap of {gaps.max():.4g} mm follows "
            f"{frames[int(gaps.argmax())].path}, where others are {gaps.min():.4g} mm. Export the whole series again"
        )
    indices = np.linalg.solve(_affine(frames), np.array([[*frame.position, 1] for frame in frames]).T)[:3].T
    if np.abs(indices - np.outer(np.arange(len(frames)), (0, 0, 1))).max() > _MOST_SHIFT:
        return "its slices are unevenly spaced or shifted against each other. Export an evenly spaced reconstruction"
    return None
