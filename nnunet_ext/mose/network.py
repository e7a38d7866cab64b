"""MoSE: the encoder, the shape experts and the decoder, joined.

Axes: B batch, C image channels, S slice side, K classes, E experts.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.linear import prepare_linears
from ..kernels.network import TunedNetwork
from .decoder import PromptedDecoder
from .encoder import PIXELS_PER_TOKEN, SAM_SIZES, adapted_encoder
from .enlarging import enlarged, enlarged_along_edges
from .experts import ShapeExperts

_SAM_MEAN, _SAM_DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # of images from 0 to 255


class MoSEOutput(NamedTuple):
    masks: Tensor
    """SAM's logits (B, K, S, S)."""
    shapes: Tensor | None
    """The shape map's logits (B, K, S, S)."""
    usage: Tensor | None
    """Each expert's absolute code, summed over slices and averaged over pixels (E,)."""


class MoSE(TunedNetwork):
    """With `experts=0` this is the paper's baseline, SAM with adapters only.

    With `background=True`, logits gain a first channel of zeros, for a softmax over exclusive classes. With
    `follow_edges=True`, SAM's masks are enlarged along the slice's edges.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        *,
        input_channels: int = 1,
        classes: int = 1,
        background: bool = False,
        sam_model: str = "vit_b",
        slice_size: int = 384,
        adapter_width: int = 4,
        experts: int = 1024,
        top_k: int = 512,
        follow_edges: bool = False,
        float32: bool = False,
    ) -> None:
        super().__init__(float32)
        size, grid = SAM_SIZES[sam_model], slice_size // PIXELS_PER_TOKEN
        self.background = background
        self.to_rgb = nn.Identity() if input_channels in (1, 3) else _channel_mixer(input_channels)
        self.encoder = adapted_encoder(size, slice_size, adapter_width)
        self.experts = ShapeExperts(size.embedding_width, grid, experts, top_k, classes) if experts else None
        self.decoder = PromptedDecoder(size.embedding_width, grid, classes, prompted=experts > 0)
        self.edge_strength = nn.Parameter(torch.ones(classes)) if follow_edges else None
        self.register_buffer("mean", torch.tensor(_SAM_MEAN)[:, None, None] / 255)
        self.register_buffer("deviation", torch.tensor(_SAM_DEVIATION)[:, None, None] / 255)
        prepare_linears(self)

    def forward(self, images: Tensor, *, everything: bool = False, dense: bool = False) -> Tensor | MoSEOutput:
        """Slices in [0, 1] (B, C, S, S) -> SAM's logits, or with `everything`, all that training needs.

        `dense` keeps every code, as the warm-up does.
        """
        if everything:
            masks, shapes, usage = self._run(images, dense)
            shapes = None if shapes is None else self._with_background(enlarged(shapes))
            return MoSEOutput(self._with_background(masks), shapes, usage)
        return self.replayed(dense, lambda slices: self._with_background(self._run(slices, dense)[0]), images)

    def predict(self, images: Tensor, shape_map: bool = False) -> Tensor:
        """SAM's logits without a background channel (B, K, S, S). With `shape_map`, that map's K channels follow."""

        def logits(slices: Tensor) -> Tensor:
            masks, shapes, _ = self._run(slices, dense=False)
            return torch.cat([masks, enlarged(shapes)], 1) if shape_map and shapes is not None else masks

        return self.replayed(("predict", shape_map), logits, images)

    def _run(self, images: Tensor, dense: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """SAM's logits, and with experts, the shape map's at a quarter of that size and the experts' usage."""
        dtype, shapes, usage = self.compute_dtype(images), None, None
        with torch.autocast(images.device.type, dtype, enabled=dtype != images.dtype, cache_enabled=False):
            embeddings = self.encoder((self.to_rgb(images) - self.mean) / self.deviation)
            if self.experts is not None:
                shapes, usage = self.experts(embeddings, dense)
                usage = usage / self.experts.side**2
            masks = self.decoder(embeddings, None if shapes is None else shapes.sigmoid())
        if self.edge_strength is None:
            return enlarged(masks), shapes, usage
        return enlarged_along_edges(masks, images.mean(1, keepdim=True), self.edge_strength), shapes, usage

    def _with_background(self, logits: Tensor) -> Tensor:
        return F.pad(logits, (0, 0, 0, 0, 1, 0)) if self.background else logits


def _channel_mixer(channels: int) -> nn.Module:
    """A trainable map to SAM's three colours, which starts by dealing the channels out in turn."""
    turns = torch.arange(max(3, channels))
    shares = torch.zeros(3, channels).index_put_((turns % 3, turns % channels), torch.tensor(1.0))
    mixer = nn.Conv2d(channels, 3, 1, bias=False)
    mixer.weight = nn.Parameter((shares / shares.sum(1, keepdim=True))[..., None, None])
    return mixer
