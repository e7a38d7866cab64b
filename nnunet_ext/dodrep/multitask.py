"""How a network for partial labels is called, whatever is inside it.

Axes: B batch, C image channels, D H W space, K structures of all tasks, M structures of one task.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.network import TunedNetwork


class MultiTaskNetwork(TunedNetwork):
    """`task_structures` lists, for each task, the output channels of the structures that it labels."""

    def __init__(self, task_structures: Sequence[Sequence[int]], float32: bool) -> None:
        super().__init__(float32)
        self.task_structures = [list(structures) for structures in task_structures]

    def task_logits(self, images: Tensor, tasks: Sequence[int]) -> Iterator[Tensor]:
        """For each of `tasks`, the float32 logits (B, M, D, H, W) of its structures."""
        raise NotImplementedError

    def forward(self, images: Tensor, tasks: Sequence[int] | None = None) -> Tensor:
        """Images (B, C, D, H, W) -> logits, each to be read through a sigmoid.

        Without `tasks`, those of every structure (B, K, D, H, W). With a task for each sample, those of that task's
        structures, in its order, padded with zeros to the longest list (B, M, D, H, W).
        """
        if tasks is None:
            return self.predict(images, range(len(self.task_structures)))
        longest, logits = max(map(len, self.task_structures)), dict[int, Tensor]()
        with torch.autocast(images.device.type, enabled=False):
            for task in dict.fromkeys(tasks):
                samples = [sample for sample, own in enumerate(tasks) if own == task]
                (group,) = self.task_logits(torch.stack([images[sample] for sample in samples]), [task])
                logits.update(zip(samples, F.pad(group, (0,) * 7 + (longest - group.shape[1],))))
        return torch.stack([logits[sample] for sample in range(len(tasks))])

    def predict(self, images: Tensor, tasks: Sequence[int]) -> Tensor:
        """The logits of the structures that `tasks` label, in rising order. One that several label gets their mean."""
        with torch.autocast(images.device.type, enabled=False):  # nnU-Net's predictor would impose float16
            return self.replayed(tuple(tasks), partial(self._predict, tasks=tasks), images)

    def _predict(self, images: Tensor, tasks: Sequence[int]) -> Tensor:
        opinions: dict[int, list[Tensor]] = {}
        for task, logits in zip(tasks, self.task_logits(images, tasks)):
            for structure, own in zip(self.task_structures[task], logits.unbind(1)):
                opinions.setdefault(structure, []).append(own)
        ordered = (opinions[structure] for structure in sorted(opinions))
        return torch.stack([each[0] if len(each) == 1 else torch.stack(each).mean(0) for each in ordered], 1)
