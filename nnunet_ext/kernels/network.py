"""The base of both networks: it puts them on the fast path, whoever calls them."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .derived import Deriving
from .hardware import fast_dtype, reuse_freed_memory, use_tuned_cuda

_CALLS_BEFORE_CAPTURE = 2  # these compile kernels and fill caches, neither of which a CUDA graph may record
_LARGEST_GRAPH_INPUT = 1 << 20  # beyond this, launches are hidden behind the work and a graph only holds memory


class TunedNetwork(Deriving):
    """Chooses its own precision, and replays repeated predictions on a GPU as CUDA graphs."""

    def __init__(self, float32: bool) -> None:
        super().__init__()
        self.float32 = float32

    def compute_dtype(self, images: Tensor) -> torch.dtype:
        """The type to run `images` in: the device's fastest, unless float32 was asked for."""
        if images.is_cpu and not torch.compiler.is_compiling():
            reuse_freed_memory()
        return images.dtype if self.float32 else fast_dtype(images.device)

    def replayed(self, key: Hashable, predict: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """`predict(images)`. Calls with the same `key` must do the same work."""
        if (
            self.training
            or torch.is_grad_enabled()
            or not use_tuned_cuda(images)
            or images.numel() > _LARGEST_GRAPH_INPUT
        ):
            return predict(images)
        pool = self.derived("graph memory", torch.cuda.graph_pool_handle)
        return self.derived((key, images.shape, self.float32), lambda: _Replay(pool))(predict, images)

    def release(self) -> None:
        """Free every fused kernel, low-precision copy and graph."""
        for module in self.modules():
            if isinstance(module, Deriving):
                module.forget()


class _Replay:
    def __init__(self, pool: torch.cuda._POOL_HANDLE) -> None:
        self.pool, self.calls = pool, 0

    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(self, predict: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        self.calls += 1
        if self.calls <= _CALLS_BEFORE_CAPTURE:
            return predict(images)
        if self.calls == _CALLS_BEFORE_CAPTURE + 1:
            self.graph, self.images = torch.cuda.CUDAGraph(), images.clone()
            # nnU-Net cuts the next tile in another thread while we record.
            with torch.cuda.graph(self.graph, self.pool, capture_error_mode="thread_local"):
                self.logits = predict(self.images)
        self.images.copy_(images)
        self.graph.replay()
        return self.logits.clone()
