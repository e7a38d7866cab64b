"""3D convolution with "same" padding, on channels-last tensors.

Axes: B batch, I input channels, O output channels, D H W space, d h w kernel extent, P planes.

On a CPU, large convolutions run in the frequency domain along D. With N >= D + d // 2 even, the angles
t_k = 2 pi (k + 1/2) / N for k < N / 2, and f_m = 2 pi m / 3 for m < 3,

    sum over k, m of cos(t_k a + f_m) cos(t_k b + f_m) cos(t_k c + f_m) = 3 N / 8 if a + b + c = 0, and else 0.

Taking a = input depth, b = -tap offset and c = -output depth turns the 3D convolution into P = 3 N / 2 separate 2D
ones between three cosine transforms: 1.6 multiplications per voxel along D where a 5x5x5 kernel takes 5.
"""

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_SMALLEST_PLANE = 140  # in smaller planes, loading the P kernels costs more than the multiplications saved
_LEAST_PLANE_WORK = 8_000_000  # with fewer multiplications in a plane, the P calls do


def prepare_kernel(kernel: Tensor, x: Tensor, stride: Sequence[int]) -> Tensor | tuple[Tensor, ...]:
    """Put `kernel` (O, d, h, w, I) in the form in which `convolve` is fastest on inputs shaped like `x`."""
    kernel = _within_reach(kernel.to(x.dtype), x.shape[2:])
    taps, depth, pixels = kernel.shape[1], x.shape[2], x.shape[3] * x.shape[4]
    spectral = x.is_cpu and not torch.compiler.is_compiling() and max(stride) == 1 and taps == 5
    shallow = depth < taps and not kernel.requires_grad  # few planes, which pay only if their kernels are kept
    worthwhile = pixels * kernel[:, 0].numel() >= _LEAST_PLANE_WORK and (shallow or pixels >= _SMALLEST_PLANE)
    if not (spectral and worthwhile):
        return kernel.movedim(-1, 1)
    by_tap = kernel.transpose(0, 1)
    planes = _cosine_transforms(depth, taps, x.dtype)[1] @ by_tap.flatten(1)
    return planes.view(-1, *by_tap.shape[1:]).movedim(-1, 2).unbind()


def convolve(x: Tensor, kernel: Tensor | tuple[Tensor, ...], stride: Sequence[int]) -> Tensor:
    """Convolve `x` (B, I, D, H, W) with a kernel from `prepare_kernel` into (B, O, D, H, W) / stride."""
    if isinstance(kernel, Tensor):
        x, padding = _pad_if_short(x, kernel)
        return F.conv3d(x, kernel, None, tuple(stride), padding).contiguous(memory_format=torch.channels_last_3d)
    batch, channels, depth, height, width = x.shape
    forward, _, inverse = _cosine_transforms(depth, 5, x.dtype)
    # Flat in between, so that a batch of one keeps the strides by which torch recognises channels-last.
    planes = forward @ x.movedim(1, -1).flatten(2).transpose(0, 1).flatten(1)
    products = []
    for plane, plane_kernel in zip(planes.view(-1, batch, height, width, channels).unbind(), kernel):
        plane, padding = _pad_if_short(plane.movedim(-1, 1), plane_kernel)
        products.append(F.conv2d(plane, plane_kernel, padding=padding).movedim(1, -1))
    y = (inverse @ torch.stack(products).flatten(1)).view(depth, batch, -1).transpose(0, 1)
    return y.contiguous().view(batch, depth, height, width, -1).movedim(-1, 1)


def _within_reach(kernel: Tensor, sides: Sequence[int]) -> Tensor:
    """Without the outer taps that meet nothing but padding in an input with these `sides`."""
    for axis, side in enumerate(sides, 1):
        if (unused := kernel.shape[axis] // 2 - (side - 1)) > 0:
            kernel = kernel.narrow(axis, unused, 2 * side - 1)
    return kernel.contiguous()


def _pad_if_short(x: Tensor, kernel: Tensor) -> tuple[Tensor, list[int]]:
    """`x` and the padding still to be applied.

    oneDNN's bfloat16 weight gradient is wrong when it pads a side that is shorter than the kernel.
    """
    padding = [extent // 2 for extent in kernel.shape[2:]]
    if x.is_cpu and kernel.requires_grad and any(side < extent for side, extent in zip(x.shape[2:], kernel.shape[2:])):
        return F.pad(x, [amount for amount in reversed(padding) for _ in range(2)]), [0] * len(padding)
    return x, padding


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _cosine_transforms(depth: int, taps: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices for the input (P, D), the kernel (P, d) and the output (D, P)."""
    frequencies = math.ceil((depth + taps // 2) / 2)
    angles = math.pi * (torch.arange(frequencies, dtype=torch.float64) + 0.5) / frequencies
    phases = 2 * math.pi * torch.arange(3, dtype=torch.float64) / 3

    def cosines(positions: Tensor) -> Tensor:
        return torch.cos(angles[:, None, None] * positions + phases[:, None]).flatten(0, 1)

    depths, offsets = torch.arange(depth), torch.arange(taps) - taps // 2
    forward, kernel, inverse = cosines(depths), cosines(-offsets) * 4 / (3 * frequencies), cosines(-depths).T
    return forward.to(dtype), kernel.to(dtype), inverse.contiguous().to(dtype)
