"""Whether any structure belongs to one side of the body, so that a mirrored scan would be false anatomy."""

import itertools
import re
import statistics

from .survey import OFF_CENTRE, Survey
from .tasks import TaskTable

_WORDS = {"l", "r", "lt", "rt", "lh", "rh", "lv", "rv", "la", "ra", "sin", "dex", "li", "re"}
_STEMS = ("left", "right", "link", "recht", "gauche", "droit", "izquierd", "derech", "sinist", "destr", "dext")


def has_sided_structure(table: TaskTable, facts: Survey) -> bool:
    """By name, by lying well off the midline, or because two structures of like size lie at mirrored places."""
    names = " ".join([*table.tasks, *(structure.name for structure in table.structures)])
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", names)]
    if any(word in _WORDS or word.startswith(_STEMS) or word.endswith(("left", "right")) for word in words):
        return True
    places = []
    for key in (str(structure.value) for structure in table.structures):
        if cases := [case for case in facts.values() if key in case.voxels]:
            volumes = (case.voxels[key] * case.spacing[0] * case.spacing[1] * case.spacing[2] for case in cases)
            places.append((statistics.median(case.leftness[key] for case in cases), statistics.median(volumes)))
    return any(abs(leftness) > OFF_CENTRE for leftness, _ in places) or any(
        left > 0.03 and right < -0.03 and 1 / 2 < first / second < 2
        for (left, first), (right, second) in itertools.permutations(places, 2)
    )
