"""ONNX files, and the description of preprocessing that lets them be used without torch."""

import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from ..data.tasks import TaskTable
from ..errors import InputError
from ..files import FORMAT_VERSION, Json, file_name
from ..inference.stored import StoredModel

if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
    raise InputError("--onnx needs three more packages. Run: pip install onnx onnxscript onnxruntime")


def write_onnx(network: nn.Module, example: Tensor, file: Path) -> None:
    """With the input `image`, the output `logits` and any batch size."""
    file.parent.mkdir(exist_ok=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            network,
            (torch.cat([example, example]),),  # a batch of one would be taken for a constant
            input_names=["image"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            dynamo=True,
            verbose=False,
        )
    if program is None:
        raise RuntimeError("torch returned no ONNX program.")
    for graph in program.model.graphs():
        graph.metadata_props.clear()
        for node in graph:
            node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(file)


def onnx_runner(file: Path) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"image": images.numpy()})[0])


def describe_preprocessing(source: StoredModel, table: TaskTable) -> Json:
    """docs/export.md explains each entry."""
    configuration, ours = source.configuration, source.ours
    planar = len(configuration["patch_size"]) == 2
    schemes = zip(
        configuration["normalization_schemes"], configuration["use_mask_for_norm"], ours["intensities"].values()
    )
    return {
        "format_version": FORMAT_VERSION,
        "orientation": "LPS",
        "first_axis": ours["layout"]["first_axis"],
        "crop": ours["layout"]["crop"],
        "normalization": [{"scheme": scheme, "nonzero_only": masked, **window} for scheme, masked, window in schemes],
        "spacing": None if planar else configuration["spacing"],
        "patch_size": configuration["patch_size"],
        "mirror_axes": ours["mirror_axes"],
        "tasks": {
            task: {
                "files": [f"{file_name(task)}_fold_{fold}.onnx" for fold in source.folds],
                "structures": [vars(table.structures[index]) for index in indices],
            }
            for task, indices in table.tasks.items()
        },
    }
