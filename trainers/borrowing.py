"""Showing each task the parts of the body that cannot hold its structures, in the scans of the other tasks.

A task whose own scans never reach the chest would otherwise take the heart for its organ.
"""

from collections import Counter
from typing import Any

import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from nnunet_ext.data.geometry import Array
from nnunet_ext.data.levels import possible_range
from nnunet_ext.data.survey import Survey
from nnunet_ext.data.tasks import TaskTable

from .batches import CENTRES

_FOR_TASK = "/for task "  # no file's name has a slash


def task_of(key: str, table: TaskTable) -> int:
    """The task that learns from the sample with this key of `TaskSamples`."""
    case, borrowed, task = key.partition(_FOR_TASK)
    return int(task) if borrowed else table.task_of(case)


class TaskSamples:
    """Stands in for the `dataset` of nnU-Net's loader. `identifiers` gains a key for each case that a task borrows.

    The `chances` draw from every task's own cases equally often, however many it has. Against those, the other cases
    weigh `borrowing` times the share of their slices that the task can use. Their other slices are labelled `unknown`.
    """

    def __init__(
        self, dataset: nnUNetDatasetBlosc2, table: TaskTable, facts: Survey, borrowing: float, unknown: int
    ) -> None:
        self.dataset, self.unknown, self.empty_slices = dataset, unknown, dict[str, Array]()
        tasks = {case: table.task_of(case) for case in dataset.identifiers}
        sizes = Counter(tasks.values())
        weights = {case: 1 / sizes[task] for case, task in tasks.items()}
        shares = {case: np.array(facts[case].lung_shares) for case in tasks if borrowing and case in facts}
        for task, size in sizes.items():
            least, most = possible_range([facts[c].labelled_lung_range for c in shares if tasks[c] == task])
            for case in (case for case in shares if tasks[case] != task):
                if (empty := (shares[case] < least) | (shares[case] > most)).any():
                    self.empty_slices[key := f"{case}{_FOR_TASK}{task}"] = empty
                    weights[key] = borrowing * empty.mean() / (len(tasks) - size)
        self.identifiers, self.chances = list(weights), np.divide(list(weights.values()), sum(weights.values()))

    def load_case(self, key: str) -> Any:
        image, labels, previous, properties = self.dataset.load_case(key.partition(_FOR_TASK)[0])
        if (empty := self.empty_slices.get(key)) is None:
            return image, labels, previous, properties
        _, depth, *plane = image.shape
        empty = empty[((np.arange(depth) + 0.5) * len(empty) / depth).astype(int)]  # on the network's grid
        labels = np.broadcast_to(np.where(empty, 0, self.unknown)[:, None, None], labels.shape)
        centre = 0, np.argmax(empty + np.random.random(depth)), *map(np.random.randint, plane)  # in an empty slice
        return image, labels, previous, {"class_locations": {CENTRES: [centre]}}
