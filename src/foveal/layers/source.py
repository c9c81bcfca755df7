"""Where a checkpoint's tensor is stored, and how to read it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from foveal.checkpoint.safetensors_header import TensorEntry
from foveal.kernels.quantization.weight import Weight


class Reader(Protocol):
    """Reads a tensor that is not one plain safetensors entry, in transformers' layout and on the CPU."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def is_quantized(self) -> bool: ...

    def read(self, index: int | None = None) -> Weight:
        """The tensor or, of a stack of experts' matrices, only the one at `index`. Only a matrix may be quantized."""


@dataclass(frozen=True, slots=True)
class Source:
    path: Path
    name: str
    # The head size, if the checkpoint's RoPE pairs adjacent features and not a head's two halves. Otherwise 0.
    interleaved_head: int = 0
    entry: TensorEntry | None = None  # Its dtype and shape, if it comes from a checkpoint's outline and has no values.
    reader: Reader | None = None
