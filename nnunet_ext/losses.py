"""Dice and cross-entropy on what is labelled, summed over all processes of a distributed run.

Axes: B batch, K structures of the data set, M output channels, V voxels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels.processes import global_sum

_SMOOTH = 1e-5


class SegmentationLoss(nn.Module):
    """`regions` lists the label values of each structure. Dice is pooled over the batch, for each structure.

    With `softmax`, logits have a background channel first and structure k has the value k + 1. Otherwise each channel
    is a sigmoid.

    Where a batch lacks a structure, plain Dice is 0 whatever is predicted, so inventing the structure is nearly free.
    There, Dice is smoothed by the structure's entry in `absent_smoothing`: predicting that many voxels costs a half.

    Dice's gradient grows as a structure shrinks, so a sliver of one structure can drown all others. A structure's Dice
    counts half where it fills its entry in `sliver_shares` of the batch, and less below that.
    """

    covers: Tensor
    absent_smoothing: Tensor
    sliver_shares: Tensor

    def __init__(
        self,
        regions: Sequence[Sequence[int]],
        ignore_label: int | None = None,
        *,
        softmax: bool = False,
        dice_weight: float = 1.0,
        entropy_weight: float = 1.0,
        absent_smoothing: Sequence[float] = (0,),
        sliver_shares: Sequence[float] = (0,),
    ) -> None:
        super().__init__()
        self.softmax, self.dice_weight, self.entropy_weight = softmax, dice_weight, entropy_weight
        self.ignore_label = -1 if ignore_label is None else ignore_label
        values = range(max(self.ignore_label, *map(max, regions)) + 1)
        self.register_buffer("covers", torch.tensor([[value in region for value in values] for region in regions]))
        self.register_buffer("absent_smoothing", torch.tensor(absent_smoothing, dtype=torch.float32))
        self.register_buffer("sliver_shares", torch.tensor(sliver_shares, dtype=torch.float32))

    def forward(self, logits: Tensor, labels: Tensor, structures: Tensor | None = None) -> Tensor:
        """`logits` (B, M, ...) against `labels` (B, 1, ...).

        `structures` (B, M) says which structure each channel of each sample holds, and is -1 where it holds none that
        the sample labels. By default the channels are all the structures.
        """
        logits, labels = logits.flatten(2), labels.flatten(2).long()
        structures, targets, counted = self._targets(labels, structures)
        if self.softmax:
            annotated = labels != self.ignore_label
            log_probabilities = logits.log_softmax(1)
            probabilities = log_probabilities[:, 1:].exp()
            entropy, terms = -(log_probabilities.gather(1, labels * annotated) * annotated).sum(), annotated.sum()
        else:
            probabilities = logits.sigmoid()
            entropy, terms = (
                F.binary_cross_entropy_with_logits(logits, targets, counted, reduction="sum"),
                counted.sum(),
            )
        entropy, terms = global_sum(torch.stack([entropy, terms.to(entropy.dtype)]))
        sums = [probabilities * targets, probabilities * counted, targets, counted]
        overlap, predicted, expected, voxels = global_sum(self._by_structure(sums, structures))
        smooth = _SMOOTH + self.absent_smoothing * (expected == 0)
        shortfall = 1 - (2 * overlap + smooth) / (predicted + expected + smooth)
        weights = (voxels > 0) * (expected + _SMOOTH) / (expected + _SMOOTH + self.sliver_shares * voxels)
        dice = (F.normalize(weights, p=1, dim=0) * shortfall).sum()
        loss: Tensor = self.dice_weight * dice + self.entropy_weight * entropy / terms.clamp(min=1)
        return loss

    def confusion(self, logits: Tensor, labels: Tensor, structures: Tensor | None = None) -> Tensor:
        """This process's true positives, false positives and false negatives for each structure (3, K)."""
        logits = logits.flatten(2)
        structures, targets, counted = self._targets(labels.flatten(2).long(), structures)
        found = counted * ((logits == logits.amax(1, keepdim=True))[:, 1:] if self.softmax else logits > 0)
        return self._by_structure([found * targets, found * (1 - targets), (1 - found) * targets], structures)

    def _targets(self, labels: Tensor, structures: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The structure of each channel (B, M), its mask (B, M, V), and where it counts (B, M, V)."""
        if structures is None:
            structures = torch.arange(len(self.covers), device=labels.device).expand(len(labels), -1)
        counted = (labels != self.ignore_label) & (structures >= 0)[..., None]
        targets = self.covers[structures].gather(2, labels.expand_as(counted)) & counted
        return structures.clamp(min=0), targets.float(), counted.float()

    def _by_structure(self, maps: list[Tensor], structures: Tensor) -> Tensor:
        sums = torch.stack([each.sum(2).flatten() for each in maps])
        return sums.new_zeros(len(maps), len(self.covers)).index_add(1, structures.flatten(), sums)
