"""Teaching a trained DoDRepNet one more task, without its old data.

The new task is trained as a one-task network whose shared weights are the old model's, frozen. What it learned is then
appended to the old tables, so the old tasks cannot change.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from torch import Tensor

from nnunet_ext import registry
from nnunet_ext.architectures import CLASS_NAMES
from nnunet_ext.checkpoints import checkpoint_digest, write_checkpoint
from nnunet_ext.data.dataset import RawDataset, modalities
from nnunet_ext.data.sides import has_mirror_twin
from nnunet_ext.data.tasks import MOST_LABEL_VALUES, Structure, TaskTable, label_entries
from nnunet_ext.errors import InputError
from nnunet_ext.files import FORMAT_VERSION, OUR_KEY, Json, copy_file, digest_of, new_folder, write_json
from nnunet_ext.inference.cleanup import RULES_FILE
from nnunet_ext.inference.stored import CHECKPOINT, StoredModel
from nnunet_ext.settings import parse_assignments

from .dodrep import DoDRepTrainer

_OWN_RANK = 16
_TABLES = ".gates", "head.hidden_bias", "head.output_weight", "head.output_bias"
_FIXED = (
    "spacing",
    "patch_size",
    "first_axis",
    "ct_window",
    "mirror",
    "stages",
    "base_features",
    "max_features",
    "head_width",
    "precision",
)
_DEFAULTS = {"learning_rate": 0.003}


class _NewTaskTrainer(DoDRepTrainer):
    old_weights: dict[str, Tensor]

    def load_initial_weights(self) -> None:
        """The new task starts from the mean of the old ones' gates and hidden layers."""
        shared = {
            key: value for key, value in self.old_weights.items() if ".own." not in key and not key.endswith(_TABLES)
        }
        means = {
            key: value.mean(0, keepdim=True) for key, value in self.old_weights.items() if key.endswith(_TABLES[:2])
        }
        self.model.load_state_dict(self.model.state_dict() | shared | means)

    def trains(self, parameter_name: str) -> bool:
        return ".own." in parameter_name or parameter_name.endswith(_TABLES)


def add_task(old: StoredModel, dataset: RawDataset, output: Path, assignments: list[str], device: torch.device) -> None:
    """Write to `output` a model with the tasks of `old` and that of `dataset`. The same call resumes after a stop."""
    chosen = parse_assignments("DoDRep", assignments)
    if fixed := [key for key in chosen if key in _FIXED]:
        raise InputError(f"{fixed[0]} was fixed when the model was first trained. Leave it out.")
    dataset_json = _grown_dataset_json(old, dataset)
    work = output.resolve().with_name(f".{output.resolve().name}.training")
    with new_folder(output) as folder, _nnunet_folders(work):
        plans = _one_task_plans(old, dataset, _DEFAULTS | chosen)
        for fold in old.folds:
            checkpoint = old.checkpoint(fold)
            run = digest_of([plans, checkpoint_digest(old.checkpoint_file(fold))])
            learned = _train(plans | {"plans_name": run}, dataset, checkpoint["network_weights"], device)
            names = checkpoint["trainer_name"], old.configuration_name, old.ours["mirror_axes"]
            write_checkpoint(
                folder / f"fold_{fold}" / CHECKPOINT, _appended(old, checkpoint["network_weights"], learned), *names
            )
        write_json(folder / "dataset.json", dataset_json)
        write_json(
            folder / "plans.json", _grown_plans(old, plans, TaskTable.of(dataset_json, old.plans["dataset_name"]))
        )
        for file in (
            *old.folder.glob(RULES_FILE),
            *(s for f in old.folds for s in old.folder.glob(f"fold_{f}/validation/summary.json")),
        ):
            copy_file(file, folder / file.relative_to(old.folder))
    shutil.rmtree(work)


