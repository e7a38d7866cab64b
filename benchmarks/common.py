"""What all benchmarks share: where the baselines and scans are, and how results are printed."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

SHARED = Path(os.environ.get("NNUNET_EXT_SHARED", Path(__file__).resolve().parents[2] / "shared")).resolve()
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Scores = dict[str, float]
"""One row of a table, by column."""


def dice(found: Any, expected: Any) -> float:
    """Of two masks, in percent."""
    return float(200 * (found & expected).sum() / (found.sum() + expected.sum()))


def baselines() -> ModuleType:
    """The module of plain networks that speed is measured against."""
    if not (SHARED / "baselines.py").is_file():
        raise SystemExit(f"There is no baselines.py in {SHARED}. Set NNUNET_EXT_SHARED to the folder that holds it.")
    sys.path.append(str(SHARED))
    return importlib.import_module("baselines")


def print_header(*columns: str) -> None:
    print()
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[object]) -> None:
    """One row of a Markdown table."""
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
