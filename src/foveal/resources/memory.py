"""Measuring the memory that a computation takes."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class PeakMemory(TorchFunctionMode):
    """A context manager that tracks the current and peak bytes of the tensors created inside it, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.alive = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        storage = _storage(result)
        if storage is not None and not any(_storage(arg) is storage for arg in args):
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


def _storage(value: Any) -> torch.UntypedStorage | None:
    try:
        return value.untyped_storage() if isinstance(value, torch.Tensor) else None
    except NotImplementedError:  # A tensor has no storage inside vmap, with which transformers builds some masks.
        return None
