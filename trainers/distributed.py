"""Running on several processes, whether nnU-Net's `-num_gpus` or `torchrun` started them."""

import atexit
import functools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nnunet_ext.kernels.hardware import usable_cpus
from nnunet_ext.kernels.processes import is_distributed

_PATIENCE = timedelta(hours=24)  # processes wait while the first preprocesses, or for each other's validation cases


def join_processes(device: torch.device) -> torch.device:
    """Join torchrun's process group, if there is one. Returns the device that is this process's own."""
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_distributed():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    if device.type == "cuda":
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", dist.get_rank())) if is_distributed() else device.index or 0
        )
        torch.cuda.set_device(device)
    wait_for_all()  # forms the patient group while all are here
    return device


def own_cpus() -> int:
    """This process's share of the CPUs that the job has on this machine."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size())) if is_distributed() else 1
    return max(1, usable_cpus() // neighbours)


@functools.cache
def _patient_group() -> Any:
    """nnU-Net's own process group gives up after ten minutes."""
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def wait_for_all() -> None:
    if is_distributed():
        dist.barrier(_patient_group())
