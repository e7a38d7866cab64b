"""The structures and label values of a merged data set, from those of its sources and the user's joins and nestings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import InputError
from .tasks import MOST_LABEL_VALUES, Structure

Source = tuple[str, Structure]
"""A task, and a structure as that task's own data set declares it."""


@dataclass(frozen=True)
class JoinedLabels:
    structures: list[Structure]
    tasks: dict[str, list[str]]
    """The names of each task's structures."""
    new_values: dict[str, dict[int, int]]
    """For each task, the merged value of each of its own."""


def join_labels(
    tasks: Mapping[str, Sequence[Structure]], joins: Mapping[str, Sequence[str]], nests: Mapping[str, Sequence[str]]
) -> JoinedLabels:
    """`joins` makes several structures one, under a new name. `nests` lists the structures that lie inside each key.

    A structure is referred to as `Task/label`, or by the name that it has in the result.
    """
    sources = [(task, structure) for task, structures in tasks.items() for structure in structures]
    names = _separate_names(sources)
    same: dict[tuple[str, int], object] = {}
    joined = {name: [_find(reference, names) for reference in references] for name, references in joins.items()}
    for name, members in joined.items():
        if taken := [s for s in sources if s not in members and names[s].casefold() == name.casefold()]:
            raise InputError(f"The name {name} belongs to {_reference(taken[0])}. Join that too, or choose another.")
        if name.casefold() in ("background", "ignore"):
            raise InputError(f"nnU-Net reserves the name {name}. Choose another.")
        for task, structure in members:
            if same.setdefault((task, structure.value), name) != name:
                raise InputError(f"{_reference((task, structure))} is in two joins. Make them one.")
            names[task, structure] = name

    numbers: dict[object, int] = {}
    new_values = {
        task: {
            value: numbers.setdefault(same.get((task, value), (task, value)), len(numbers) + 1)
            for value in sorted({value for structure in structures for value in structure.values})
        }
        for task, structures in tasks.items()
    }
    if len(numbers) >= MOST_LABEL_VALUES:
        raise InputError(
            f"That makes {len(numbers)} label values, and the limit is {MOST_LABEL_VALUES - 1}. Join some."
        )

    drawn = {names[task, structure]: new_values[task][structure.value] for task, structure in sources}
    covered: dict[str, set[int]] = {name: set() for name in drawn}
    for task, structure in sources:
        covered[names[task, structure]] |= {new_values[task][value] for value in structure.values}
    inside = [(names[a], names[b]) for a in sources for b in sources if a[0] == b[0] and a[1].contains(b[1])]
    inside = [(outer, inner) for outer, inner in inside if outer != inner]
    inside += [(names[_find(o, names)], names[_find(i, names)]) for o, inners in nests.items() for i in inners]
    _nest(covered, inside)

    structures = [Structure(name, tuple(sorted(covered[name])), drawn[name]) for name in drawn]
    # nnU-Net draws regions in order, so outer ones go first.
    structures = sorted(structures, key=lambda inner: sum(outer.contains(inner) for outer in structures))
    labelled = {task: list(dict.fromkeys(names[task, s] for s in own)) for task, own in tasks.items()}
    return JoinedLabels(structures, labelled, new_values)


def _separate_names(sources: list[Source]) -> dict[Source, str]:
    """Equal names prove nothing, so a name that several tasks use gets each task's name in front."""
    uses = Counter(structure.name.casefold() for _, structure in sources)
    names = {(task, s): s.name if uses[s.name.casefold()] == 1 else f"{task}_{s.name}" for task, s in sources}
    if repeated := [name for name, count in Counter(name.casefold() for name in names.values()).items() if count > 1]:
        raise InputError(f"Two structures would be called {repeated[0]}. Rename one in its dataset.json.")
    return names


def _reference(source: Source) -> str:
    return f"{source[0]}/{source[1].name}"


def _find(reference: str, names: dict[Source, str]) -> Source:
    wanted = reference.strip().casefold()
    if found := [
        source for source, name in names.items() if wanted in (name.casefold(), _reference(source).casefold())
    ]:
        return found[0]
    raise InputError(f"There is no structure {reference!r}. Choose from: {', '.join(map(_reference, names))}.")


def _nest(covered: dict[str, set[int]], inside: list[tuple[str, str]]) -> None:
    """Extend each outer structure's values by those of everything inside it, at any depth."""
    while growing := [(outer, inner) for outer, inner in inside if not covered[inner] <= covered[outer]]:
        for outer, inner in growing:
            covered[outer] |= covered[inner]
    if circular := [(outer, inner) for outer, inner in inside if covered[inner] == covered[outer]]:
        raise InputError(
            "{1} cannot lie inside {0} while it also contains it. Remove one nesting.".format(*circular[0])
        )
