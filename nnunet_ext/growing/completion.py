"""Turning a partially labelled data set into a fully labelled one, with a model's help."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..data.checks import require_sound
from ..data.dataset import RawDataset
from ..data.geometry import Array
from ..data.masks import mask_of
from ..data.scans import Scan, on_grid, read_mask, read_scan, write_scan
from ..data.splits import FOLDS, make_splits
from ..data.survey import survey
from ..data.tasks import Structure, derived_dataset_json
from ..errors import InputError
from ..files import Json, copy_file, new_folder, write_json
from ..inference.model import Model, Options, Prediction


def complete_labels(model: Model, dataset: RawDataset, output: Path, confidence: float) -> None:
    """Where the model's probability for a missing structure is short of `confidence` either way, write `ignore`."""
    table, ignore = dataset.table, dataset.table.values[-1] + 1
    if not 0.5 <= confidence < 1:
        raise InputError(f"The confidence {confidence} is not valid. Give a probability from 0.5 to below 1.")
    if len(table.tasks) == 1:
        raise InputError(f"{dataset.name} is one task, so it lacks no label. Give a merged data set.")
    if unknown := [structure.name for structure in table.structures if structure not in model.table.structures]:
        raise InputError(
            f"The model does not have {unknown[0]} as {dataset.name} declares it. Use a model of that data set."
        )
    records: Json = {}
    with new_folder(output) as folder:
        require_sound(dataset, facts := survey(dataset))
        for case in tqdm(dataset.cases, "Completing", disable=None):
            given = [table.structures[index] for index in table.labelled_in(case.name)]
            missing = [structure for structure in table.structures if structure not in given]
            scans = list(map(read_scan, case.images))
            labels = on_grid(read_mask(case.label), scans[0].grid, case.label, case.images[0]).astype(np.uint8)
            tasks = [
                t for t, own in model.table.tasks.items() if any(model.table.structures[i] in missing for i in own)
            ]
            if tasks:
                prediction = model.predict(scans, Options(tasks, probabilities=True))
                labels = _filled(labels, given, missing, prediction, confidence, ignore)
            write_scan(folder / "labelsTr" / f"{case.name}{dataset.file_ending}", Scan(labels, scans[0].grid))
            for channel, file in enumerate(case.images):
                copy_file(file, folder / "imagesTr" / f"{case.name}_{channel:04d}{dataset.file_ending}")
            records[case.name] = {"source_dataset": dataset.name, "model_labelled": [s.name for s in missing]}
        content = derived_dataset_json(dataset.json, table.structures, ignore, cases=records)
        write_json(folder / "dataset.json", content | {"numTraining": len(records)})
        scan_of_case = {name: case.scan for name, case in facts.items()}
        if len(set(scan_of_case.values())) >= FOLDS:  # nnU-Net's own would part one scan's copies
            write_json(folder / "splits_final.json", dataset.own_splits() or make_splits(scan_of_case, table))


def _filled(
    labels: Array,
    given: Sequence[Structure],
    missing: Sequence[Structure],
    prediction: Prediction,
    confidence: float,
    ignore: int,
) -> Array:
    """Every `given` structure keeps exactly its voxels. So a missing one goes on background, or else within the given
    one around it; and only background can become `ignore`."""
    filled, best, unsure = labels.copy(), np.full(labels.shape, 0.5, np.float16), np.zeros(labels.shape, bool)
    probabilities = dict(zip(prediction.structures, prediction.extras["probabilities"]))
    for structure in sorted(missing, key=lambda each: -len(each.values)):  # outer ones first
        around = sorted((outer for outer in given if outer.contains(structure)), key=lambda outer: len(outer.values))
        allowed, probability = labels == (around[0].value if around else 0), probabilities[structure]
        outers = [outer.value for outer in missing if outer.contains(structure)]
        wins = allowed & (probability > 0.5) & ((probability > best) | mask_of(filled, outers))
        filled[wins], best[wins] = structure.value, probability[wins]
        if not around:
            unsure |= allowed & (probability > 1 - confidence) & (probability < confidence)
    filled[unsure] = ignore
    return filled
