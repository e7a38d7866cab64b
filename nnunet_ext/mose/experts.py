"""The dictionary of shape experts, with the gate that turns SAM's embedding into their codes.

Axes: B batch, C embedding channels, H W token grid, E experts, K classes. A shape map has 4H x 4W pixels.
"""

import torch
from torch import Tensor, nn

from ..kernels.derived import Deriving
from ..kernels.gate import mix_experts


class ShapeExperts(Deriving):
    """All classes share one dictionary and one selection, so the gate's cost does not grow with their number.

    Each class adds the weighted experts up with weights of its own. With one class, those fold into the experts and
    leave the paper's equation 2.
    """

    def __init__(self, channels: int, grid: int, experts: int, top_k: int, classes: int) -> None:
        super().__init__()
        self.top_k, self.side = top_k, 4 * grid
        self.gate = nn.Sequential(
            nn.ConvTranspose2d(channels, channels // 2, 2, 2),
            nn.GELU(),
            nn.ConvTranspose2d(channels // 2, channels // 4, 2, 2),
            nn.GELU(),
        )
        self.to_codes = nn.Linear(channels // 4, experts)
        self.dictionary = nn.Parameter(0.02 * torch.randn(self.side**2, experts))
        self.class_weights = nn.Parameter(torch.randn(classes, experts).sign())  # random signs keep classes apart

    def forward(self, embeddings: Tensor, dense: bool) -> tuple[Tensor, Tensor]:
        """Embeddings (B, C, H, W) -> shape logits (B, K, 4H, 4W), and each expert's summed absolute code (E,)."""
        features = self.gate(embeddings).flatten(2).mT
        dictionary = self.derived(features.dtype, lambda: self.dictionary.to(features.dtype))
        top_k = self.to_codes.out_features if dense else self.top_k
        weight, bias = self.to_codes.weight, self.to_codes.bias
        shapes, usage = mix_experts(features, weight, bias, dictionary, self.class_weights, top_k)
        return shapes.mT.unflatten(2, (self.side, self.side)), usage
