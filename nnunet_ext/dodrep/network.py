"""DoDRepNet: a U-Net whose kernels and head follow the task."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..kernels.upsampling import upsample
from .blocks import ConvFactory, NormReLU, ResidualBlock
from .convolutions import MoDEConv, PlainConv, StemConv
from .head import DynamicHead
from .multitask import MultiTaskNetwork


class DoDRepNet(MultiTaskNetwork):
    """The defaults are the paper's topology. With `experts=False` this is DoDNet, whose task enters only at the head.

    `own_ranks` has an entry for each task that was added after training: the rank of the experts that are its own.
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
        own_ranks: Sequence[int] = (),
        float32: bool = False,
    ) -> None:
        super().__init__(task_structures, float32)
        if not len(features_per_stage) == len(kernel_sizes) == len(strides):
            raise ValueError("features_per_stage, kernel_sizes and strides need one entry for each stage.")
        self.shares_trunk = not experts
        mode = partial(MoDEConv, tasks=len(task_structures), own_ranks=own_ranks)
        conv: ConvFactory = mode if experts else PlainConv
        widths, bottleneck = list(features_per_stage), features_per_stage[-1]

        self.stem = StemConv(input_channels, widths[0], kernel_sizes[0])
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

    def task_logits(self, images: Tensor, tasks: Sequence[int]) -> Iterator[Tensor]:
        trunk = None
        for task in tasks:
            if trunk is None or not self.shares_trunk:
                trunk = self._trunk(images, task)
            yield self.head(*trunk, task)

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
