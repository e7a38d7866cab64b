"""The structures that a dataset.json declares, and the tasks that label them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError
from ..files import FORMAT_VERSION, OUR_KEY, Json, require_known_format

MOST_LABEL_VALUES = 254  # masks are stored as bytes


@dataclass(frozen=True)
class Structure:
    name: str
    values: tuple[int, ...]
    """The label values that it covers, those of the structures inside it included."""
    value: int
    """The value that it is drawn with."""

    @property
    def summary_key(self) -> int | tuple[int, ...]:
        """What nnU-Net's summary.json calls it."""
        return self.values if len(self.values) > 1 else self.value

    def is_outermost(self, structures: Sequence[Structure]) -> bool:
        return not any(other.contains(self) for other in structures)

    def contains(self, other: Structure) -> bool:
        return set(other.values) < set(self.values)


def has_regions(labels: Mapping[str, Any]) -> bool:
    """nnU-Net's rule for when labels may overlap."""
    return any(isinstance(values, list | tuple) and len(values) > 1 for values in labels.values())


def structures_of(labels: Mapping[str, Any], regions_class_order: Sequence[int] | None) -> list[Structure]:
    """The foreground entries of dataset.json's `labels`, in the order of nnU-Net's output channels."""
    regions = {name: _label_values(name, values) for name, values in labels.items() if name != "ignore"}
    if regions.pop("background", None) != (0,):
        raise InputError('"labels" must hold "background": 0, spelled so. Add it.')
    if not regions or any(0 in values for values in regions.values()):
        raise InputError('"labels" needs at least one structure, and only "background" may be 0. Correct it.')
    if not has_regions(labels):
        if len(set(regions.values())) < len(regions):
            raise InputError('Two entries of "labels" have the same value. Give each its own.')
        return sorted((Structure(name, values, values[0]) for name, values in regions.items()), key=lambda s: s.value)
    if not isinstance(regions_class_order, list | tuple) or len(regions_class_order) != len(regions):
        raise InputError(f'"labels" has regions, so "regions_class_order" must list {len(regions)} values. Add them.')
    order = _label_values("regions_class_order", regions_class_order)
    structures = [Structure(name, values, value) for (name, values), value in zip(regions.items(), order)]
    if stray := next((s for s in structures if s.value not in s.values), None):
        raise InputError(
            f'"regions_class_order" draws {stray.name} as {stray.value}, not one of its values. Reorder it.'
        )
    return structures


def _label_values(name: str, values: Any) -> tuple[int, ...]:
    listed = values if isinstance(values, list | tuple) else [values]
    if not listed or not all(re.fullmatch(r"\d+(\.0)?", str(value)) for value in listed):
        raise InputError(f'{name!r} has the value {values!r}. Write whole numbers, as in "liver": 1.')
    return tuple(int(float(value)) for value in listed)


@dataclass(frozen=True)
class TaskTable:
    """A data set that was never merged is one task, named after it."""

    structures: list[Structure]
    tasks: dict[str, list[int]]
    """Each task's structures, as indices into `structures`."""
    overlapping: bool
    """Whether the labels are regions in nnU-Net's sense."""
    ignore_label: int | None
    cases: dict[str, Json] = field(default_factory=dict)
    """For merged data, each case's task and origin."""

    @classmethod
    def of(cls, dataset_json: Json, dataset_name: str) -> TaskTable:
        labels = dataset_json["labels"]
        structures = structures_of(labels, dataset_json.get("regions_class_order"))
        ignore_label = _label_values("ignore", labels["ignore"])[0] if "ignore" in labels else None
        if any(ignore_label in structure.values for structure in structures):
            raise InputError(f'"ignore" shares the value {ignore_label} with a structure. Give it the highest value.')
        index = {structure.name: position for position, structure in enumerate(structures)}
        ours = dataset_json.get(OUR_KEY, {})
        if ours:
            require_known_format(ours, f"The dataset.json of {dataset_name}")
        named = ours.get("tasks", {task_name(dataset_name): list(index)})
        if differing := {name for names in named.values() for name in names} ^ set(index):
            raise InputError(
                f'"labels" and the task table disagree about {sorted(differing)}. Edit both, or merge again.'
            )
        tasks = {task: [index[name] for name in names] for task, names in named.items()}
        return cls(structures, tasks, has_regions(labels), ignore_label, ours.get("cases", {}))

    @property
    def values(self) -> list[int]:
        """Every foreground label value."""
        return sorted({value for structure in self.structures for value in structure.values})

    @property
    def sigmoid_label_manager(self) -> str:
        """The name of the label manager for a network with one sigmoid for each structure."""
        return "MergedLabelManager" if len(self.tasks) > 1 else "SigmoidLabelManager"

    def task_of(self, case: str) -> int:
        if len(self.tasks) == 1:
            return 0
        if self.cases.get(case, {}).get("task") not in self.tasks:
            raise InputError(
                f'Case {case} has no task. Add it under "{OUR_KEY}", "cases" in dataset.json, or merge again.'
            )
        return list(self.tasks).index(self.cases[case]["task"])

    def labelled_in(self, case: str) -> list[int]:
        """The structures that the task of `case` labels."""
        return list(self.tasks.values())[self.task_of(case)]

    def select_tasks(self, names: Sequence[str] | None) -> list[int]:
        """The indices of the named tasks, or of all."""
        known = {name.casefold(): index for index, name in enumerate(self.tasks)}
        if unknown := [name for name in names or [] if name.casefold() not in known]:
            raise InputError(f"There is no task {unknown[0]!r}. Choose from: {', '.join(self.tasks)}.")
        return sorted({known[name.casefold()] for name in names or known})


def task_name(dataset_name: str) -> str:
    return re.sub(r"^Dataset\d+_", "", dataset_name)


def label_entries(structures: Sequence[Structure], ignore_label: int | None = None) -> Json:
    """The entries of a dataset.json that declare `structures`."""
    labels = {"background": 0} | {s.name: list(s.values) if len(s.values) > 1 else s.value for s in structures}
    entries: Json = {"labels": labels | ({} if ignore_label is None else {"ignore": ignore_label})}
    return entries | ({"regions_class_order": [s.value for s in structures]} if has_regions(labels) else {})


def derived_dataset_json(
    source: Json, structures: Sequence[Structure], ignore_label: int | None = None, **ours: object
) -> Json:
    """A dataset.json with the channels and file ending of `source`, other labels, and `ours` as our own entries."""
    kept = {key: source[key] for key in ("channel_names", "file_ending")}
    return kept | label_entries(structures, ignore_label) | {OUR_KEY: {"format_version": FORMAT_VERSION, **ours}}
