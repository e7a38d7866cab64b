"""How each paper scores."""

import re
from dataclasses import dataclass

from ..data.tasks import Structure
from ..inference.cleanup import Rules
from .legends import Legend


@dataclass(frozen=True)
class Protocol:
    description: str
    metrics: tuple[str, ...]
    """Those that the summary shows."""
    labelled_slices_only: bool = False
    cleans_up: bool = False


PROTOCOLS = {
    "whole": Protocol("Whole scans are scored.", ("dice", "hd", "hd95", "nsd")),
    "mose": Protocol(
        "MoSE's protocol: only axial slices in which the reference has the structure are scored.",
        ("dice", "hd"),
        labelled_slices_only=True,
    ),
    "dodnet": Protocol(
        "DoDNet's protocol: predictions are cleaned up first, and its HD is HD95 in voxels.",
        ("dice", "hd95_voxels"),
        cleans_up=True,
    ),
}


def dodnet_rules(legend: Legend) -> Rules:
    """Organs keep their largest component, and tumours are clipped to their organ. Names tell which is which."""

    def is_called(structure: Structure, pattern: str) -> bool:
        return bool(re.search(pattern, structure.name, re.IGNORECASE))

    keep, inside = {}, {}
    tumours = [each for each in legend.structures if is_called(each, "tumou?r|cancer|lesion")]
    for structure in legend.structures:
        tasks = set(legend.tasks_of(structure))
        beside = [each for each in legend.structures if not tasks or tasks & set(legend.tasks_of(each))]
        organs = [each for each in beside if each.contains(structure)]
        if structure in tumours and not organs:
            organs = [each for each in beside if each not in tumours]
        if len(organs) == 1 and not is_called(organs[0], "vessel"):
            inside[structure.name] = organs[0].name
        elif not organs and not is_called(structure, "vessel"):
            is_pair = is_called(structure, "kidney") and not is_called(structure, "left|right")
            keep[structure.name] = 2 if is_pair else 1
    return Rules(keep, inside)
