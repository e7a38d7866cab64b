"""Modules that keep what they derive from their weights, and drop it when the weights may have changed."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import torch
from torch import Tensor, nn


class Deriving(nn.Module):
    """Base for modules with fused kernels or low-precision copies. The float32 weights stay the only state."""

    _kept: dict[Hashable, Any] | None = None
    _sources: tuple[Tensor, ...] = ()
    _versions: tuple[int, ...] = ()

    def derived[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, computed once per `key` for as long as the weights stand still and need no gradient."""
        if torch.compiler.is_compiling():
            return make()
        if self._kept is None or self._versions != tuple(source._version for source in self._sources):
            self._kept, self._sources = {}, tuple(self.parameters())
            self._versions = tuple(source._version for source in self._sources)
        if torch.is_grad_enabled() and any(source.requires_grad for source in self._sources):
            return make()
        kept = self._kept
        if key not in kept:
            with torch.inference_mode(False), torch.no_grad():  # a frozen layer's copy is also used in training
                kept[key] = make()
        value: T = kept[key]
        return value

    def forget(self) -> None:
        self._kept = None

    # Version counters miss fused optimisers, replaced parameters and moves, which all pass through one of these.

    def train(self, mode: bool = True) -> Self:
        if mode or self.training:
            self.forget()
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.forget()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.forget()
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}  # type: ignore[no-untyped-call]
