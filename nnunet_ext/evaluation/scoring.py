"""Scoring every case of every run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..data.geometry import Array, Grid
from ..data.masks import mask_of
from ..data.scans import Scan, on_grid, read_mask
from ..data.tasks import Structure
from ..inference.cleanup import Rules
from ..parallel import map_cases
from .folders import Folder
from .metrics import score
from .protocols import Protocol
from .study import Run

EMPTY_KINDS = ("prediction", "reference", "both")


@dataclass(frozen=True)
class Result:
    run: Run
    case: str
    structure: str
    scores: dict[str, float]
    """Empty if the protocol leaves nothing to score."""
    empty: str
    """One of `EMPTY_KINDS`, or "" if both masks hold something."""

    def get(self, metric: str) -> float:
        return self.scores.get(metric, math.nan)


@dataclass(frozen=True)
class Scorer:
    protocol: Protocol
    tolerance_mm: float
    rules: dict[Run, Rules]

    def score_runs(self, runs: Sequence[Run]) -> list[Result]:
        def score_case(site_and_case: tuple[Folder, str]) -> list[Result]:
            site, case = site_and_case
            reference = read_mask(site.masks[case])
            return [
                self._result(run, case, name, predicted, true, reference.grid)
                for run in runs
                if run.site is site
                for name, predicted, true in self.masks(run, case, reference, run.pairs)
            ]

        cases = [(site, case) for site in dict.fromkeys(run.site for run in runs) for case in site.masks]
        return [result for results in map_cases(score_case, cases, "Scoring") for result in results]

    def masks(
        self, run: Run, case: str, reference: Scan, pairs: Sequence[tuple[Structure, Structure]]
    ) -> Iterator[tuple[str, Array, Array]]:
        """The name, predicted mask and true mask of those `pairs` that `case` has ground truth for, as scored."""
        file, legend = run.method.masks[case], run.site.legend
        labels = on_grid(read_mask(file), reference.grid, file, run.site.masks[case])
        if self.rules[run]:
            labels = self.rules[run].apply(labels, run.method.legend.structures)
        if legend.table and legend.table.ignore_label is not None:
            labels = labels * (reference.voxels != legend.table.ignore_label)
        in_plane = reference.grid.canonical().order[1:]
        for own, other in pairs:
            if legend.is_labelled(own, case):
                predicted, true = mask_of(labels, other.values), mask_of(reference.voxels, own.values)
                if self.protocol.labelled_slices_only:
                    predicted &= true.any(in_plane, keepdims=True)
                yield other.name, predicted, true

    def _result(self, run: Run, case: str, name: str, predicted: Array, true: Array, grid: Grid) -> Result:
        empty = ("", *EMPTY_KINDS)[(not predicted.any()) + 2 * (not true.any())]
        if self.protocol.labelled_slices_only and empty == "both":
            return Result(run, case, name, {}, "reference")
        spacing = grid.spacing
        if grid.planar:
            predicted, true, spacing = predicted[0], true[0], spacing[1:]
        scores = score(predicted, true, spacing, self.tolerance_mm)
        if "hd95_voxels" in self.protocol.metrics:
            scores["hd95_voxels"] = score(predicted, true, np.ones(true.ndim).tolist())["hd95"]
        return Result(run, case, name, scores, empty)
