"""Deciding what is compared with what, before anything is scored."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..data.scans import read_mask
from ..data.tasks import Structure
from ..errors import InputError
from ..parallel import map_cases
from .folders import Folder, prediction_folder, reference_folder, split_name
from .legends import parse_label


@dataclass(frozen=True, eq=False)
class Run:
    """One training of a method, at one site."""

    site: Folder
    method: Folder
    number: int
    """From 1, among the method's seeds."""
    pairs: list[tuple[Structure, Structure]]
    """Each structure as the reference has it, and as the prediction does."""


def plan_runs(
    references: Sequence[str], predictions: Sequence[str], labels: Sequence[str] = (), only: Sequence[str] = ()
) -> list[Run]:
    """The arguments are the values of `-r`, `-p`, `--label` and `--structure`."""
    sites = [reference_folder(option) for option in references]
    if twice := [name for name, count in Counter(site.name for site in sites).items() if count > 1]:
        raise InputError(f"Two sites are called {twice[0]}. Name them, as in -r lits=FOLDER chaos=FOLDER.")
    pairings = _labelled(_paired(sites, predictions), labels)
    if not any(folder.legend.structures for pairing in pairings for folder in pairing):
        pairings = _named_by_value(pairings)
    runs, seen = [], Counter[tuple[str, str]]()
    spelling: dict[str, str] = {}
    scored: dict[tuple[str, str], set[str]] = {}
    for site, method in pairings:
        seen[site.name, method.name] += 1
        pairs = [
            (own, replace(other, name=spelling.setdefault(other.name.casefold(), other.name)))
            for own, other in _matches(site, method)
            if not only or other.name.casefold() in map(str.casefold, only)
        ]
        names = {other.name for _, other in pairs}
        if names != scored.setdefault((site.name, method.name), names):
            raise InputError(f"{method.path} has other structures than {method.name}'s first run. Name it differently.")
        runs.append(Run(site, method, seen[site.name, method.name], pairs))
    if unknown := [name for name in only if name.casefold() not in spelling]:
        raise InputError(f"--structure {unknown[0]} is not on both sides. Check it against the folders' dataset.json.")
    return runs


def _paired(sites: list[Folder], options: Sequence[str]) -> list[tuple[Folder, Folder]]:
    """Each site with every folder of predictions for it."""
    served = [_served(sites, option) for option in options]
    unnamed = not any(split_name(option)[0] for option in options)
    pairings = [pairing for own in _told_apart(served, options) for pairing in own]
    if unnamed and len(options) > 1 and Counter(site for site, _ in pairings) == Counter(sites):
        pairings = [(site, replace(folder, name="predictions")) for site, folder in pairings]  # one for each site
    counts = Counter((site.name, folder.name) for site, folder in pairings)
    for method in dict.fromkeys(folder.name for _, folder in pairings):
        if len(set((runs := {site.name: counts[site.name, method] for site in sites}).values())) > 1:
            raise InputError(
                f"Predictions of {method} are missing for {min(runs, key=runs.__getitem__)}. Give every run at every "
                "site, and a method's folders one name, as in -p mose=FOLDER mose=FOLDER."
            )
    return sorted(pairings, key=lambda pairing: sites.index(pairing[0]))


def _served(sites: list[Folder], option: str) -> list[tuple[Folder, Folder]]:
    """The sites whose cases one `-p` holds."""
    candidates = [(site, prediction_folder(option, site.name)) for site in sites]
    served = [(site, folder) for site, folder in candidates if site.masks.keys() & folder.masks] or candidates
    owners: dict[Path, Folder] = {}
    for site, folder in served:
        if missing := [case for case in site.masks if case not in folder.masks]:
            raise InputError(
                f"{folder.path} has no prediction for {len(missing)} of the {len(site.masks)} cases in {site.path}: "
                f"{', '.join(missing[:5])}. Predict them, under the references' file names."
            )
        for case in site.masks:
            if (owner := owners.setdefault(folder.masks[case], site)) is not site:
                raise InputError(
                    f"{owner.name} and {site.name} both have a case {case}, so {folder.path} could be for either. "
                    "Keep a folder for each site, and give them as -p 'FOLDER/{site}'."
                )
    return served


def _told_apart(served: list[list[tuple[Folder, Folder]]], options: Sequence[str]) -> list[list[tuple[Folder, Folder]]]:
    """`a/masks` and `b/masks` are two methods, unless the user says otherwise, so they go by their whole paths."""
    paths = [own[0][1].path.resolve() for own in served]
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise InputError(f"{twice[0]} is given twice. Give each folder of predictions once.")
    keys = [tuple(part for part in Path(option).parts if "{site}" not in part)[-1:] for option in options]
    return [
        [(site, replace(folder, name=option)) for site, folder in own]
        if keys.count(key) > 1 and not split_name(option)[0]
        else own
        for own, option, key in zip(served, options, keys)
    ]


def _labelled(pairings: list[tuple[Folder, Folder]], options: Sequence[str]) -> list[tuple[Folder, Folder]]:
    """A label without a scope describes the folders that have no names, or the references if all have."""
    labels = [parse_label(option) for option in options]
    folders = dict.fromkeys(folder for pairing in pairings for folder in pairing)
    names = dict.fromkeys(folder.name for folder in folders)
    if unknown := [scope for scope, _ in labels if scope and scope not in names]:
        raise InputError(f"--label names {unknown[0]}, which is no site or method. Choose from: {', '.join(names)}.")
    by_default = [folder for folder in folders if not folder.legend.structures] or [site for site, _ in pairings]
    changed = {}
    for folder in folders:
        added = [structure for scope, structure in labels if not scope and folder in by_default]
        added += [structure for scope, structure in labels if scope == folder.name]
        changed[folder] = replace(folder, legend=folder.legend.with_structures(added))
    return [(changed[site], changed[method]) for site, method in pairings]


def _named_by_value(pairings: list[tuple[Folder, Folder]]) -> list[tuple[Folder, Folder]]:
    def values_in(file: Path) -> list[int]:
        voxels = read_mask(file).voxels
        return [int(value) for value in np.unique(voxels[voxels > 0])]

    files = {folder.masks[case] for site, method in pairings for folder in (site, method) for case in site.masks}
    values = sorted({value for found in map_cases(values_in, sorted(files), "Finding labels") for value in found})
    structures = [Structure(str(value), (value,), value) for value in values or [1]]
    changed = {f: replace(f, legend=f.legend.with_structures(structures)) for pairing in pairings for f in pairing}
    return [(changed[site], changed[method]) for site, method in pairings]


def _matches(site: Folder, method: Folder) -> list[tuple[Structure, Structure]]:
    found = {other: own for own in site.legend.structures if (other := site.legend.counterpart(own, method.legend))}
    if found:
        return [(own, other) for other, own in found.items()]
    lacking, named = (method, site) if site.legend.structures and not method.legend.structures else (site, method)
    example = " ".join(f"--label {each.name}={','.join(map(str, each.values))}" for each in named.legend.structures)
    own_names = ", ".join(each.name for each in lacking.legend.structures)
    cause = f"has only the names {own_names}" if own_names else "has no dataset.json to name its values"
    raise InputError(
        f"{lacking.path} {cause}, and structures are matched by name. Say what its values are with --label NAME=VALUES."
        + (f" If they are those of {named.path}, that is: {example}" if example else "")
    )
