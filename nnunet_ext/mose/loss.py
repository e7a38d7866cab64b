"""MoSE's objective: the paper's equations 5 to 10."""

import torch
from torch import Tensor

from ..kernels.processes import global_sum
from ..losses import SegmentationLoss
from .network import MoSEOutput


def mose_loss(
    output: MoSEOutput, labels: Tensor, segmentation: SegmentationLoss, penalty_weight: float, warming_up: bool
) -> Tensor:
    """Both segmentation losses, with the L1 penalty during warm-up and the balance term after it."""
    loss: Tensor = segmentation(output.masks, labels)
    if output.shapes is None or output.usage is None:
        return loss
    usage = global_sum(output.usage) / global_sum(torch.full_like(loss, len(labels)))
    penalty = usage.mean() if warming_up else usage.var(correction=0) / (usage.mean() ** 2 + 1e-12)
    shape_loss: Tensor = segmentation(output.shapes, labels)
    return loss + shape_loss + penalty_weight * penalty
