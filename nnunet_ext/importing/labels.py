"""Choosing and renumbering the labels of imported masks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..data.geometry import Array
from ..data.tasks import MOST_LABEL_VALUES, Structure, label_entries
from ..errors import InputError
from ..files import Json

_MOST_SOURCE_VALUES = 2**16  # what read_mask allows


@dataclass(frozen=True)
class Relabelling:
    entries: Json
    """For dataset.json."""
    lookup: Array
    """The new value of each old one."""


def relabelling(chosen: Sequence[Structure]) -> Relabelling:
    """Number `chosen`, whose values are the source's, from 1. One whose values include another's becomes a region."""
    _require_distinct(chosen)
    ordered = sorted(chosen, key=lambda label: label.name == "ignore")  # nnU-Net wants it highest
    numbers = {label: number for number, label in enumerate(ordered, 1)}
    lookup, structures, ignore_label = np.zeros(_MOST_SOURCE_VALUES, np.uint8), [], None
    # Outer ones go first, here and in nnU-Net's regions, so that inner ones are drawn over them.
    for label in sorted(ordered, key=lambda inner: sum(outer.contains(inner) for outer in chosen)):
        lookup[list(label.values)] = numbers[label]
        if label.name == "ignore":
            ignore_label = numbers[label]
        else:
            covered = tuple(numbers[other] for other in ordered if other == label or label.contains(other))
            structures.append(Structure(label.name, covered, numbers[label]))
    return Relabelling(label_entries(structures, ignore_label), lookup)


def _require_distinct(chosen: Sequence[Structure]) -> None:
    if not 0 < sum(label.name != "ignore" for label in chosen) < MOST_LABEL_VALUES:
        raise InputError(f"Give --label for 1 to {MOST_LABEL_VALUES - 1} structures, as in --label liver=6.")
    for label in chosen:
        if label.name.casefold() == "background":
            raise InputError("Every value that no --label lists is background. Leave that label out.")
        if max(label.values) >= _MOST_SOURCE_VALUES:
            raise InputError(f"--label {label.name} has a value over {_MOST_SOURCE_VALUES - 1}. Check it.")
    for one, other in itertools.combinations(chosen, 2):
        if one.name.casefold() == other.name.casefold():
            raise InputError(f"--label {one.name} is given twice. List its values once, as in liver=1,2.")
        nested = (one.contains(other) or other.contains(one)) and "ignore" not in (one.name, other.name)
        if set(one.values) & set(other.values) and not nested:
            raise InputError(
                f"{one.name} and {other.name} share values, but neither is a structure inside the other. Give each its "
                "own values, or nest them as in --label liver=1,2 --label tumour=2."
            )
