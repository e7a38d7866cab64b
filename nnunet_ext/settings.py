"""Every setting, declared once with its default, type and range. A default of None means that the planner decides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from .errors import InputError
from .files import Json

AUTO = "auto"


class Kind(Protocol):
    def accepts(self, value: Any) -> bool: ...


@dataclass(frozen=True)
class Number:
    low: float
    high: float

    def accepts(self, value: Any) -> bool:
        return type(value) in (int, float) and self.low <= value <= self.high

    def __str__(self) -> str:
        return f"a number from {self.low:g} to {self.high:g}"


@dataclass(frozen=True)
class Integer:
    low: int
    high: int
    multiple: int = 1

    def accepts(self, value: Any) -> bool:
        return type(value) is int and self.low <= value <= self.high and value % self.multiple == 0

    def __str__(self) -> str:
        kind = "an integer" if self.multiple == 1 else f"a multiple of {self.multiple}"
        return f"{kind} from {self.low} to {self.high}"


@dataclass(frozen=True)
class Several:
    count: int
    kind: Kind

    def accepts(self, value: Any) -> bool:
        return isinstance(value, list) and len(value) == self.count and all(map(self.kind.accepts, value))

    def __str__(self) -> str:
        return f"{self.count} values with commas between, each {self.kind}"


class Choice:
    def __init__(self, *options: str) -> None:
        self.options = options

    def accepts(self, value: Any) -> bool:
        return value in self.options

    def __str__(self) -> str:
        return f"one of {', '.join(self.options)}"


class Text:
    def accepts(self, value: Any) -> bool:
        return isinstance(value, str) and value != ""

    def __str__(self) -> str:
        return "text"


@dataclass(frozen=True)
class Setting:
    default: Any
    kind: Kind
    meaning: str
    paper: Any = None
    """The default under `recipe=paper`, where that differs."""

    def parse(self, text: str) -> Any:
        """The value that a user typed, still unchecked."""
        if isinstance(self.kind, Text):
            return text
        if isinstance(self.kind, Choice):
            return text.strip().lower()
        if isinstance(self.kind, Several):
            return [_number(part) for part in text.strip("[] ").split(",")]
        return _number(text)


def _number(text: str) -> Any:
    """Or the text itself, which no numeric kind accepts."""
    try:
        number = float(text)
    except ValueError:
        return text
    return int(number) if number.is_integer() else number


_RATE, _SHARE, _STEPS, _WINDOW = Number(1e-8, 1), Number(0, 1), Integer(0, 10**8), Several(2, Number(-5000, 30000))
_BETA = Number(0.01, 0.9999)
_AVERAGED = "last share of the steps, over which the final weights are averaged"

_SHARED = {
    "recipe": Setting("default", Choice("default", "paper"), "paper: every default below becomes the paper's"),
    "epochs": Setting(None, Integer(1, 10**6), "length of training"),
    "iterations": Setting(None, Integer(1, 10**6), "steps in an epoch"),
    "seed": Setting(0, Integer(0, 2**31 - 1), "seeds the weights, sampling and augmentation"),
    "memory_gb": Setting(8, Number(0.5, 10000), "GPU memory that the planner may fill"),
    "precision": Setting("fast", Choice("fast", "float32"), "fast: bfloat16 where the hardware has it"),
    "momentum": Setting(0.99, _BETA, "Nesterov momentum, with optimizer=sgd"),
    "lr_warmup_steps": Setting(None, _STEPS, "steps over which the learning rate rises"),
    "lr_power": Setting(0.9, Number(0, 10), "exponent of the learning rate's decay"),
    "foreground_share": Setting(0.33, _SHARE, "share of each batch that is sure to hold a structure"),
    "first_axis": Setting(None, Choice("axial", "coronal", "sagittal", "thickest"), "how scans are sliced"),
    "checkpoint_minutes": Setting(5, Number(0, 1440), "time between checkpoints"),
}

SETTINGS: dict[str, dict[str, Setting]] = {
    "MoSE": {
        **_SHARED,
        "batch_size": Setting(None, Integer(1, 4096), "slices in a step, over all GPUs"),
        "optimizer": Setting("adamw", Choice("adamw", "sgd"), "the optimiser"),
        "adam_beta1": Setting(0.8, _BETA, "decay of AdamW's first moment", paper=0.9),
        "adam_beta2": Setting(0.95, _BETA, "decay of AdamW's second moment", paper=0.999),
        "averaged_share": Setting(0.3, _SHARE, _AVERAGED, paper=0),
        "learning_rate": Setting(5e-4, _RATE, "peak rate of the adapters halfway through SAM", paper=3e-3),
        "early_rate_factor": Setting(2.6, Number(0.01, 100), "rate of the first block's adapters over the last's", 1),
        "decoder_learning_rate": Setting(None, _RATE, "peak rate of SAM's decoder; 0.3 of learning_rate"),
        "expert_learning_rate": Setting(3e-3, _RATE, "peak rate of the shape experts and their gate"),
        "weight_decay": Setting(0.1, _SHARE, "weight decay"),
        "ct_window": Setting(None, _WINDOW, "lowest and highest Hounsfield value kept", paper=[-200, 400]),
        "augmentation": Setting("strong", Choice("none", "light", "strong"), "strong: imitates other sites", "light"),
        "empty_share": Setting(0.3, _SHARE, "share of a cut scan's random slices at or beyond its ends", 0),
        "strays": Setting("remove", Choice("remove", "keep"), "small pieces apart from a one-piece organ", "keep"),
        "blending": Setting(0.05, Number(0, 1), "of a one-piece organ across slices, as a share of its size", 0),
        "intensity_weight": Setting(1, Number(0, 10), "of a one-piece organ's own CT histogram in its logits", 0),
        "crop": Setting("body", Choice("body", "none"), "body: where scans are CT and no label leaves it", "none"),
        "enlarging": Setting("edges", Choice("edges", "bilinear"), "edges: masks follow the slice's", "bilinear"),
        "sam_model": Setting("vit_b", Choice("vit_b", "vit_l", "vit_h", "tiny"), "SAM's size"),
        "sam_weights": Setting("download", Text(), "download, a file or folder, or random"),
        "slice_size": Setting(None, Integer(32, 1024, 16), "side to which slices are resized", paper=384),
        "adapter_width": Setting(192, Integer(1, 2048), "width of the adapters' bottleneck", paper=4),
        "experts": Setting(1024, Integer(0, 8192), "shape experts, n; 0 leaves SAM with adapters only"),
        "top_k": Setting(None, Integer(1, 8192), "experts kept at each pixel, k; n gives the dense dictionary"),
        "dice_weight": Setting(0.8, _SHARE, "lambda: Dice's share of each segmentation loss"),
        "sliver_size": Setting(2, Number(0, 1000), "area at which Dice counts half, in a structure's mean areas", 0),
        "penalty_weight": Setting(0.01, Number(0, 100), "beta: weight of the L1 and balance terms"),
        "warmup_steps": Setting(None, _STEPS, "steps with the L1 penalty and no top-k"),
    },
    "DoDRep": {
        **_SHARED,
        "batch_size": Setting(None, Integer(1, 4096), "patches in a step, over all GPUs", paper=16),
        "optimizer": Setting("muon", Choice("muon", "adamw", "sgd"), "muon: with AdamW beside it", paper="sgd"),
        "muon_learning_rate": Setting(0.02, _RATE, "peak rate of the convolution kernels, with optimizer=muon"),
        "adam_beta1": Setting(0.9, _BETA, "decay of AdamW's first moment"),
        "adam_beta2": Setting(0.95, _BETA, "decay of AdamW's second moment"),
        "averaged_share": Setting(0, _SHARE, _AVERAGED),
        "learning_rate": Setting(None, _RATE, "peak rate; 0.01 for sgd, and else 0.003"),
        "weight_decay": Setting(3e-5, _SHARE, "weight decay"),
        "ct_window": Setting(None, _WINDOW, "lowest and highest Hounsfield value kept", paper=[-325, 325]),
        "augmentation": Setting(None, Choice("none", "shifts", "light", "strong"), "strong: nnU-Net's own", "light"),
        "absent_smoothing": Setting(2, Number(0, 1000), "of Dice in a batch without the structure, in usual sizes", 0),
        "borrowing": Setting(None, _SHARE, "largest share of patches that get empty slices of another CT scan", 0),
        "mirror": Setting(None, Choice("none", "sideways", "unsided", "all"), "axes flipped; unsided: not sideways"),
        "spacing": Setting(None, Several(3, Number(1e-4, 1000)), "in mm, first axis first", paper=[1.5, 0.8, 0.8]),
        "patch_size": Setting(None, Several(3, Integer(1, 1024)), "in voxels, first axis first", paper=[64, 192, 192]),
        "stages": Setting(5, Integer(2, 7), "most resolution stages"),
        "base_features": Setting(32, Integer(4, 256, 4), "channels at full resolution"),
        "max_features": Setting(256, Integer(4, 1024, 4), "most channels in a stage"),
        "head_width": Setting(None, Integer(2, 256), "channels of the dynamic head", paper=8),
    },
}


def parse_assignments(method: str, assignments: list[str]) -> Json:
    """Checked values from `KEY=VALUE` texts. `KEY=auto` gives None, which stands for the default."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        key = key.strip().lower()
        if not equals:
            raise InputError(f"{assignment!r} is not a setting. Write KEY=VALUE, as in epochs=5.")
        values[key] = None if text.strip().lower() == AUTO else _declaration(method, key).parse(text)
        _check(method, key, values[key])
    return values


