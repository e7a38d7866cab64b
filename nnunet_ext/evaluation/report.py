"""One HTML file that needs no other, and runs no script."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined
from PIL import Image

from . import display
from .scoring import EMPTY_KINDS, Result, Scorer
from .summary import RESAMPLES, Summary
from .template import TEMPLATE
from .worst import KEY, Picture


class _Axis:
    """Where values go in a plot, in percent of its width. Distances are on a logarithmic scale that starts at 0."""

    def __init__(self, metric: str, results: Sequence[Result]) -> None:
        self.metric, self.is_share = metric, metric in display.SHARES
        values = [result.scores[metric] for result in results if result.scores]
        if self.is_share:
            low = min(math.floor(10 * min(values, default=0)) / 10, 0.9)
            self.ticks = {tick: f"{100 * tick:.0f}" for tick in (low, (low + 1) / 2, 1)}
        else:
            highest = max(math.ceil(math.log10(max([*values, 1]))), 1)
            self.ticks = {tick: str(tick) for tick in (0, *(10**power for power in range(highest + 1)))}

    def position(self, value: float) -> float:
        low, high = min(self.ticks), max(self.ticks)
        return round(
            6 + 88 * ((value - low) / (high - low) if self.is_share else math.log1p(value) / math.log1p(high)), 2
        )

    def quartiles(self, results: Sequence[Result]) -> list[float]:
        return [self.position(q) for q in np.percentile([each.get(self.metric) for each in results], (25, 50, 75))]


def write_report(
    path: Path, summary: Summary, scorer: Scorer, notes: Sequence[str], pictures: Sequence[Picture]
) -> None:
    results = [result for own in summary.results.values() for result in own]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(TEMPLATE).render(
        summary=summary,
        differences=summary.differences(),
        columns=list(dict.fromkeys(cell[:2] for cell in summary.estimates)),
        methods=list(dict.fromkeys(cell.method for cell in summary.estimates)),
        axes={metric: _Axis(metric, results) for metric in scorer.protocol.metrics},
        tolerance_mm=scorer.tolerance_mm,
        notes=notes,
        pictures=pictures,
        display=display,
        data_url=_data_url,
        key=KEY,
        empty_kinds=EMPTY_KINDS,
        resamples=RESAMPLES,
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
