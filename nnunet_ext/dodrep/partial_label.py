"""nnU-Net's own network with one sigmoid for each structure, as in MultiTalent and TAL."""

from collections.abc import Iterator, Sequence

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch import Tensor, nn

from .multitask import MultiTaskNetwork


class PartialLabelNet(MultiTaskNetwork):
    """Takes DoDRepNet's arguments. The network never sees the task, which only selects among its outputs."""

    def __init__(
        self,
        *,
        task_structures: Sequence[Sequence[int]],
        input_channels: int,
        features_per_stage: Sequence[int],
        kernel_sizes: Sequence[Sequence[int]],
        strides: Sequence[Sequence[int]],
        float32: bool = False,
    ) -> None:
        super().__init__(task_structures, float32)
        self.unet = PlainConvUNet(
            input_channels,
            len(strides),
            list(features_per_stage),
            nn.Conv3d,
            kernel_sizes,
            strides,
            n_conv_per_stage=2,
            num_classes=max(map(max, task_structures)) + 1,
            n_conv_per_stage_decoder=2,
            conv_bias=True,
            norm_op=nn.InstanceNorm3d,
            norm_op_kwargs={"affine": True},
            nonlin=nn.LeakyReLU,
            nonlin_kwargs={"inplace": True},
        )
        self.unet.apply(self.unet.initialize)
        self.unet.decoder.seg_layers[:-1].requires_grad_(False)  # deep supervision's heads

    def task_logits(self, images: Tensor, tasks: Sequence[int]) -> Iterator[Tensor]:
        dtype = self.compute_dtype(images)
        with torch.autocast(images.device.type, dtype, enabled=dtype != images.dtype, cache_enabled=False):
            logits = self.unet(images).to(images.dtype)
        for task in tasks:
            yield torch.stack([logits[:, structure] for structure in self.task_structures[task]], 1)

    def weights_for(self, structures: list[int]) -> dict[str, Tensor]:
        """The weights of a network whose outputs are `structures`."""
        return {key: value[structures] if ".seg_layers." in key else value for key, value in self.state_dict().items()}