def with_defaults(method: str, chosen: Mapping[str, Any]) -> Json:
    """Every setting of `method`: the `chosen` ones, checked, and defaults for the rest."""
    for key, value in chosen.items():
        _check(method, key, value)
    paper = chosen.get("recipe") == "paper"
    values = {key: s.paper if paper and s.paper is not None else s.default for key, s in SETTINGS[method].items()}
    values |= {key: value for key, value in chosen.items() if value is not None}
    if values["ct_window"] and values["ct_window"][0] >= values["ct_window"][1]:
        raise InputError(f"ct_window={values['ct_window']} is empty. Give the lowest value first, as in -200,400.")
    if (values.get("top_k") or 0) > (values.get("experts") or math.inf):
        raise InputError(f"top_k={values['top_k']} exceeds experts={values['experts']}. Lower top_k.")
    return values


def show(value: Any) -> str:
    """A value as a user would type it."""
    return AUTO if value is None else ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _declaration(method: str, key: str) -> Setting:
    if key not in SETTINGS[method]:
        raise InputError(f"{method} has no setting {key!r}. Its settings are: {', '.join(SETTINGS[method])}.")
    return SETTINGS[method][key]


def _check(method: str, key: str, value: Any) -> None:
    kind = _declaration(method, key).kind
    if value is not None and not kind.accepts(value):
        raise InputError(f"{key}={show(value)} is not valid. Give {kind}, or {AUTO}.")
