"""Scores as people read them: Dice and NSD in percent, as in the papers."""

import math

from .summary import Estimate

TITLES = {"dice": "Dice, %", "hd": "HD, mm", "hd95": "HD95, mm", "hd95_voxels": "HD95, voxels", "nsd": "NSD, %"}
SHARES = ("dice", "nsd")


def number(value: float, metric: str, sign: str = "") -> str:
    return "-" if math.isnan(value) else f"{value * (100 if metric in SHARES else 1):{sign}.2f}"


def mean(estimate: Estimate, metric: str, sign: str = "") -> str:
    """With the standard deviation over runs, if there are several."""
    spread = "" if math.isnan(estimate.run_sd) else f" +-{number(estimate.run_sd, metric)}"
    return number(estimate.mean, metric, sign) + spread


def interval(estimate: Estimate, metric: str, sign: str = "") -> str:
    low, high = estimate.interval
    return "" if math.isnan(low) else f"[{number(low, metric, sign)}, {number(high, metric, sign)}]"
