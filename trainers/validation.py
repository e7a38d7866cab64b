"""The final validation of a fold, in nnU-Net's layout. Each case is predicted and scored on its own task only."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_tp_fp_fn_tn, save_summary_json
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.data.assembly import ABSENT_LOGIT
from nnunet_ext.data.geometry import Array
from nnunet_ext.data.masks import mask_of
from nnunet_ext.data.readers import read_labels
from nnunet_ext.files import Json, read_json, staged, write_json
from nnunet_ext.inference.segmenter import Effort, Segmenter
from nnunet_ext.parallel import map_cases


class Validation:
    def __init__(self, folder: Path, segmenter: Segmenter, plans: PlansManager, dataset_json: Json, data: Path) -> None:
        """`data` is the data set's preprocessed folder."""
        self.folder, self.segmenter, self.plans, self.dataset_json = folder, segmenter, plans, dataset_json
        self.table, self.reader, self.references = (
            segmenter.table,
            plans.image_reader_writer_class(),
            data / "gt_segmentations",
        )
        self.preprocessed = nnUNetDatasetBlosc2(str(data / segmenter.configuration.data_identifier))

    def begin(self, weights: str) -> None:
        """Keep the cases of an unfinished validation of the same `weights`, and clear out anything else."""
        marker = self.folder / ".unfinished.json"
        if self.folder.is_dir() and not (marker.is_file() and read_json(marker) == weights):
            shutil.rmtree(self.folder)
        write_json(marker, weights)

    def is_done(self, case: str, probabilities: bool) -> bool:
        return self._mask(case).is_file() and (not probabilities or (self.folder / f"{case}.npz").is_file())

    def predict(self, case: str, probabilities: bool) -> None:
        data, _, _, properties = self.preprocessed.load_case(case)
        image, tasks = np.array(data[:]), [self.table.task_of(case)]
        with staged(self._mask(case)) as mask:  # the mask comes last, so it vouches for the other files
            if probabilities:
                logits, configuration = self._all_logits(case, image, tasks), self.segmenter.configuration
                stem, threads = mask.parent / case, torch.get_num_threads()
                export_prediction_from_logits(
                    logits, properties, configuration, self.plans, self.dataset_json, str(stem), True, threads
                )
                for name in f"{case}.pkl", f"{case}.npz":
                    (mask.parent / name).replace(self.folder / name)
            else:
                labels = self.segmenter.segment(image, properties, tasks, Effort()).labels
                self.reader.write_seg(labels, str(mask), properties)

    @torch.inference_mode()
    def _all_logits(self, case: str, image: Array, tasks: list[int]) -> torch.Tensor:
        """The channels that nnU-Net expects, with other tasks' structures absent."""
        own = sorted(self.table.labelled_in(case))
        background = int(self.segmenter.planar and not self.table.overlapping)
        logits = torch.full((background + len(self.table.structures), *image.shape[1:]), ABSENT_LOGIT, dtype=torch.half)
        logits[:background] = 0
        slabs = [slab.half().cpu() for slab in self.segmenter.logit_slabs(image, tasks, Effort())]
        logits[[background + index for index in own]] = torch.cat(slabs, 1)
        return logits

    def summarise(self, cases: Sequence[str]) -> dict[str, float]:
        """Write nnU-Net's summary.json. Returns each structure's mean Dice over the cases that label it."""
        results = map_cases(self._score, cases, "Scoring")
        by_structure = {key: [result["metrics"][key] for result in results] for key in results[0]["metrics"]}
        means = {key: _means(metrics) for key, metrics in by_structure.items()}
        summary = {"metric_per_case": results, "mean": means, "foreground_mean": _means(list(means.values()))}
        with staged(self.folder / "summary.json") as temporary:
            save_summary_json(summary, str(temporary))
        (self.folder / ".unfinished.json").unlink()
        return {structure.name: means[structure.summary_key]["Dice"] for structure in self.table.structures}

    def _mask(self, case: str) -> Path:
        return self.folder / f"{case}{self.dataset_json['file_ending']}"

    def _score(self, case: str) -> Json:
        mask, reference = self._mask(case), self.references / self._mask(case).name
        predicted, properties = self.reader.read_seg(str(mask))
        expected = read_labels(self.reader, reference, mask, properties)
        ignored, metrics = expected == self.table.ignore_label, {}
        for index, structure in enumerate(self.table.structures):
            tp = fp = fn = tn = np.nan
            if index in self.table.labelled_in(case):
                masks = (mask_of(labels, structure.values) for labels in (expected, predicted))
                tp, fp, fn, tn = map(int, compute_tp_fp_fn_tn(*masks, ignored))
            overlap = {"Dice": 2 * tp / (2 * tp + fp + fn or np.nan), "IoU": tp / (tp + fp + fn or np.nan)}
            counts = {"TP": tp, "FP": fp, "FN": fn, "TN": tn, "n_pred": tp + fp, "n_ref": tp + fn}
            metrics[structure.summary_key] = overlap | counts
        return {"reference_file": str(reference), "prediction_file": str(mask), "metrics": metrics}


def _means(rows: list[Json]) -> Json:
    """Of each metric, over the rows in which it is defined."""
    defined = {name: [row[name] for row in rows if not np.isnan(row[name])] for name in rows[0]}
    return {name: float(np.mean(values)) if values else np.nan for name, values in defined.items()}
