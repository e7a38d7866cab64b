"""Forward passes and training steps against baselines.py. Needs only torch and segment-anything.

Each contestant runs in a process of its own, since ours changes how its process allocates memory.
"""

import argparse
import math
import multiprocessing
import os
import resource
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from nnunet_ext.dodrep.network import DoDRepNet
from nnunet_ext.kernels.hardware import TUNED_CUDA_VARIABLE, fast_dtype
from nnunet_ext.mose.network import MoSE

from .common import DEVICE, baselines, print_header, print_row

GPU = DEVICE.type == "cuda"


@dataclass(frozen=True)
class Job:
    method: str
    batch: int
    size: tuple[int, ...]
    training: bool = False
    experts: int = 1024

    def __str__(self) -> str:
        work = "training step" if self.training else "forward"
        return f"{self.method} {work}, {self.batch} x {'x'.join(map(str, self.size))}"


def jobs(other_sizes: bool) -> list[Job]:
    slices, patch = (16 if GPU else 2), ((64, 192, 192) if GPU else (32, 96, 96))
    usual = [
        Job("MoSE", 1, (384, 384)),
        *[Job("MoSE", slices, (384, 384))] * GPU,
        Job("MoSE", slices, (384, 384), True),
    ]
    usual += [Job("DoDRepNet", 1, patch), Job("DoDRepNet", 2, patch, True)]
    others = [Job("MoSE", 1, (192, 192)), Job("DoDRepNet", 1, (32, 48, 32)), Job("DoDRepNet", 2, (32, 48, 32), True)]
    others += [] if GPU else [Job("DoDRepNet", 1, (64, 192, 192))]
    return usual + others if other_sizes else usual


def contestant(job: Job, name: str) -> tuple[nn.Module, Callable[[], Iterable[Tensor]]]:
    """A network, and a call that gives its outputs. Ours has the shipped defaults and, for MoSE, two classes."""
    images = torch.rand(job.batch, 3 if job.method == "MoSE" else 1, *job.size, device=DEVICE)
    tasks = list(range(job.batch))
    network: Any
    if name == "stock nnU-Net":
        network = stock_network(job.size)
        return network, lambda: [network(images[:, :1])]
    if name.startswith("ours"):
        if job.method == "MoSE":
            default = partial(MoSE, classes=2, adapter_width=192, follow_edges=True)
            network = default(slice_size=job.size[0], experts=job.experts, top_k=job.experts // 2)
            return (
                network,
                lambda: network(images[:, :1], everything=True) if job.training else [network(images[:, :1])],
            )
        network = DoDRepNet(task_structures=[[2 * task, 2 * task + 1] for task in range(7)])
        return network, lambda: [network(images, tasks) if job.training else network.predict(images, [0])]
    if job.method == "MoSE":
        network = baselines().PlainMoSE(size=job.size[0])
        return network, lambda: network(images)
    network, codes = baselines().PlainDoDRepNet(), torch.eye(7, device=DEVICE)[tasks]
    return network, lambda: [network(images, codes)]


def stock_network(patch: tuple[int, ...]) -> nn.Module:
    """What nnU-Net's planner builds for an isotropic patch."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    stages, planar = min(patch).bit_length() - 2, len(patch) == 2
    widths = [min(32 << stage, 512 if planar else 320) for stage in range(stages)]
    conv, norm = (nn.Conv2d, nn.InstanceNorm2d) if planar else (nn.Conv3d, nn.InstanceNorm3d)
    strides = [1] + [2] * (stages - 1)
    network: nn.Module = PlainConvUNet(
        1, stages, widths, conv, 3, strides, 2, 3, 2, True, norm, {"affine": True}, nonlin=nn.LeakyReLU
    )
    return network


def prepare(job: Job, name: str) -> tuple[nn.Module, Callable[[], None]]:
    torch.backends.cudnn.benchmark = True
    if name == "ours, tuned CUDA":
        os.environ[TUNED_CUDA_VARIABLE] = "1"
    network, outputs = contestant(job, name)
    network.to(DEVICE).train(job.training)
    if name == "ours, float32":
        network.float32 = True  # type: ignore[assignment]
    if name.endswith("compiled"):
        network.compile()

    def work() -> None:
        network.zero_grad()
        with torch.autocast(DEVICE.type, enabled=GPU), torch.set_grad_enabled(job.training):
            loss = torch.stack([output.float().mean() for output in outputs()]).sum()
        if job.training:
            loss.backward()

    return network, work


def measure(job: Job, name: str) -> tuple[float, float, float]:
    """Seconds, peak GB, and the GFLOP of its matrix products and convolutions."""
    _, work = prepare(job, name)
    for _ in range(3 if GPU else 0):  # lets cuDNN choose its kernels, and ours record its graphs
        work()
    seconds = baselines().seconds(work, 15 if GPU else 3 if job.training or math.prod(job.size) > 1e6 else 5)
    peak = torch.cuda.max_memory_allocated() / 2**30 if GPU else resource.getrusage(0).ru_maxrss / 2**20
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.mkldnn._linear_pointwise: linear_flop})
    if not name.endswith("compiled"):
        with counter:
            work()
    return seconds, peak, counter.get_total_flops() / 1e9


def linear_flop(input_shape: torch.Size, *_: object, out_shape: torch.Size) -> int:
    return 2 * input_shape[-1] * math.prod(out_shape)


def saved_activations_gb(job: Job, name: str) -> float:
    """What a training step keeps for its backward pass, apart from the weights."""
    network, work = prepare(job, name)
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    return sum(size for pointer, size in sizes.items() if pointer not in weights) / 2**30


def ceiling_gflops(dtype: torch.dtype) -> float:
    matrix = torch.randn((8192 if GPU else 2048,) * 2, device=DEVICE).to(dtype)
    return float(2 * len(matrix) ** 3 / 1e9 / baselines().seconds(lambda: matrix @ matrix, 5))


def in_own_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the baseline and ours, at the usual sizes")
    parser.add_argument("--compile", choices=("forward", "all"), help="also under torch.compile, which takes minutes")
    options = parser.parse_args(arguments)
    names = ["plain", "ours", *(["ours, tuned CUDA"] if GPU else [] if options.quick else ["ours, float32"])]
    names += ["stock nnU-Net"] * bool(not options.quick and find_spec("dynamic_network_architectures"))
    compiled = ["plain, compiled", *["ours, compiled"] * GPU]
    ceiling = ceiling_gflops(fast_dtype(DEVICE))
    print(f"Ceiling: {ceiling:.0f} GFLOP/s in {fast_dtype(DEVICE)}, {ceiling_gflops(torch.float32):.0f} in float32")
    print_header("work", "network", "seconds", "speed-up", "peak GB", "share of ceiling")
    for job in jobs(other_sizes=not options.quick):
        results = {}
        compiling = options.compile == "all" or (options.compile and not job.training)
        for name in (names + compiled if compiling else names) if job in jobs(other_sizes=False) else names[:2]:
            seconds, peak, gflop = results[name] = in_own_process(measure, job, name)
            share = f"{gflop / seconds / ceiling:.0%}" if gflop else ""
            print_row([job, name, seconds, f"{results['plain'][0] / seconds:.1f}x", peak, share])

    print_header("MoSE training step", "experts", "GB kept for the backward pass")
    training = partial(Job, "MoSE", 16 if GPU else 2, (384, 384), True)
    for name, experts in ("plain", 1024), ("ours", 1024), ("ours", 4096):
        print_row([name, experts, in_own_process(saved_activations_gb, training(experts), name)])


if __name__ == "__main__":
    main()
