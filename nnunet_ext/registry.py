"""Lets nnU-Net find our classes by name. This is our only patch to it.

nnU-Net has no entry points, but every lookup goes through `recursive_find_python_class`. A .pth file calls `install`
in each new interpreter, spawned workers included, so this module imports next to nothing.
"""

import sys

TYPE_CHECKING = False  # importing typing would slow every interpreter's start
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

LOOKUP_MODULE = "nnunetv2.utilities.find_class_by_name"
SUPPORTED_NNUNET = ((2, 8, 1), (2, 9))  # the first version that works, and the first that is not known to
MODULE_OF = {
    "MoSETrainer": "trainers.mose",
    "DoDRepTrainer": "trainers.dodrep",
    "DoDNetTrainer": "trainers.dodrep",
    "PartialLabelTrainer": "trainers.dodrep",
    "add_task": "trainers.growing",
    "MoSEPlanner": "planners.mose",
    "DoDRepPlanner": "planners.dodrep",
    "DoDNetPlanner": "planners.dodrep",
    "PartialLabelPlanner": "planners.dodrep",
    "CanonicalPreprocessor": "data.preprocessing",
    "CTWindow": "data.normalization",
    "PercentileRescale": "data.normalization",
    "resample_image": "data.resampling",
    "resample_labels": "data.resampling",
    "resample_logits": "data.resampling",
    "resample_organ_logits": "inference.stock",
    "SigmoidLabelManager": "data.label_managers",
    "MergedLabelManager": "data.label_managers",
    "ScanIO": "data.readers",
    "ScanIOWithReorient": "data.readers",
}


def find(name: str) -> Any:
    """Our class or function called `name`."""
    from importlib import import_module

    require_supported_nnunet()
    return getattr(import_module(f"nnunet_ext.{MODULE_OF[name]}"), name)


def require_supported_nnunet() -> None:
    import re
    from importlib.metadata import version

    from .errors import InputError

    installed = version("nnunetv2")
    if not SUPPORTED_NNUNET[0] <= tuple(map(int, re.findall(r"\d+", installed)[:3])) < SUPPORTED_NNUNET[1]:
        wanted = "nnunetv2>={},<{}".format(*(".".join(map(str, bound)) for bound in SUPPORTED_NNUNET))
        raise InputError(f"nnunet-ext does not support nnU-Net {installed}. Run: pip install '{wanted}'")


def _with_our_names(stock: Callable[..., Any]) -> Callable[..., Any]:
    def recursive_find_python_class(folder: str, class_name: str, *args: Any, **kwargs: Any) -> Any:
        return find(class_name) if class_name in MODULE_OF else stock(folder, class_name, *args, **kwargs)

    return recursive_find_python_class


class _LookupPatcher:
    """An import hook that waits for nnU-Net's lookup module, and wraps the function once it is defined."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != LOOKUP_MODULE:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module: Any) -> None:
            execute(module)
            module.recursive_find_python_class = _with_our_names(module.recursive_find_python_class)

        spec.loader.exec_module = execute_and_wrap
        patched: ModuleSpec = spec
        return patched


def install() -> None:
    if not any(isinstance(finder, _LookupPatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _LookupPatcher())
