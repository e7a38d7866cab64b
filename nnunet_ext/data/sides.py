"""Whether any structure belongs to one side of the body, so that a mirrored scan would be false anatomy."""

import itertools
import math
import re
import statistics
from collections.abc import Iterator

from .survey import OFF_CENTRE, Survey
from .tasks import TaskTable

_WORDS = {"l", "r", "lt", "rt", "lh", "rh", "lv", "rv", "la", "ra", "sin", "dex", "li", "re"}
_STEMS = ("left", "right", "link", "recht", "gauche", "droit", "izquierd", "derech", "sinist", "destr", "dext")


def has_sided_structure(table: TaskTable, facts: Survey) -> bool:
    return has_mirror_twin(table, facts) or any(abs(leftness) > OFF_CENTRE for leftness, _ in _places(table, facts))


def has_mirror_twin(table: TaskTable, facts: Survey) -> bool:
    """Whether mirroring turns a structure into another: by its name, or as two of like size lie on opposite sides."""
    names = " ".join([*table.tasks, *(structure.name for structure in table.structures)])
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", names)]
    if any(word in _WORDS or word.startswith(_STEMS) or word.endswith(("left", "right")) for word in words):
        return True
    return any(
        left > 0.03 and right < -0.03 and 1 / 2 < first / second < 2
        for (left, first), (right, second) in itertools.permutations(_places(table, facts), 2)
    )


def _places(table: TaskTable, facts: Survey) -> Iterator[tuple[float, float]]:
    """Each structure's usual leftness and volume."""
    for key in (str(structure.value) for structure in table.structures):
        if cases := [case for case in facts.values() if key in case.voxels]:
            volumes = (case.voxels[key] * math.prod(case.spacing) for case in cases)
            yield statistics.median(case.leftness[key] for case in cases), statistics.median(volumes)
