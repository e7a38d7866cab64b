"""Five-fold splits that are stratified by task and keep one scan's copies together."""

import random
from collections import Counter, defaultdict

from nnunetv2.utilities.crossval_split import generate_crossval_split

from ..errors import InputError
from ..files import Json
from .tasks import TaskTable

FOLDS = 5
_SEED = 12345  # nnU-Net's


def make_splits(scan_of_case: dict[str, str], table: TaskTable) -> list[Json]:
    """`scan_of_case` is equal for copies. A case that had a fold in the data set it was merged from keeps it."""
    cases, copies = sorted(scan_of_case), defaultdict(list)
    for case in cases:
        copies[scan_of_case[case]].append(case)
    if len(copies) < FOLDS:
        raise InputError(
            f"{len(copies)} different scans are too few for {FOLDS} folds. Train fold `all`, or add cases."
        )
    if len(table.tasks) == 1 and len(copies) == len(cases):  # stock trainers share the file: give them their own splits
        splits = generate_crossval_split(cases, seed=_SEED, n_splits=FOLDS)
        return [{side: list(map(str, names)) for side, names in split.items()} for split in splits]

    def given_fold(group: list[str]) -> int | None:
        return next((table.cases[case]["fold"] for case in group if "fold" in table.cases.get(case, {})), None)

    groups = list(copies.values())
    random.Random(_SEED).shuffle(groups)
    validation: list[set[str]] = [set() for _ in range(FOLDS)]
    load = [Counter[int]() for _ in range(FOLDS)]
    for group in sorted(groups, key=lambda group: (given_fold(group) is None, -len(group))):
        tasks = list(map(table.task_of, group))
        if (fold := given_fold(group)) is None:
            fold = min(range(FOLDS), key=lambda fold: (sum(load[fold][task] for task in tasks), len(validation[fold])))
        validation[fold].update(group)
        load[fold].update(tasks)
    return [{"train": [case for case in cases if case not in held], "val": sorted(held)} for held in validation]