@contextmanager
def _nnunet_folders(work: Path) -> Iterator[None]:
    """Keep preprocessed data and checkpoints out of the user's nnU-Net folders, which need not exist."""
    before = dict(os.environ)
    os.environ.update({name: str(work / name) for name in ("nnUNet_preprocessed", "nnUNet_results")})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _grown_dataset_json(old: StoredModel, dataset: RawDataset) -> Json:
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
    ours = {"format_version": FORMAT_VERSION, "tasks": tasks | {task: [structure.name for structure in added]}}
    kept = {key: old.dataset_json[key] for key in ("channel_names", "file_ending")}
    return kept | label_entries([*old.table.structures, *added]) | {OUR_KEY: ours}


def _one_task_plans(old: StoredModel, dataset: RawDataset, chosen: Json) -> Json:
    """The planner chooses the schedule. Preprocessing and topology stay the old model's."""
    planner, name = registry.find("DoDRepPlanner")(dataset.name), old.configuration_name
    inherited = {key: old.ours["settings"][key] for key in (*_FIXED, "batch_size")}
    plans: Json = planner.derive(inherited | chosen, name)
    configuration = plans["configurations"][name]
    ours = configuration[OUR_KEY]
    if any(
        a.get("hounsfield") != b.get("hounsfield")
        for a, b in zip(ours["intensities"].values(), old.ours["intensities"].values())
    ):
        raise InputError(f"Only one of {dataset.name} and the model is in Hounsfield units. Convert the scans.")
    if old.ours["settings"]["mirror"] in ("sideways", "all") and has_mirror_twin(dataset.table, planner.facts):
        raise InputError(
            f"The model mirrors left and right, which {dataset.name} tells apart. Train one with mirror=none."
        )
    ours |= {key: old.ours[key] for key in ("layout", "intensities")}
    configuration |= {key: old.configuration[key] for key in ("normalization_schemes", "use_mask_for_norm")}
    configuration["data_identifier"] += f"_{old.configuration['data_identifier']}"
    configuration["architecture"]["arch_kwargs"]["own_ranks"] = [_OWN_RANK]
    return plans


def _train(plans: Json, dataset: RawDataset, old_weights: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    (name,) = plans["configurations"]
    trainer = _NewTaskTrainer(dict(plans), name, "all", dataset.json, device)
    trainer.planning.derived, trainer.old_weights = plans, old_weights
    maybe_load_checkpoint(trainer, any(trainer.folder.path.glob("checkpoint_*.pth")), False)
    trainer.run_training()
    trainer.folder.release()
    return {name: p.detach().cpu() for name, p in trainer.model.named_parameters() if p.requires_grad}


def _appended(old: StoredModel, weights: dict[str, Tensor], learned: dict[str, Tensor]) -> dict[str, Tensor]:
    place = len(old.configuration["architecture"]["arch_kwargs"].get("own_ranks", []))
    rows = {key: torch.cat([weights[key], value]) for key, value in learned.items() if key.endswith(_TABLES)}
    own = {key.replace(".own.0.", f".own.{place}."): value for key, value in learned.items() if ".own." in key}
    return weights | rows | own


def _grown_plans(old: StoredModel, one_task: Json, table: TaskTable) -> Json:
    plans: Json = deepcopy(old.plans) | {"label_manager": table.sigmoid_label_manager}
    configuration, new = (each["configurations"][old.configuration_name] for each in (plans, one_task))
    arguments = configuration["architecture"]["arch_kwargs"]
    arguments |= {
        "task_structures": list(table.tasks.values()),
        "own_ranks": [*arguments.get("own_ranks", []), _OWN_RANK],
    }
    ranges, added = configuration[OUR_KEY]["training"], new[OUR_KEY]["training"]
    ranges["cases"] += added["cases"]
    for key in "scan_length_mm", "scan_width_mm":
        ranges[key] = [min(ranges[key][0], added[key][0]), max(ranges[key][1], added[key][1])]
    names = (structure.name for structure in table.structures[len(old.table.structures) :])
    ranges["volumes_ml"] |= dict(zip(names, added["volumes_ml"].values()))
    return plans
