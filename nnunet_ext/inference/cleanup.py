"""Clean-up rules for label maps, stored with a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..data.geometry import Array
from ..data.masks import Pieces, bounding_box, mask_of
from ..data.tasks import Structure
from ..errors import InputError
from ..files import FORMAT_VERSION, read_json, require_known_format, write_json

RULES_FILE = "cleanup.json"


@dataclass(frozen=True)
class Rules:
    keep: Mapping[str, int] = field(default_factory=dict)
    """How many of its largest components a structure keeps. What lies inside it counts as part of it."""
    inside: Mapping[str, str] = field(default_factory=dict)
    """The structure that each is clipped to. A voxel has one label, so to be inside is to adjoin the outer tissue."""

    def __bool__(self) -> bool:
        return bool(self.keep or self.inside)

    def describe(self, name: str) -> str:
        keeping = [f"keep the {self.keep[name]} largest"] if name in self.keep else []
        return ", ".join(keeping + ([f"clip to {self.inside[name]}"] if name in self.inside else []))

    def changed(self, keep: Iterable[str], inside: Iterable[str], structures: Sequence[Structure]) -> Rules:
        """With options like `liver=1` and `tumour=liver`. The values `all` and `none` remove a rule."""
        counts, outers = dict(self.keep), dict(self.inside)
        for option in keep:
            name, _, count = option.rpartition("=")
            if count != "all" and not (count.isdecimal() and int(count) > 0):
                raise InputError(f"--keep {option!r} has no count of 1 or more. Write it like liver=1 or liver=all.")
            counts[_find(name, structures).name] = 0 if count == "all" else int(count)
        for option in inside:
            name, _, outer = option.partition("=")
            inner = _find(name, structures)
            if outer != "none" and set(_find(outer, structures).values) <= set(inner.values):
                raise InputError(f"{inner.name} covers all of {outer}. Write the inner one first, like tumour=liver.")
            outers[inner.name] = "" if outer == "none" else _find(outer, structures).name
        return Rules({k: v for k, v in counts.items() if v}, {k: v for k, v in outers.items() if v})

    def apply(self, labels: Array, structures: Sequence[Structure]) -> Array:
        """A cleaned copy of the label map `labels`. Rules that name anything not in `structures` are skipped."""
        labels, named = labels.copy(), {structure.name: structure for structure in structures}
        outer_of = {named[a]: named[b] for a, b in self.inside.items() if a in named and b in named}
        extent = {s: {*s.values, *(v for i, o in outer_of.items() if o == s for v in i.values)} for s in structures}
        for structure in sorted(structures, key=lambda each: -len(extent[each])):  # outer ones first
            if outer := outer_of.get(structure):
                _clip(labels, structure, outer, _value_around(outer, structures))
            if count := self.keep.get(structure.name):
                _keep_largest(labels, list(extent[structure]), count, _value_around(structure, structures))
        return labels


def load_rules(model_folder: Path) -> Rules:
    """The rules stored with a model, which are falsy if there are none."""
    if not (path := model_folder / RULES_FILE).exists():
        return Rules()
    if isinstance(record := read_json(path), dict):
        require_known_format(record, path)
    match record:
        case {"keep": dict(keep), "inside": dict(inside)}:
            has_counts = all(type(count) is int and count > 0 for count in keep.values())
            if has_counts and all(isinstance(outer, str) for outer in inside.values()):
                return Rules(keep, inside)
    raise InputError(f"{path} is malformed. Set the rules again with `nnunet-ext cleanup --clear`.")


def save_rules(model_folder: Path, rules: Rules) -> None:
    if rules:
        write_json(model_folder / RULES_FILE, {"format_version": FORMAT_VERSION, **vars(rules)})
    else:
        (model_folder / RULES_FILE).unlink(missing_ok=True)


def _find(name: str, structures: Sequence[Structure]) -> Structure:
    if found := next((s for s in structures if s.name.casefold() == name.strip().casefold()), None):
        return found
    names = ", ".join(dict.fromkeys(structure.name for structure in structures))
    raise InputError(f"There is no structure {name!r}. Write NAME=VALUE, with names from: {names}.")


def _value_around(structure: Structure, structures: Sequence[Structure]) -> int:
    """What removed voxels become: the innermost structure that contains this one, or the background."""
    around = sorted((other for other in structures if other.contains(structure)), key=lambda other: len(other.values))
    return around[0].value if around else 0


def _keep_largest(labels: Array, values: Sequence[int], count: int, fill: int) -> None:
    if (mask := mask_of(labels, values)).any():
        pieces = Pieces(mask)
        largest = np.argsort(-pieces.sizes, kind="stable")[:count]
        labels[pieces.box][~np.isin(pieces.numbers, [0, *largest])] = fill


def _clip(labels: Array, inner: Structure, outer: Structure, fill: int) -> None:
    if (mask := mask_of(labels, inner.values)).any():
        box = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in bounding_box(mask))
        tissue = mask_of(labels[box], outer.values) & ~mask[box]
        pieces = Pieces(mask[box] | tissue)
        adjoining = np.unique(pieces.numbers[tissue[pieces.box]])
        labels[box][pieces.box][~np.isin(pieces.numbers, [0, *adjoining])] = fill
