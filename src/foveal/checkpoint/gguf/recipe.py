"""How one of transformers' tensors is made from the tensors of a GGUF file."""

from dataclasses import dataclass
from typing import Literal

from foveal.checkpoint.gguf.header import StoredTensor
from foveal.checkpoint.safetensors_header import TensorEntry


@dataclass(frozen=True, slots=True)
class Swap:
    """A reordering of an axis: from `start` on, it is viewed as [outer, first, second, inner], and those two swap."""

    first: int
    second: int
    inner: int = 1
    start: int = 0


@dataclass(frozen=True, slots=True)
class Recipe:
    """Each part is viewed as a matrix with its own first axis. The steps then follow in the order of these fields."""

    parts: tuple[StoredTensor, ...]
    shape: tuple[int, ...]  # Of the result.
    is_stack: bool = False  # Whether the first axis is the expert. The steps then apply to each expert's matrix.
    side_by_side: bool = False  # Whether the parts' columns are concatenated, and not their rows.
    zero_rows: int = 0  # Added to the last part.
    rows: Swap | None = None
    columns: Swap | None = None
    # What the converter computed from each value, and has to be undone.
    stored_as: Literal["x", "x + 1", "-exp(x)", "softplus(x)"] = "x"

    @classmethod
    def of(cls, tensor: StoredTensor) -> "Recipe":
        return cls((tensor,), tensor.shape)

    @property
    def entry(self) -> TensorEntry:
        """The offsets span as many bytes as all the parts have, though those need not be adjacent."""
        first = self.parts[0]
        size = sum(part.size for part in self.parts)
        return TensorEntry(dtype=first.type, shape=list(self.shape), data_offsets=[first.offset, first.offset + size])
