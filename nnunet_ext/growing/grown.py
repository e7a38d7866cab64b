"""The labels, plans and weights of a DoDRepNet that has been given one more task."""

from copy import deepcopy

import torch
from torch import Tensor

from ..architectures import CLASS_NAMES
from ..data.dataset import RawDataset, modalities
from ..data.tasks import MOST_LABEL_VALUES, Structure, TaskTable, derived_dataset_json
from ..errors import InputError
from ..files import OUR_KEY, Json
from ..inference.stored import StoredModel

OWN_RANK = 16
TABLES = ".gates", "head.hidden_bias", "head.output_weight", "head.output_bias"
"""The endings of the parameters that have a row for each task, or for each of its structures."""


def grown_dataset_json(old: StoredModel, dataset: RawDataset) -> Json:
    architecture, channels = old.configuration["architecture"], old.channels
    if (
        architecture["network_class_name"] != CLASS_NAMES["DoDRepNet"]
        or architecture["arch_kwargs"].get("experts") is False
    ):
        raise InputError(f"{old.folder} has no experts to gate. Give a model of DoDRepTrainer, and not its export.")
    if modalities(dataset.channels) != modalities(channels):
        raise InputError(
            f"{dataset.name} has the channels {dataset.channels}, the model {channels}. They must be the same."
        )
    task, *others = dataset.table.tasks
    if others or task.casefold() in map(str.casefold, old.table.tasks):
        raise InputError(f"{dataset.name} is merged, or the model has a task {task} already. Give one new data set.")
    number = {value: old.table.values[-1] + n for n, value in enumerate(dataset.table.values, 1)}
    taken = {structure.name.casefold() for structure in old.table.structures}
    added = [
        Structure(
            f"{task}_{s.name}" if s.name.casefold() in taken else s.name,
            tuple(map(number.__getitem__, s.values)),
            number[s.value],
        )
        for s in dataset.table.structures
    ]
    if max(number.values()) > MOST_LABEL_VALUES or taken & {structure.name.casefold() for structure in added}:
        raise InputError(
            f"The labels of {dataset.name} clash with the model's or exceed {MOST_LABEL_VALUES}. Rename or drop some."
        )
    tasks = {name: [old.table.structures[index].name for index in own] for name, own in old.table.tasks.items()}
    tasks[task] = [structure.name for structure in added]
    return derived_dataset_json(old.dataset_json, [*old.table.structures, *added], tasks=tasks)


def grown_weights(old: StoredModel, weights: dict[str, Tensor], learned: dict[str, Tensor]) -> dict[str, Tensor]:
    place = len(old.configuration["architecture"]["arch_kwargs"].get("own_ranks", []))
    rows = {key: torch.cat([weights[key], value]) for key, value in learned.items() if key.endswith(TABLES)}
    own = {key.replace(".own.0.", f".own.{place}."): value for key, value in learned.items() if ".own." in key}
    return weights | rows | own


def grown_plans(old: StoredModel, one_task: Json, table: TaskTable) -> Json:
    plans: Json = deepcopy(old.plans) | {"label_manager": table.sigmoid_label_manager}
    configuration, new = (each["configurations"][old.configuration_name] for each in (plans, one_task))
    arguments = configuration["architecture"]["arch_kwargs"]
    arguments |= {
        "task_structures": list(table.tasks.values()),
        "own_ranks": [*arguments.get("own_ranks", []), OWN_RANK],
    }
    ranges, added = configuration[OUR_KEY]["training"], new[OUR_KEY]["training"]
    ranges["cases"] += added["cases"]
    for key in "scan_length_mm", "scan_width_mm":
        ranges[key] = [min(ranges[key][0], added[key][0]), max(ranges[key][1], added[key][1])]
    names = (structure.name for structure in table.structures[len(old.table.structures) :])
    ranges["volumes_ml"] |= dict(zip(names, added["volumes_ml"].values()))
    return plans
