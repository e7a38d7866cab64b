"""Finding SAM's pretrained weights and loading all of them into a MoSE, whichever layout they were saved in."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import InputError
from .network import MoSE

REPOSITORIES = {"vit_b": "facebook/sam-vit-base", "vit_l": "facebook/sam-vit-large", "vit_h": "facebook/sam-vit-huge"}
_HUB_FILE = "model.safetensors"
_REMEDY = "Give a file or folder with `nnunet-ext configure DATASET 2d sam_weights=PATH`"

_FROM_HUGGING_FACE = (
    (r"^vision_encoder\.layers", "image_encoder.blocks"),
    (r"^vision_encoder", "image_encoder"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"(neck|mask_embed)\.conv1", r"\1.0"),
    (r"(neck|mask_embed)\.layer_norm1", r"\1.1"),
    (r"neck\.conv2", "neck.2"),
    (r"neck\.layer_norm2", "neck.3"),
    (r"mask_embed\.conv2", "mask_embed.3"),
    (r"mask_embed\.layer_norm2", "mask_embed.4"),
    (r"mask_embed\.conv3", "mask_embed.6"),
    (r"\.mask_embed\.", ".mask_downscaling."),
    (r"\.point_embed\.", ".point_embeddings."),
    (r"^.*shared_(image_)?embedding\..*", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"layer_norm", "norm"),
    (r"(mlps\.\d|head)\.layers\.0", r"\1.layers.1"),
    (r"proj_in", "layers.0"),
    (r"proj_out", "layers.2"),
)
_HOME_OF = {
    "image_encoder": "encoder",
    "prompt_encoder": "decoder.prompt_encoder",
    "mask_decoder": "decoder.mask_decoder",
}


def locate_weights(source: str, sam_model: str) -> Path:
    """The file that the `sam_weights` setting means. A download happens once, and then comes from the hub's cache."""
    if source == "download":
        return _download(sam_model)
    path = Path(source).expanduser()
    files = sorted(path.glob("*.safetensors")) or [
        f for f in sorted(path.glob("*")) if f.suffix in (".pth", ".pt", ".bin")
    ]
    if path.is_dir() and len(files) != 1:
        raise InputError(f"{path} holds {len(files)} weight files. Name one in the sam_weights setting.")
    if not path.exists():
        raise InputError(f"The SAM weights {path} do not exist. {_REMEDY}.")
    return files[0] if path.is_dir() else path


def _download(sam_model: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if sam_model not in REPOSITORIES:
        raise InputError(f"sam_model={sam_model} has no pretrained weights. Set sam_weights=random to go without.")
    if isinstance(cached := try_to_load_from_cache(REPOSITORIES[sam_model], _HUB_FILE), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(REPOSITORIES[sam_model], _HUB_FILE))
    except Exception as error:  # the hub and its HTTP client have many kinds
        raise InputError(
            f"SAM's weights could not be downloaded ({type(error).__name__}). Fetch {_HUB_FILE} from "
            f"https://huggingface.co/{REPOSITORIES[sam_model]} on another machine. {_REMEDY}."
        ) from error


def read_weights(file: Path) -> dict[str, Tensor]:
    """The tensors in `file` under segment-anything's names, found at any depth and behind any prefix."""
    try:
        with file.open("rb") as stream:
            is_safetensors = stream.read(9).endswith(b"{")  # the hub's cache names files by their hash
        content = load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True)
    except (RuntimeError, EOFError, KeyError, IndexError, SafetensorError, pickle.UnpicklingError) as error:
        cause = "is damaged, or holds Python objects besides tensors"
        raise InputError(f"{file} {cause}. Download it again, or save only the model's state_dict.") from error
    tensors = dict(_flattened(content, ""))
    anchor = next(filter(None, (re.fullmatch(r"(.*)(image|vision)_encoder\.pos_embed", key) for key in tensors)), None)
    if anchor is None:
        raise InputError(f"{file} holds no SAM image encoder. {_REMEDY}.")
    weights = {key.removeprefix(anchor[1]): tensor for key, tensor in tensors.items() if key.startswith(anchor[1])}
    for pattern, replacement in _FROM_HUGGING_FACE if anchor[2] == "vision" else ():
        weights = {re.sub(pattern, replacement, key): tensor for key, tensor in weights.items()}
    return {key: tensor for key, tensor in weights.items() if key.partition(".")[0] in _HOME_OF}


def _flattened(content: object, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        yield from [(f"{prefix}{key}", value)] if isinstance(value, Tensor) else _flattened(value, f"{prefix}{key}.")


def load_sam(network: MoSE, file: Path) -> None:
    """Fill every part of `network` that comes from SAM, or raise and change nothing."""
    own = network.state_dict()
    wanted = {key for key in own if key.startswith(tuple(_HOME_OF.values())) and "_adapter." not in key}
    given = {}
    for key, tensor in read_weights(file).items():
        part, _, rest = key.partition(".")
        given[f"{_HOME_OF[part]}.{rest}"] = tensor
    for key in wanted & given.keys():
        given[key] = _resized(key, given[key].float(), own[key].shape)
    if wrong := sorted(wanted ^ given.keys()) or [key for key in sorted(wanted) if given[key].shape != own[key].shape]:
        raise InputError(
            f"{file} does not fit this SAM: {len(wrong)} tensors are missing, extra or of another shape, such as "
            f"{wrong[0]}. Set sam_model to the checkpoint's size, or use a checkpoint of the unchanged architecture."
        )
    network.load_state_dict(own | given)


def _resized(key: str, table: Tensor, shape: torch.Size) -> Tensor:
    """Position tables follow the slice size."""
    if table.shape == shape or table.ndim != len(shape):
        return table
    if key.endswith("pos_embed"):
        return F.interpolate(table.movedim(-1, 1), shape[1:3], mode="bilinear", antialias=True).movedim(1, -1)
    if "rel_pos" in key:
        return F.interpolate(table.T[None], shape[0], mode="linear")[0].T
    return table
