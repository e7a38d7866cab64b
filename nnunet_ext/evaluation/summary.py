"""Means with bootstrap intervals, and paired differences between methods.

Cases are what is resampled, after averaging each over a method's runs. One set of resamples for each site serves all
its structures, methods and metrics, so that differences are paired and averages keep a case's structures together.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..data.geometry import Array
from .scoring import Result

RESAMPLES = 10_000
AVERAGE = "(average)"


class Cell(NamedTuple):
    site: str
    structure: str
    method: str


@dataclass(frozen=True)
class Estimate:
    """Of a mean. What the data cannot tell, such as the interval of a single case, is NaN."""

    by_run: Array
    resampled: Array

    @property
    def mean(self) -> float:
        return float(self.by_run.mean())

    @property
    def run_sd(self) -> float:
        return float(self.by_run.std(ddof=1)) if len(self.by_run) > 1 else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """95%, by percentiles."""
        known = self.resampled[~np.isnan(self.resampled)]
        low, high = np.percentile(known, (2.5, 97.5)) if known.size else (math.nan, math.nan)
        return float(low), float(high)

    def minus(self, other: Estimate) -> Estimate:
        return Estimate(np.array([self.mean - other.mean]), self.resampled - other.resampled)


@dataclass(frozen=True)
class Summary:
    results: dict[Cell, list[Result]]
    estimates: dict[Cell, dict[str, Estimate]]
    """By metric. Averages are cells too, with `AVERAGE` for a site or a structure."""

    def counts(self, cell: Cell) -> Counter[str]:
        """The scored `cases`, the `runs`, and each kind of empty result over all runs. An average has none."""
        results = self.results.get(cell, [])
        cases, runs = {each.case for each in results if each.scores}, {each.run for each in results}
        return Counter(each.empty for each in results) + Counter(cases=len(cases), runs=len(runs))

    def differences(self) -> dict[tuple[Cell, str], dict[str, Estimate]]:
        """Each cell minus that of every method given before it."""
        return {
            (cell, other.method): {
                key: own.minus(self.estimates[other][key]) for key, own in self.estimates[cell].items()
            }
            for _, cells in itertools.groupby(self.estimates, lambda cell: cell[:2])
            for other, cell in itertools.combinations(cells, 2)
        }


def summarise(results: Sequence[Result], metrics: Sequence[str]) -> Summary:
    grouped, cases = defaultdict[Cell, list[Result]](list), defaultdict[str, dict[str, int]](dict)
    for result in results:
        site = result.run.site.name
        grouped[Cell(site, result.structure, result.run.method.name)].append(result)
        cases[site].setdefault(result.case, len(cases[site]))
    random = np.random.default_rng(0)
    weights = {site: random.multinomial(len(own), [1 / len(own)] * len(own), RESAMPLES) for site, own in cases.items()}
    estimates = {
        cell: {metric: _estimate(own, metric, cases[cell.site], weights[cell.site]) for metric in metrics}
        for cell, own in grouped.items()
    }
    estimates |= _averages({cell: own for cell, own in estimates.items() if not math.isnan(own[metrics[0]].mean)})
    ranks = [[*dict.fromkeys(names), AVERAGE] for names in zip(*grouped)]
    order = sorted(estimates, key=lambda cell: [rank.index(name) for rank, name in zip(ranks, cell)])
    return Summary(
        {cell: grouped[cell] for cell in order if cell in grouped}, {cell: estimates[cell] for cell in order}
    )


def _estimate(results: list[Result], metric: str, cases: dict[str, int], weights: Array) -> Estimate:
    """`weights` (resamples, cases) says how often each resample draws each of the site's `cases`."""
    values = np.full((max(result.run.number for result in results), len(cases)), np.nan)
    for result in results:
        values[result.run.number - 1, cases[result.case]] = result.get(metric)
    scored = ~np.isnan(values).any(axis=0)
    values, weights = values[:, scored], weights[:, scored] * (scored.sum() > 1)
    with np.errstate(invalid="ignore"):  # a mean of no cases is NaN
        return Estimate(values.sum(axis=1) / scored.sum(), weights @ values.mean(axis=0) / weights.sum(axis=1))


def _averages(estimates: dict[Cell, dict[str, Estimate]]) -> dict[Cell, dict[str, Estimate]]:
    """Plain means of cells, as in the papers. A method that lacks a cell gets none, as it would not be comparable."""
    members = defaultdict[tuple[str, str], list[tuple[str, str]]](list)
    columns = list(dict.fromkeys(cell[:2] for cell in estimates))
    for site, structure in columns:
        members[site, AVERAGE].append((site, structure))
        members[AVERAGE, structure].append((site, structure))
    if columns not in members.values():
        members[AVERAGE, AVERAGE] = columns
    averages = {}
    for (column, parts), method in itertools.product(members.items(), {cell.method for cell in estimates}):
        found = [estimates[cell] for part in parts if (cell := Cell(*part, method)) in estimates]
        if len(found) == len(parts) > 1:
            averages[Cell(*column, method)] = {metric: _mean([own[metric] for own in found]) for metric in found[0]}
    return averages


def _mean(parts: list[Estimate]) -> Estimate:
    return Estimate(np.mean([p.by_run for p in parts], axis=0), np.mean([p.resampled for p in parts], axis=0))
