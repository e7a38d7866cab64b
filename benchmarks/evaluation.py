"""Dice, HD and HD95 against MedPy, on 512 x 512 x 300 masks. Run `python -m benchmarks.evaluation`."""

import time
from collections.abc import Sequence
from importlib import import_module

import numpy as np

from nnunet_ext.data.geometry import Array
from nnunet_ext.evaluation.metrics import score

from .common import print_header, print_row

SHAPE, SPACING = (300, 512, 512), (1.5, 0.8, 0.8)


def lump(centre: Sequence[float], radii: Sequence[float], phase: float = 0) -> Array:
    """An ellipsoid with a wavy surface."""
    z, y, x = (axis.astype(np.float32) for axis in np.ogrid[: SHAPE[0], : SHAPE[1], : SHAPE[2]])
    squares = sum(((axis - middle) / radius) ** 2 for axis, middle, radius in zip((z, y, x), centre, radii))
    return np.asarray(squares < 1 + 0.08 * np.sin(z / 7 + phase) * np.sin(y / 11) * np.sin(x / 9 + phase))


def main() -> None:
    medpy = import_module("medpy.metric.binary")
    liver, close = lump((150, 240, 200), (60, 100, 120)), lump((151, 242, 199), (59, 101, 118), phase=1)
    predictions = {
        "close": close,
        "close, with islands in far corners": close | lump((8, 20, 20), (4, 8, 8)) | lump((290, 490, 490), (4, 8, 8)),
        "half the size in each direction": lump((150, 240, 200), (30, 50, 60)),
    }
    print_header("Prediction of a liver", "MedPy's dc, hd and hd95, s", "Ours, with NSD, s", "Speed-up", "Largest gap")
    for name, prediction in predictions.items():
        start = time.perf_counter()
        ours = score(prediction, liver, SPACING)
        middle = time.perf_counter()
        theirs = {metric: getattr(medpy, metric)(prediction, liver, SPACING) for metric in ("hd", "hd95")}
        theirs["dice"] = medpy.dc(prediction, liver)
        our_time, their_time = middle - start, time.perf_counter() - middle
        gap = max(float(abs(ours[metric] - value)) for metric, value in theirs.items())
        print_row([name, their_time, our_time, their_time / our_time, gap])


if __name__ == "__main__":
    main()
