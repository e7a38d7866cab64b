"""nnU-Net label managers for networks with one sigmoid for each structure."""

from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor

from ..files import Json
from .assembly import label_map
from .geometry import Array
from .tasks import has_regions, label_entries, structures_of


class SigmoidLabelManager(LabelManager):
    """To nnU-Net, every structure is a region.

    Probabilities have the channels that a stock model's would, so that the two can be ensembled: without real regions,
    a background channel comes first and all sum to one.
    """

    def __init__(self, label_dict: Json, regions_class_order: list[int] | None, **kwargs: Any) -> None:
        self.structures = structures_of(label_dict, regions_class_order)
        self.with_background = not has_regions(label_dict)
        order = [structure.value for structure in self.structures]
        super().__init__(label_entries(self.structures, label_dict.get("ignore"))["labels"], order, **kwargs)
        self._has_regions = True
        self._regions = self._get_regions()

    def apply_inference_nonlin(self, logits: Array | Tensor) -> Tensor:
        probabilities = torch.as_tensor(logits).float().sigmoid()
        if not self.with_background:
            return probabilities
        probabilities = torch.cat([1 - probabilities.amax(0, keepdim=True), probabilities])
        return probabilities.div_(probabilities.sum(0))

    def convert_logits_to_segmentation(self, predicted_logits: Array | Tensor) -> Array | Tensor:
        labels = label_map(torch.as_tensor(predicted_logits), self.structures)
        return labels.numpy() if isinstance(predicted_logits, np.ndarray) else labels

    def convert_probabilities_to_segmentation(self, predicted_probabilities: Array | Tensor) -> Array | Tensor:
        found, expected = len(predicted_probabilities), len(self.structures) + self.with_background
        if found != expected:
            raise ValueError(f"Got {found} probability channels, not {expected}. Ensemble models of one data set only.")
        threshold = predicted_probabilities[0] if self.with_background else 0.5
        return self.convert_logits_to_segmentation(predicted_probabilities[int(self.with_background) :] - threshold)

    def revert_cropping_on_probabilities(self, predicted_probabilities: Any, bbox: Any, original_shape: Any) -> Any:
        probabilities = super().revert_cropping_on_probabilities(predicted_probabilities, bbox, original_shape)
        if self.with_background:
            probabilities[0] = 1 - probabilities[1:].sum(0)
        return probabilities


class MergedLabelManager(SigmoidLabelManager):
    """Keeps nnU-Net's scoring and post-processing right when each reference holds only one task's structures."""

    @property
    def foreground_regions(self) -> list[int]:
        """What nnU-Net scores: each structure's own value, which occurs only in cases that label it.

        A whole liver would also be scored in the cases that label nothing but the vessels inside it.
        """
        return list(dict.fromkeys(structure.value for structure in self.structures))

    @property
    def foreground_labels(self) -> list[int]:
        """What nnU-Net may reduce to its largest component: nothing.

        That helps on one task's masks, on which it is tried, and deletes all organs but one from a real prediction.
        """
        return []

    @property
    def num_segmentation_heads(self) -> int:
        return len(self.structures)
