"""SAM's prompt encoder and mask decoder, run on every class of every slice in one batch.

Axes: B batch, K classes, C embedding channels, H W token grid.
"""

import torch
from torch import Tensor, nn

from .encoder import PIXELS_PER_TOKEN
from .sam.modeling import MaskDecoder, PromptEncoder, TwoWayTransformer


class PromptedDecoder(nn.Module):
    """Uses SAM's single-mask output. Each class adds offsets, zero at first, to its token and to its mask filter."""

    def __init__(self, channels: int, grid: int, classes: int, prompted: bool) -> None:
        super().__init__()
        self.prompt_encoder = PromptEncoder(channels, (grid, grid), (grid * PIXELS_PER_TOKEN,) * 2, mask_in_chans=16)
        transformer = TwoWayTransformer(depth=2, embedding_dim=channels, num_heads=8, mlp_dim=8 * channels)
        self.mask_decoder = MaskDecoder(transformer_dim=channels, transformer=transformer)
        self.class_tokens = nn.Parameter(torch.zeros(classes, channels))
        self.class_filters = nn.Parameter(torch.zeros(classes, channels // 8))

        self.prompt_encoder.requires_grad_(False)
        (self.prompt_encoder.mask_downscaling if prompted else self.prompt_encoder.no_mask_embed).requires_grad_(True)
        self.mask_decoder.iou_prediction_head.requires_grad_(False)
        self.mask_decoder.output_hypernetworks_mlps[1:].requires_grad_(False)

    def forward(self, embeddings: Tensor, prompts: Tensor | None) -> Tensor:
        """Embeddings (B, C, H, W) and prompts in [0, 1] (B, K, 4H, 4W) -> mask logits (B, K, 4H, 4W)."""
        sam, batch, classes = self.mask_decoder, embeddings.shape[0], self.class_tokens.shape[0]
        if prompts is None:
            dense = self.prompt_encoder.no_mask_embed.weight[..., None, None]
        else:
            dense = self.prompt_encoder.mask_downscaling(prompts.flatten(0, 1)[:, None])
        images = (embeddings.repeat_interleave(classes, 0) + dense).contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, enabled=False):  # these are sines of large angles
            positions = self.prompt_encoder.get_dense_pe()

        tokens = torch.cat([sam.iou_token.weight, sam.mask_tokens.weight]).repeat(classes, 1, 1)
        tokens[:, 1] += self.class_tokens
        tokens, attended = sam.transformer(images, positions, tokens.repeat(batch, 1, 1))

        filters = sam.output_hypernetworks_mlps[0](tokens[:, 1]) + self.class_filters.repeat(batch, 1)
        pixels = sam.output_upscaling(attended.unflatten(1, images.shape[2:]).movedim(-1, 1))
        logits: Tensor = (pixels * filters[..., None, None]).sum(1)
        return logits.view(batch, classes, *logits.shape[1:])
