"""Finding, before training, what would otherwise show up after it."""

import math
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import InputError
from .dataset import RawDataset
from .survey import OFF_CENTRE, Survey

_MOST_LISTED = 20
_LEAST_UNIT_GAP = 25  # scans whose lowest values are closer than this only straddle the test for units


@dataclass(frozen=True)
class Finding:
    """An error stops merging and planning. A warning may be intended, so it is only printed."""

    message: str
    is_error: bool = True

    def __str__(self) -> str:
        return f"{'error' if self.is_error else 'warning'}: {self.message}"


def findings(dataset: RawDataset, facts: Survey) -> list[Finding]:
    readable = {name: case for name, case in facts.items() if case.error is None}
    unreadable = [Finding(case.error) for case in facts.values() if case.error is not None]
    checks = _label_values, _spacings, _units, _sides, _splits
    return unreadable + [finding for check in checks for finding in check(dataset, readable)]


def require_sound(dataset: RawDataset, facts: Survey) -> None:
    """Print the warnings, and raise all errors as one."""
    found = findings(dataset, facts)
    for warning in (finding for finding in found if not finding.is_error):
        print(warning, file=sys.stderr)
    if errors := [finding.message for finding in found if finding.is_error]:
        rest = [f"`nnunet-ext check {dataset.name}` lists all {len(errors)}."] if len(errors) > _MOST_LISTED else []
        raise InputError("\n".join([f"{dataset.name} cannot be used as it is:", *errors[:_MOST_LISTED], *rest]))


def _files(dataset: RawDataset) -> dict[str, tuple[object, object]]:
    """Each case's image and mask, for messages."""
    return {case.name: (case.images[0], case.label) for case in dataset.cases}


def _label_values(dataset: RawDataset, facts: Survey) -> Iterator[Finding]:
    table, files = dataset.table, _files(dataset)
    for name, case in facts.items():
        try:
            declared = {value for index in table.labelled_in(name) for value in table.structures[index].values}
        except InputError as error:
            yield Finding(str(error))
            continue
        if stray := sorted(set(map(int, case.voxels)) - declared - {table.ignore_label}):
            yield Finding(f"{files[name][1]} has the undeclared label values {stray[:9]}. Declare or remove them.")
    occurring = {int(value) for case in facts.values() for value in case.voxels}
    for structure in table.structures:
        if facts and not occurring & set(structure.values):
            message = f"the label {structure.name} never occurs, so it cannot be learned. Remove it, or add cases."
            yield Finding(f"{dataset.folder / 'dataset.json'}: {message}", is_error=False)


def _spacings(dataset: RawDataset, facts: Survey) -> Iterator[Finding]:
    volumes = {name: case for name, case in facts.items() if case.oriented and min(case.shape) > 1}
    if not volumes:
        return
    files, usual = _files(dataset), statistics.median(min(case.spacing) for case in volumes.values())
    unset = [name for name, case in volumes.items() if case.spacing == [1, 1, 1] and case.at_origin]
    for name, case in volumes.items():
        longest_mm = max(side * length for side, length in zip(case.shape, case.spacing))
        if abs(math.log10(min(case.spacing) / usual)) > 1 or max(case.spacing) > 50 or longest_mm > 3000:
            yield Finding(
                f"{files[name][0]} has an implausible spacing of {case.spacing} mm, where {usual:g} mm is the data "
                "set's usual finest. Check the header's units.",
                is_error=False,
            )
    if sum(case.spacing == [1, 1, 1] for case in volumes.values()) <= len(volumes) / 2:
        for name in unset:
            message = "seems to have a blank header: 1 mm voxels at the origin, unlike the rest. Restore or exclude it."
            yield Finding(f"{files[name][0]} {message}", is_error=False)


def _units(dataset: RawDataset, facts: Survey) -> Iterator[Finding]:
    files = _files(dataset)
    for channel in (channel for channel, is_ct in enumerate(dataset.is_ct) if is_ct):
        kinds = [[name for name, case in facts.items() if case.hounsfield[channel] == kind] for kind in (False, True)]
        odd, usual = sorted(kinds, key=len)
        for name in odd:
            low, *_, high = facts[name].intensities[channel]
            if abs(low - facts[usual[0]].intensities[channel][0]) > _LEAST_UNIT_GAP:
                yield Finding(
                    f"{files[name][0]} runs from {low:g} to {high:g}, so unlike the other scans it is "
                    f"{'in' if facts[name].hounsfield[channel] else 'not in'} Hounsfield units. Convert all to those."
                )


def _sides(dataset: RawDataset, facts: Survey) -> Iterator[Finding]:
    """Only a structure that is in nearly every case, and nearly always on one side, has a side. A tumour has none."""
    table, files = dataset.table, _files(dataset)
    for structure in table.structures:
        key = str(structure.value)
        centres = {name: case.leftness[key] for name, case in facts.items() if key in case.leftness and case.oriented}
        if len(centres) < 4 or not structure.is_outermost(table.structures):
            continue
        usual = statistics.median(centres.values())
        opposite = [name for name, centre in centres.items() if centre * math.copysign(1, usual) < -OFF_CENTRE]
        sided = sum(centre * math.copysign(1, usual) > OFF_CENTRE for centre in centres.values())
        if sided >= 0.75 * len(centres):
            for name in opposite:
                yield Finding(
                    f"{files[name][1]} has {structure.name} on the {'right' if usual > 0 else 'left'}, the opposite "
                    f"side from {sided} other cases. Check its header's orientation and its labels.",
                    is_error=False,
                )


def _splits(dataset: RawDataset, facts: Survey) -> Iterator[Finding]:
    leaks = set()
    for split in dataset.own_splits() or []:
        trained = {facts[name].scan: name for name in split["train"] if name in facts}
        leaks |= {
            tuple(sorted((trained[facts[v].scan], v))) for v in split["val"] if v in facts and facts[v].scan in trained
        }
    for first, second in sorted(leaks):
        yield Finding(
            f"splits_final.json of {dataset.name} has one scan, {first} and {second}, on both sides of a split, which "
            "inflates validation scores. Put them on one side.",
            is_error=False,
        )
