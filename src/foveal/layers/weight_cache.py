"""The weights that --quantization makes, kept on disk."""

from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class WeightCache(Protocol):
    def get(self, key: str, make: Callable[[], T], loaded: set[str], is_sparse: bool) -> T:
        """What `make` returned for this key. `loaded` gains the names of the tensors that it read."""
