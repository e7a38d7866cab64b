"""SAM's image encoder, frozen, with two trainable adapters in each block.

Axes: B batch, H W token grid, C channels.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..kernels.attention import windowed_attention
from ..kernels.derived import Deriving
from .sam.modeling.image_encoder import Block, ImageEncoderViT, get_rel_pos

PIXELS_PER_TOKEN = 16


@dataclass(frozen=True)
class SamSize:
    width: int
    depth: int
    heads: int
    global_blocks: tuple[int, ...]
    embedding_width: int = 256
    window: int = 14


SAM_SIZES = {
    "vit_b": SamSize(768, 12, 12, (2, 5, 8, 11)),
    "vit_l": SamSize(1024, 24, 16, (5, 11, 17, 23)),
    "vit_h": SamSize(1280, 32, 16, (7, 15, 23, 31)),
    "tiny": SamSize(64, 2, 2, (1,), embedding_width=64, window=3),  # has no pretrained weights: for trying a set-up
}


class Adapter(nn.Module):
    """A residual bottleneck that starts as the identity."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(channels, width), nn.Linear(width, channels)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.up(nn.functional.gelu(self.down(x)))
        return x + change


class FastAttention(Deriving):
    """Takes over the weights of SAM's attention, and the block's windowing: (B, H, W, C) -> (B, H, W, C)."""

    def __init__(self, block: Block, grid: int) -> None:
        super().__init__()
        self.heads, self.window = block.attn.num_heads, block.window_size or grid
        self.qkv, self.proj = block.attn.qkv, block.attn.proj
        self.rel_pos_h, self.rel_pos_w = block.attn.rel_pos_h, block.attn.rel_pos_w

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x)
        padding, rows, columns = self.derived(qkv.dtype, partial(self._constants, qkv.dtype))
        projected: Tensor = self.proj(windowed_attention(qkv, padding, self.heads, rows, columns).contiguous())
        return projected

    def _constants(self, dtype: torch.dtype) -> list[Tensor]:
        offsets = [get_rel_pos(self.window, self.window, table) for table in (self.rel_pos_h, self.rel_pos_w)]
        return [tensor.to(dtype) for tensor in (self.qkv.bias, *offsets)]


class AdaptedBlock(nn.Module):
    """One of SAM's blocks, with an adapter after the attention and one after the MLP."""

    def __init__(self, block: Block, grid: int, adapter_width: int) -> None:
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = block.norm1, FastAttention(block, grid), block.norm2, block.mlp
        self.attn_adapter, self.mlp_adapter = (Adapter(block.attn.proj.out_features, adapter_width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        attended: Tensor = x + self.attn_adapter(self.attn(self.norm1(x)))
        result: Tensor = attended + self.mlp_adapter(self.mlp(self.norm2(attended)))
        return result


def adapted_encoder(size: SamSize, slice_size: int, adapter_width: int) -> nn.Module:
    """An encoder from SAM-normalised images (B, 3, slice_size, slice_size) to embeddings (B, C, H, W)."""
    encoder = ImageEncoderViT(
        img_size=slice_size,
        embed_dim=size.width,
        depth=size.depth,
        num_heads=size.heads,
        out_chans=size.embedding_width,
        norm_layer=partial(nn.LayerNorm, eps=1e-6),
        use_rel_pos=True,
        window_size=size.window,
        global_attn_indexes=size.global_blocks,
    ).requires_grad_(False)
    grid = slice_size // PIXELS_PER_TOKEN
    encoder.blocks = nn.ModuleList(AdaptedBlock(block, grid, adapter_width) for block in encoder.blocks)
    adapted: nn.Module = encoder
    return adapted
