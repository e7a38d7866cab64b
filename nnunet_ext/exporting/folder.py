"""Writing a trained model as a self-contained nnU-Net model folder, checked against its source."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..architectures import CLASS_NAMES
from ..checkpoints import write_checkpoint
from ..data.tasks import TaskTable, derived_dataset_json
from ..dodrep.fusing import fused_weights
from ..dodrep.multitask import MultiTaskNetwork
from ..dodrep.network import DoDRepNet
from ..dodrep.partial_label import PartialLabelNet
from ..errors import InputError
from ..files import OUR_KEY, Json, copy_file, file_name, new_folder, write_json
from ..inference.cleanup import RULES_FILE
from ..inference.stored import CHECKPOINT, StoredModel
from .card import model_card

_TOLERANCE = 5e-3  # of the largest logit; top-k alone can turn a rounding error into a tenth of this


def export(source: StoredModel, output: Path, task_names: Sequence[str] = (), onnx: bool = False) -> dict[str, float]:
    """Returns, for each network written, the largest difference between its logits and the source's."""
    tasks, differences = source.table.select_tasks(task_names), {}
    dataset_json = _dataset_json(source, tasks)
    table = TaskTable.of(dataset_json, source.plans["dataset_name"])
    plans, probe = _plans(source, table), _probe(source)
    if onnx:
        from .onnx import describe_preprocessing, onnx_runner, write_onnx

    with new_folder(output) as folder:
        write_json(folder / "plans.json", plans)
        write_json(folder / "dataset.json", dataset_json)
        (folder / "MODEL_CARD.md").write_text(model_card(source, table), "utf-8")
        if (source.folder / RULES_FILE).is_file():
            copy_file(source.folder / RULES_FILE, folder / RULES_FILE)
        for fold in source.folds:
            trained, trainer = source.network(fold), source.checkpoint(fold)["trainer_name"]
            weights, axes = _weights(trained, tasks, source.table, table), source.ours["mirror_axes"]
            write_checkpoint(folder / f"fold_{fold}" / CHECKPOINT, weights, trainer, source.configuration_name, axes)
            exported = StoredModel(folder, [fold]).network(fold)
            trained.float32 = exported.float32 = True
            for new, (old, name) in enumerate(zip(tasks, table.tasks)):
                with torch.no_grad():
                    expected = TaskNetwork(trained, old)(probe)
                check = partial(_difference, probe=probe, expected=expected)
                differences[f"fold {fold}, {name}"] = check(TaskNetwork(exported, new))
                if onnx:
                    file = folder / "onnx" / f"{file_name(name)}_fold_{fold}.onnx"
                    write_onnx(TaskNetwork(exported, new), probe, file)
                    differences[file.name] = check(onnx_runner(file))
            del exported  # unmaps its checkpoint, which Windows could not move otherwise
        if onnx:
            write_json(folder / "onnx" / "preprocessing.json", describe_preprocessing(source, table))
    return differences


class TaskNetwork(torch.nn.Module):
    """Images in, one task's logits out, with one channel for each of its structures."""

    def __init__(self, network: Any, task: int) -> None:
        super().__init__()
        self.network, self.task = network, task
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(self.network, MultiTaskNetwork):
            logits = next(self.network.task_logits(images, [self.task]))
        else:
            logits = self.network(images)[:, int(self.network.background) :]
        return logits


@torch.no_grad()
def _difference(network: Callable[[Tensor], Tensor], probe: Tensor, expected: Tensor) -> float:
    difference = float((network(probe) - expected).abs().max())
    if not difference <= _TOLERANCE * max(1.0, float(expected.abs().max())):
        raise InputError(f"The export's logits differ from the model's by {difference:.3g}, so nothing was written.")
    return difference


def _probe(source: StoredModel) -> Tensor:
    """One patch of blobs and noise, in the range of normalised scans."""
    patch, generator = source.configuration["patch_size"], torch.Generator().manual_seed(0)
    blobs = torch.rand(1, len(source.ours["intensities"]), *[6] * len(patch), generator=generator)
    image = F.interpolate(blobs, patch, mode="bilinear" if len(patch) == 2 else "trilinear")
    return image + 0.05 * torch.randn(image.shape, generator=generator)


def _dataset_json(source: StoredModel, tasks: list[int]) -> Json:
    """Only what prediction reads. Structures keep their label values."""
    structures, named = source.table.structures, list(source.table.tasks.items())
    chosen = {named[task][0]: [structures[index] for index in named[task][1]] for task in tasks}
    kept = [structure for structure in structures if any(structure in own for own in chosen.values())]
    gone = {structure.value for structure in structures} - {structure.value for structure in kept}
    kept = [replace(s, values=tuple(value for value in s.values if value not in gone)) for s in kept]
    names = {task: [structure.name for structure in own] for task, own in chosen.items()}
    return derived_dataset_json(source.dataset_json, kept, tasks=names)


def _plans(source: StoredModel, table: TaskTable) -> Json:
    plans = deepcopy(source.plans)
    configuration = plans["configurations"][source.configuration_name]
    architecture, training = configuration["architecture"], configuration[OUR_KEY]["training"]
    training["volumes_ml"] = {structure.name: training["volumes_ml"][structure.name] for structure in table.structures}
    if "task_structures" in architecture["arch_kwargs"]:
        architecture["arch_kwargs"]["task_structures"] = list(table.tasks.values())
        architecture["arch_kwargs"].pop("own_ranks", None)
        plans["label_manager"] = table.sigmoid_label_manager
    if architecture["network_class_name"] == CLASS_NAMES["DoDRepNet"]:
        architecture["network_class_name"] = CLASS_NAMES["FusedDoDRepNet"]
    return dict(plans)


def _weights(network: Any, tasks: list[int], old: TaskTable, new: TaskTable) -> dict[str, Tensor]:
    if isinstance(network, DoDRepNet):
        return fused_weights(network, tasks)
    if isinstance(network, PartialLabelNet):
        names = [structure.name for structure in old.structures]
        return network.weights_for([names.index(structure.name) for structure in new.structures])
    return dict(network.state_dict())
