"""A linear layer's parameters, once a back end has packed them."""

from dataclasses import dataclass

from torch import Tensor

from foveal.kernels.quantization.compact import CompactWeight


@dataclass(frozen=True, slots=True)
class Matrix:
    """Only the back end that packed `weight` knows its layout."""

    weight: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int


@dataclass(frozen=True, slots=True)
class CompactMatrix(Matrix):
    """A quantized matrix that is dequantized at each use. `weight` is its codes."""

    compact: CompactWeight


@dataclass(frozen=True, slots=True)
class CompositeMatrix(Matrix):
    """Matrices that share no tensor: the parts of a fused layer, or a stack of experts. `weight` is empty."""

    parts: tuple[Matrix, ...]
