"""DoDRepNet: a U-Net whose kernels and head follow the task.

Axes: B batch, C image channels, D H W space, K structures of all tasks, M structures of one task.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.network import TunedNetwork
from ..kernels.upsampling import upsample
from .blocks import ConvFactory, NormReLU, ResidualBlock
from .convolutions import MoDEConv, PlainConv
from .head import DynamicHead


class DoDRepNet(TunedNetwork):
    """`task_structures` lists, for each task, the output channels of the structures that it labels.

    The defaults are the paper's topology. With `experts=False` this is DoDNet, whose task enters only at the head.
    """

    def __init__(
        self,
        *,
        task_structures: Sequence[Sequence[int]],
        input_channels: int = 1,
        features_per_stage: Sequence[int] = (32, 64, 128, 256, 256),
        kernel_sizes: Sequence[Sequence[int]] = ((3, 3, 3),) * 5,
        strides: Sequence[Sequence[int]] = ((1, 1, 1), *((2, 2, 2),) * 4),
        head_width: int = 8,
        experts: bool = True,
        float32: bool = False,
    ) -> None:
        super().__init__(float32)
        if not len(features_per_stage) == len(kernel_sizes) == len(strides):
            raise ValueError("features_per_stage, kernel_sizes and strides need one entry for each stage.")
        self.task_structures = [list(structures) for structures in task_structures]
        self.shares_trunk = not experts
        conv: ConvFactory = partial(MoDEConv, tasks=len(task_structures)) if experts else PlainConv
        widths, bottleneck = list(features_per_stage), features_per_stage[-1]

        self.stem = PlainConv(input_channels, widths[0], kernel_sizes[0])
        self.down = nn.ModuleList(
            ResidualBlock(widths[stage - 1], widths[stage], kernel_sizes[stage], PlainConv, strides[stage])
            for stage in range(1, len(widths))
        )
        self.encode = nn.ModuleList(ResidualBlock(w, w, extent, conv) for w, extent in zip(widths, kernel_sizes))
        self.fuse_norm = NormReLU(bottleneck)
        self.fuse = PlainConv(bottleneck, widths[-2], (1, 1, 1))
        self.decode = nn.ModuleList(
            ResidualBlock(widths[stage], widths[max(stage - 1, 0)], kernel_sizes[stage], conv)
            for stage in reversed(range(len(widths) - 1))
        )
        self.head = DynamicHead(widths[-2], widths[0], head_width, [len(s) for s in task_structures])

    def forward(self, images: Tensor, tasks: Sequence[int] | None = None) -> Tensor:
        """Images (B, C, D, H, W) -> logits, each to be read through a sigmoid.

        Without `tasks`, those of every structure (B, K, D, H, W). With a task for each sample, those of that task's
        structures, in its order, padded with zeros to the longest list (B, M, D, H, W).
        """
        if tasks is None:
            return self.predict(images, range(len(self.task_structures)))
        with torch.autocast(images.device.type, enabled=False):  # nnU-Net would impose float16
            return self._own_tasks(images, tasks)

    def _own_tasks(self, images: Tensor, tasks: Sequence[int]) -> Tensor:
        longest = max(map(len, self.task_structures))
        logits: dict[int, Tensor] = {}
        for task in dict.fromkeys(tasks):
            samples = [sample for sample, own in enumerate(tasks) if own == task]
            own = self.head(*self._trunk(torch.stack([images[sample] for sample in samples]), task), task)
            logits.update(zip(samples, F.pad(own, (0,) * 7 + (longest - own.shape[1],))))
        return torch.stack([logits[sample] for sample in range(len(tasks))])

    def structures_of(self, tasks: Sequence[int]) -> list[int]:
        """The structures that any of `tasks` labels, in rising order."""
        return sorted({structure for task in tasks for structure in self.task_structures[task]})

    def predict(self, images: Tensor, tasks: Sequence[int]) -> Tensor:
        """The logits of `structures_of(tasks)`. A structure that several tasks label gets their mean."""
        with torch.autocast(images.device.type, enabled=False):
            return self.replayed(tuple(tasks), partial(self._predict, tasks=tasks), images)

    def _predict(self, images: Tensor, tasks: Sequence[int]) -> Tensor:
        opinions: dict[int, list[Tensor]] = {structure: [] for structure in self.structures_of(tasks)}
        trunk = None
        for task in tasks:
            if trunk is None or not self.shares_trunk:
                trunk = self._trunk(images, task)
            for structure, logits in zip(self.task_structures[task], self.head(*trunk, task).unbind(1)):
                opinions[structure].append(logits)
        return torch.stack([each[0] if len(each) == 1 else torch.stack(each).mean(0) for each in opinions.values()], 1)

    def _trunk(self, images: Tensor, task: int) -> tuple[Tensor, Tensor]:
        x = images.to(self.compute_dtype(images), memory_format=torch.channels_last_3d)
        skips = [self.encode[0](self.stem(x, task), task)]
        for stage, down in enumerate(self.down, 1):
            skips.append(self.encode[stage](down(skips[-1], task), task))
        x = bottleneck = self.fuse(self.fuse_norm(skips.pop()), task)
        for decode in self.decode:
            x = decode(upsample(x, skips[-1].shape[2:]) + skips.pop(), task)
        return self.head.summarise(bottleneck, x)


def feature_map_size(patch: Sequence[int], features_per_stage: Sequence[int], strides: Sequence[Sequence[int]]) -> int:
    """The activations that training keeps for one patch, which is the planner's measure of memory."""
    voxels, total = math.prod(patch), 0
    for stage, (width, stride) in enumerate(zip(features_per_stage, strides)):
        voxels //= math.prod(stride)
        total += voxels * width * (12 if stage else 10)  # four maps a block; the top has two blocks and the head
    return total
