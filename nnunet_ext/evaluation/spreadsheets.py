"""The results as CSV files."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..tables import write_csv
from .scoring import EMPTY_KINDS, Result
from .summary import Cell, Summary


def write_spreadsheets(folder: Path, results: Sequence[Result], summary: Summary, metrics: Sequence[str]) -> None:
    def write(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        blanked = (["" if isinstance(cell, float) and math.isnan(cell) else cell for cell in row] for row in rows)
        write_csv(folder / name, header, blanked)

    write(
        "cases.csv",
        ["case", "structure", *metrics, "site", "method", "run", "empty"],
        (
            [r.case, r.structure, *map(r.get, metrics), r.run.site.name, r.run.method.name, r.run.number, r.empty]
            for r in results
        ),
    )
    write(
        "summary.csv",
        [*Cell._fields, "metric", "mean", "low", "high", "run_sd", "cases", "runs"]
        + [f"empty_{kind}" for kind in EMPTY_KINDS],
        (
            [*cell, metric, estimate.mean, *estimate.interval, estimate.run_sd]
            + [summary.counts(cell)[key] if cell in summary.results else "" for key in ("cases", "runs", *EMPTY_KINDS)]
            for cell, estimates in summary.estimates.items()
            for metric, estimate in estimates.items()
        ),
    )
    if differences := summary.differences():
        write(
            "differences.csv",
            [*Cell._fields, "minus", "metric", "mean", "low", "high"],
            (
                [*cell, other, metric, estimate.mean, *estimate.interval]
                for (cell, other), estimates in differences.items()
                for metric, estimate in estimates.items()
            ),
        )
