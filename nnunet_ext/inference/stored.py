"""A model folder as it is on disk. Nothing in it is trusted to name code or to hold any."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..architectures import build_network
from ..checkpoints import read_checkpoint
from ..data.tasks import TaskTable
from ..errors import InputError
from ..files import OUR_KEY, Json, read_json, require_known_format

CHECKPOINT = "checkpoint_final.pth"
_STOCK_SCHEMES = "ZScoreNormalization", "NoNormalization", "RescaleTo01Normalization", "RGBTo01Normalization"
_ALLOWED_NAMES = {
    "preprocessor_name": ["CanonicalPreprocessor"],
    "resampling_fn_data": ["resample_image"],
    "resampling_fn_seg": ["resample_labels"],
    "resampling_fn_probabilities": ["resample_logits", "resample_organ_logits"],
    "normalization_schemes": ["CTWindow", "PercentileRescale", *_STOCK_SCHEMES],
    "label_manager": ["LabelManager", "SigmoidLabelManager", "MergedLabelManager"],
}


class _WithoutInitialising(TorchFunctionMode):
    """Skips drawing the layers' weights. The meta device would too, but takes seconds to import torch's compiler."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        skipped = getattr(func, "__module__", None) == "torch.nn.init"
        return kwargs["tensor"] if skipped else func(*args, **kwargs or {})


class StoredModel:
    """By default the folds are the numbered ones that have finished, or `all` if there are none."""

    def __init__(self, folder: Path, folds: Sequence[int | str] | None = None) -> None:
        if not (folder / "plans.json").is_file():
            raise InputError(f"{folder} has no plans.json. Give the folder that holds it and the fold_ folders.")
        self.folder, self.plans = folder, read_json(folder / "plans.json")
        self.dataset_json: Json = read_json(folder / "dataset.json")
        self.configuration_name, self.configuration = next(iter(self.plans.get("configurations", {"": {}}).items()))
        if OUR_KEY not in self.configuration:
            raise InputError(f"{folder} was not trained by one of nnunet-ext's trainers. Use nnUNetv2_predict.")
        require_known_format(self.configuration[OUR_KEY], folder / "plans.json")
        for key, allowed in _ALLOWED_NAMES.items():
            names = self.plans[key] if key == "label_manager" else self.configuration[key]
            if foreign := [name for name in (names if isinstance(names, list) else [names]) if name not in allowed]:
                raise InputError(
                    f"{folder / 'plans.json'} names {foreign[0]!r} as {key}. Only {', '.join(allowed)} may be."
                )
        self.table = TaskTable.of(self.dataset_json, self.plans["dataset_name"])

        finished = sorted(file.parent.name.removeprefix("fold_") for file in folder.glob(f"fold_*/{CHECKPOINT}"))
        numbered = [fold for fold in finished if fold.isdigit()]
        self.folds = list(dict.fromkeys(map(str, folds))) if folds else numbered or ["all"]
        if missing := [fold for fold in self.folds if fold not in finished]:
            remedy = f"Choose from: {', '.join(finished)}" if finished else "Let training finish"
            raise InputError(f"{folder} has no fold_{missing[0]}/{CHECKPOINT}. {remedy}.")

    @property
    def ours(self) -> Json:
        return dict(self.configuration[OUR_KEY])

    @property
    def channels(self) -> list[str]:
        return list(self.dataset_json["channel_names"].values())

    def checkpoint_file(self, fold: str) -> Path:
        return self.folder / f"fold_{fold}" / CHECKPOINT

    def checkpoint(self, fold: str) -> Json:
        return read_checkpoint(self.checkpoint_file(fold), lazily=True)

    def network(self, fold: str) -> Any:
        """On the CPU, in eval mode."""
        with torch.random.fork_rng(devices=[]), _WithoutInitialising():
            network = build_network(self.configuration)
        try:
            network.load_state_dict(self.checkpoint(fold)["network_weights"], assign=True)
        except RuntimeError as error:
            raise InputError(
                f"{self.checkpoint_file(fold)} does not fit plans.json. Copy both from one run."
            ) from error
        return network.eval()
