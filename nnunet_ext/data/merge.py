"""Merging partially labelled data sets into one, with a task for each."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..files import Json, new_folder, write_json
from ..parallel import map_cases
from .checks import require_sound
from .dataset import Case, RawDataset, modalities
from .joining import join_labels
from .scans import FILE_ENDINGS, Scan, on_grid, read_mask, read_scan, split_ending, write_scan
from .splits import FOLDS
from .survey import Survey, survey
from .tasks import derived_dataset_json, task_name

_ENDING = ".nii.gz"


def merge(
    datasets: Sequence[RawDataset],
    output: Path,
    joins: Mapping[str, Sequence[str]] | None = None,
    nests: Mapping[str, Sequence[str]] | None = None,
    held_out: Sequence[str] = (),
) -> RawDataset:
    """Write the merged data set to `output`. See `join_labels` for `joins` and `nests`.

    `held_out` names cases, as `case` or `Task/case`. They and their copies in other tasks go to imagesTs and labelsTs.
    """
    sources = _by_task(datasets)
    _require_same_channels(datasets)
    labels = join_labels({task: source.table.structures for task, source in sources.items()}, joins or {}, nests or {})
    highest = max(value for structure in labels.structures for value in structure.values)
    ignore_label = highest + 1 if any(source.table.ignore_label for source in datasets) else None
    cases = [(task, case) for task, source in sources.items() for case in source.cases]
    if clash := [name for name, count in Counter(_name(*each).casefold() for each in cases).items() if count > 1]:
        raise InputError(f"Two cases would both be called {clash[0]}. Rename one.")
    chosen = _find_cases(held_out, cases)

    with new_folder(output) as folder:
        facts = {task: survey(source) for task, source in sources.items()}
        for task, source in sources.items():
            require_sound(source, facts[task])
        _require_same_units(sources, facts)
        test_scans = {facts[task][case].scan for task, case in chosen}
        folds = {task: _folds(source) for task, source in sources.items()}

        def transfer(task_and_case: tuple[str, Case]) -> Json:
            task, case = task_and_case
            is_test, own_ignore = facts[task][case.name].scan in test_scans, sources[task].table.ignore_label
            values = labels.new_values[task] | ({own_ignore: highest + 1} if own_ignore else {})
            _write_case(case, values, folder, "Ts" if is_test else "Tr", _name(task, case))
            origin = {"task": task, "source_dataset": sources[task].name, "source_case": case.name}
            return origin | ({"held_out": True} if is_test else folds[task].get(case.name, {}))

        records = dict(zip((_name(*each) for each in cases), map_cases(transfer, cases, "Merging")))
        training = Counter(record["task"] for record in records.values() if "held_out" not in record)
        if empty := [task for task in sources if not training[task]]:
            raise InputError(f"Every case of {empty[0]} is held out. Leave some for training.")
        content = derived_dataset_json(
            datasets[0].json, labels.structures, ignore_label, tasks=labels.tasks, cases=records
        )
        write_json(folder / "dataset.json", content | {"numTraining": training.total(), "file_ending": _ENDING})
    return RawDataset(output)


def _name(task: str, case: Case) -> str:
    return f"{task}_{case.name}"


def _by_task(datasets: Sequence[RawDataset]) -> dict[str, RawDataset]:
    for position, dataset in enumerate(datasets):
        if dataset.name in (earlier.name for earlier in datasets[:position]):
            raise InputError(f"{dataset.name} is given twice. Give each data set once.")
        if len(dataset.table.tasks) > 1:
            raise InputError(f"{dataset.name} is itself merged. Give the data sets that it was made from.")
        if dataset.file_ending.lower() not in FILE_ENDINGS:
            raise InputError(
                f"{dataset.name} holds {dataset.file_ending} files. Merging takes {', '.join(FILE_ENDINGS)}."
            )
    uses = Counter(task_name(dataset.name).casefold() for dataset in datasets)
    return {task_name(d.name) if uses[task_name(d.name).casefold()] == 1 else d.name: d for d in datasets}


def _require_same_channels(datasets: Sequence[RawDataset]) -> None:
    for other in datasets:
        if modalities(other.channels) != modalities(datasets[0].channels):
            raise InputError(
                f"{datasets[0].name} has the channels {datasets[0].channels} and {other.name} has {other.channels}. "
                "One network normalises all scans alike, so it cannot mix modalities. If these are the same, give "
                'them the same "channel_names".'
            )


def _require_same_units(sources: dict[str, RawDataset], facts: dict[str, Survey]) -> None:
    for channel in np.flatnonzero(next(iter(sources.values())).is_ct):
        by_units = {all(case.hounsfield[channel] for case in facts[task].values()): task for task in sources}
        if len(by_units) > 1:
            raise InputError(
                f"{by_units[True]} is in Hounsfield units and {by_units[False]} is not. Convert its scans."
            )


def _find_cases(references: Sequence[str], cases: list[tuple[str, Case]]) -> list[tuple[str, str]]:
    known: dict[str, list[tuple[str, str]]] = {}
    for task, case in cases:
        for reference in {case.name, f"{task}/{case.name}", _name(task, case)}:
            known.setdefault(reference.casefold(), []).append((task, case.name))
    found = []
    for reference in references:
        stem = reference[: len(reference) - len(split_ending(Path(reference))[1])].casefold()
        matches = known.get(stem) or known.get(stem.removesuffix("_0000"), [])
        if len(matches) != 1:
            options = " or ".join("/".join(match) for match in matches)
            remedy = f"is ambiguous. Write {options}" if matches else "is in none of the data sets. Check its name"
            raise InputError(f"The held-out case {reference!r} {remedy}.")
        found += matches
    return found


def _folds(source: RawDataset) -> dict[str, Json]:
    """The fold of each case in a source's own splits, which may keep patients together in ways that we cannot see."""
    splits = source.own_splits() or []
    return {
        case: {"fold": fold % FOLDS}
        for fold, split in enumerate(splits)
        if len(splits) >= FOLDS
        for case in split["val"]
    }


def _write_case(case: Case, new_values: dict[int, int], folder: Path, part: str, name: str) -> None:
    images = folder / f"images{part}"
    images.mkdir(exist_ok=True)
    for channel, source in enumerate(case.images):
        target = images / f"{name}_{channel:04d}{_ENDING}"
        if split_ending(source)[1] == _ENDING:
            shutil.copyfile(source, target)
        else:
            write_scan(target, read_scan(source))
    grid = read_scan(case.images[0]).grid
    lookup = np.zeros(max(new_values) + 1, np.uint8)
    lookup[list(new_values)] = list(new_values.values())
    mask = lookup[on_grid(read_mask(case.label), grid, case.label, case.images[0])]
    write_scan(folder / f"labels{part}" / f"{name}{_ENDING}", Scan(mask, grid))
