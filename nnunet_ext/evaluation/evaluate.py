"""From planned runs to a folder of tables and a report."""

import math
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..files import new_folder
from ..inference.cleanup import Rules
from .folders import split_name
from .notes import notes_on
from .protocols import PROTOCOLS, Protocol, dodnet_rules
from .report import write_report
from .scoring import Scorer
from .spreadsheets import write_spreadsheets
from .study import Run
from .summary import Summary, summarise
from .worst import draw_worst


def evaluate(
    runs: Sequence[Run],
    output: Path,
    protocol: Protocol,
    *,
    tolerance_mm: float,
    worst: int,
    keep: Sequence[str] = (),
    inside: Sequence[str] = (),
    images: Sequence[str] = (),
) -> tuple[Summary, list[str]]:
    """Write everything to `output`, and return the summary and the notes on it. The keywords are the options'."""
    if not 0 <= tolerance_mm < math.inf or worst < 0:
        raise InputError("--tolerance-mm and --worst must be finite and at least 0. Correct them.")
    scorer = Scorer(protocol, tolerance_mm, {run: _rules(run, protocol, keep, inside) for run in runs})
    scans = _scan_folders(images, [run.site.name for run in runs])
    metrics = list(dict.fromkeys(PROTOCOLS["whole"].metrics + protocol.metrics))
    with new_folder(output) as folder:
        if not (results := scorer.score_runs(runs)):
            raise InputError("No case has ground truth for the structures to score. Choose other cases or structures.")
        summary = summarise(results, metrics)
        notes = notes_on(runs, scorer, summary)
        write_spreadsheets(folder, results, summary, metrics)
        write_report(folder / "report.html", summary, scorer, notes, draw_worst(summary, scorer, worst, scans))
    return summary, notes


def _rules(run: Run, protocol: Protocol, keep: Sequence[str], inside: Sequence[str]) -> Rules:
    legend = run.method.legend
    return (dodnet_rules(legend) if protocol.cleans_up else Rules()).changed(keep, inside, legend.structures)


def _scan_folders(options: Sequence[str], sites: Sequence[str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for site, path in sorted(map(split_name, options)):
        if site and site not in sites:
            raise InputError(f"--images names {site}, which is no site. Choose from: {', '.join(sorted(set(sites)))}.")
        if not Path(path).is_dir():
            raise InputError(f"{path} is not a folder. Give --images the folder that holds the scans.")
        folders |= dict.fromkeys([site] if site else sites, Path(path))
    return folders
