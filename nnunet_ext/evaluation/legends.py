"""What the values in a folder's masks are called, and which names of two folders mean the same structure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..data.tasks import Structure, TaskTable
from ..errors import InputError
from ..files import read_json


@dataclass(frozen=True)
class Legend:
    structures: list[Structure] = field(default_factory=list)
    table: TaskTable | None = None
    """From dataset.json. `structures` also holds what the user named."""

    @classmethod
    def of(cls, dataset_json: Path | None) -> Legend:
        table = read_table(dataset_json) if dataset_json else None
        return cls(table.structures if table else [], table)

    def with_structures(self, added: Sequence[Structure]) -> Legend:
        named = {structure.name.casefold(): structure for structure in (*self.structures, *added)}
        return replace(self, structures=list(named.values()))

    def find(self, name: str) -> Structure | None:
        return next((each for each in self.structures if each.name.casefold() == name.casefold()), None)

    def tasks_of(self, structure: Structure) -> list[str]:
        if self.table is None:
            return []
        names = [each.name.casefold() for each in self.table.structures]
        return [task for task, own in self.table.tasks.items() if structure.name.casefold() in (names[i] for i in own)]

    def counterpart(self, structure: Structure, other: Legend) -> Structure | None:
        """What `other` calls our `structure`. Merging turns a `cancer` that several tasks have into `Lung_cancer`."""
        names = [f"{task}_{structure.name}" for task in self.tasks_of(structure)] + [structure.name]
        return next(filter(None, map(other.find, names)), None)

    def is_labelled(self, structure: Structure, case: str) -> bool:
        """Whether the mask of `case` is ground truth for `structure`. If not, its absence there means nothing."""
        if self.table is None:
            return True
        by_model = self.table.cases.get(case, {}).get("model_labelled", [])
        labelled = [self.table.structures[index] for index in self.table.labelled_in(case)]
        unlabelled = [each for each in self.table.structures if each not in labelled or each.name in by_model]
        if self.tasks_of(structure):
            return structure.name.casefold() not in (each.name.casefold() for each in unlabelled)
        return not any(each.value in structure.values for each in unlabelled)  # one that the user made up from values


def read_table(path: Path) -> TaskTable:
    content = read_json(path)
    try:
        if not isinstance(content, dict) or not isinstance(labels := content.get("labels"), dict):
            raise InputError('"labels" is missing or malformed. Write it like {"background": 0, "liver": 1}.')
        if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):  # Decathlon and AMOS
            content["labels"] = {name: key for key, name in labels.items()}
        return TaskTable.of(content, path.resolve().parent.name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_label(option: str) -> tuple[str, Structure]:
    """`SCOPE:liver=1,2` as its scope, which may be left out, and its structure."""
    match = re.fullmatch(r"(?:(.+):)?(\S.*)=(\d{1,5}(?:, *\d{1,5})*)", option)
    values = tuple(map(int, match[3].split(","))) if match else ()
    if not match or 0 in values:
        raise InputError(f"--label {option!r} is not a name with values above 0. Write it like liver=6 or liver=1,2.")
    return match[1] or "", Structure(match[2].strip(), values, values[0])
