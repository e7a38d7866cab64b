"""Pictures of the cases with the lowest Dice."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.scans import Scan, on_grid, read_mask, read_scan
from ..errors import InputError
from ..parallel import map_cases
from ..pictures import colour_of, overlay
from .folders import find_scan
from .scoring import Result, Scorer
from .summary import Summary

KEY = {"predicted only": colour_of(1), "reference only": colour_of(2), "both": colour_of(3)}


@dataclass(frozen=True)
class Picture:
    result: Result
    views: list[Image.Image]
    remark: str


def draw_worst(summary: Summary, scorer: Scorer, count: int, images: dict[str, Path]) -> list[Picture]:
    """`count` for each site, structure and method, each case at its worst run. `images` holds sites' scan folders."""
    chosen = []
    for results in summary.results.values():
        by_case: dict[str, Result] = {}
        for result in sorted((each for each in results if each.get("dice") < 1), key=lambda each: each.get("dice")):
            by_case.setdefault(result.case, result)
        chosen += list(by_case.values())[:count]
    return map_cases(lambda result: _draw(result, scorer, images.get(result.run.site.name)), chosen, "Drawing")


def _draw(result: Result, scorer: Scorer, images: Path | None) -> Picture:
    """The axial and the coronal slice with the most wrong voxels."""
    run, mask_file = result.run, result.run.site.masks[result.case]
    reference = read_mask(mask_file)
    pairs = [pair for pair in run.pairs if pair[1].name == result.structure]
    _, predicted, true = next(scorer.masks(run, result.case, reference, pairs))
    grid, remark = reference.grid, "No scan was found: give --images."
    voxels = np.zeros_like(reference.voxels)
    if file := find_scan(run.site, result.case, images):
        try:
            voxels, remark = on_grid(read_scan(file), grid, file, mask_file), ""
        except InputError as error:  # the scores do not depend on the scan, so do not lose them over it
            remark = str(error)
    labels, wrong = predicted + np.uint8(2) * true, grid.canonical().apply(predicted != true)
    axes = sorted(range(3), key=lambda axis: wrong.shape[axis] > 1)[: 1 if 1 in wrong.shape else 2]
    indices = [int(np.moveaxis(wrong, axis, 0).sum(axis=(1, 2)).argmax()) for axis in axes]
    views = [overlay(Scan(voxels, grid), labels, axis, index) for axis, index in zip(axes, indices)]
    return Picture(result, views, remark)
