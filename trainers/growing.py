"""Teaching a trained DoDRepNet one more task, without its old data.

The new task is trained as a one-task network whose shared weights are the old model's, frozen. What it learned is then
appended to the old tables, so the old tasks cannot change.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from torch import Tensor

from nnunet_ext import registry
from nnunet_ext.checkpoints import checkpoint_digest, write_checkpoint
from nnunet_ext.data.dataset import RawDataset
from nnunet_ext.data.sides import has_mirror_twin
from nnunet_ext.data.tasks import TaskTable
from nnunet_ext.errors import InputError
from nnunet_ext.files import OUR_KEY, Json, copy_file, digest_of, new_folder, write_json
from nnunet_ext.growing.grown import OWN_RANK, TABLES, grown_dataset_json, grown_plans, grown_weights
from nnunet_ext.inference.cleanup import RULES_FILE
from nnunet_ext.inference.stored import CHECKPOINT, StoredModel
from nnunet_ext.settings import parse_assignments

from .dodrep import DoDRepTrainer

_FIXED = ["spacing", "patch_size", "first_axis", "ct_window", "mirror", "precision"]
_FIXED += ["stages", "base_features", "max_features", "head_width"]
_DEFAULTS = {"optimizer": "adamw"}  # Muon is for kernels whose scale has no effect, and the low-rank factors' has


class _NewTaskTrainer(DoDRepTrainer):
    old_weights: dict[str, Tensor]

    def load_initial_weights(self) -> None:
        """The new task starts from the mean of the old ones' gates and hidden layers."""
        shared = {
            key: value for key, value in self.old_weights.items() if ".own." not in key and not key.endswith(TABLES)
        }
        means = {
            key: value.mean(0, keepdim=True) for key, value in self.old_weights.items() if key.endswith(TABLES[:2])
        }
        self.model.load_state_dict(self.model.state_dict() | shared | means)

    def trains(self, parameter_name: str) -> bool:
        return ".own." in parameter_name or parameter_name.endswith(TABLES)


def add_task(old: StoredModel, dataset: RawDataset, output: Path, assignments: list[str], device: torch.device) -> None:
    """Write to `output` a model with the tasks of `old` and that of `dataset`. The same call resumes after a stop."""
    chosen = parse_assignments("DoDRep", assignments)
    if fixed := [key for key in chosen if key in _FIXED]:
        raise InputError(f"{fixed[0]} was fixed when the model was first trained. Leave it out.")
    dataset_json = grown_dataset_json(old, dataset)
    work = output.resolve().with_name(f".{output.resolve().name}.training")
    with new_folder(output) as folder, _nnunet_folders(work):
        plans = _one_task_plans(old, dataset, _DEFAULTS | chosen)
        for fold in old.folds:
            checkpoint = old.checkpoint(fold)
            run = digest_of([plans, checkpoint_digest(old.checkpoint_file(fold))])
            learned = _train(plans | {"plans_name": run}, dataset, checkpoint["network_weights"], device)
            names = checkpoint["trainer_name"], old.configuration_name, old.ours["mirror_axes"]
            write_checkpoint(
                folder / f"fold_{fold}" / CHECKPOINT, grown_weights(old, checkpoint["network_weights"], learned), *names
            )
        write_json(folder / "dataset.json", dataset_json)
        write_json(
            folder / "plans.json", grown_plans(old, plans, TaskTable.of(dataset_json, old.plans["dataset_name"]))
        )
        for name in RULES_FILE, *(f"fold_{fold}/validation/summary.json" for fold in old.folds):
            if (old.folder / name).is_file():
                copy_file(old.folder / name, folder / name)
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
    configuration["architecture"]["arch_kwargs"]["own_ranks"] = [OWN_RANK]
    return plans


def _train(plans: Json, dataset: RawDataset, old_weights: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    (name,) = plans["configurations"]
    trainer = _NewTaskTrainer(dict(plans), name, "all", dataset.json, device)
    trainer.planning.derived, trainer.old_weights = plans, old_weights
    maybe_load_checkpoint(trainer, any(trainer.folder.path.glob("checkpoint_*.pth")), False)
    trainer.run_training()
    trainer.folder.release()
    return {name: p.detach().cpu() for name, p in trainer.model.named_parameters() if p.requires_grad}
