"""What the machine can do, and how to get the most from it."""

import ctypes
import functools
import os
import platform
import warnings

import torch

from ..errors import InputError

TUNED_CUDA_VARIABLE = "NNUNET_EXT_TUNED_CUDA"
"""Set to 1 for the Triton kernels and CUDA graphs. They are off until they have run and won on a GPU."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {name!r} cannot be used here. Choose cpu, or cuda if there is a GPU.") from error
    return device


def fast_dtype(device: torch.device) -> torch.dtype:
    """The narrowest floating-point type that `device` multiplies natively."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if device.type == "cpu" and _CPU_HAS_BFLOAT16 else torch.float32


def usable_cpus() -> int:
    """The number of CPUs that this job was given, which on a cluster is fewer than the machine has."""
    return os.process_cpu_count() or 1


@functools.cache
def reuse_freed_memory() -> None:
    """Have glibc keep freed blocks of up to 256 MB, for the rest of the process.

    By default it hands every block above 32 MB back to the system, and faulting the pages of the next activation in
    again takes as long as the convolution that fills them.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        mallopt(_M_TRIM_THRESHOLD, -1)


def use_tuned_cuda(tensor: torch.Tensor) -> bool:
    """Never under a compiler, which writes its own kernels from the torch forms."""
    return tensor.is_cuda and not torch.compiler.is_compiling() and os.environ.get(TUNED_CUDA_VARIABLE) == "1"


def use_triton(tensor: torch.Tensor) -> bool:
    return use_tuned_cuda(tensor) and _triton_works()


@functools.cache
def _triton_works() -> bool:
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's C helper, which takes a compiler and Python's headers
    except Exception as error:
        warnings.warn(f"Triton cannot run here ({error}). Using slower torch operations.", stacklevel=2)
        return False
    return torch.cuda.get_device_capability()[0] >= 8


_CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()  # CPUs with AMX have this too
