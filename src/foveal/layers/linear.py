"""The linear layer, with any LoRA adapters on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from foveal.kernels.quantization.weight import Weight, fuse, select_columns, select_rows
from foveal.kernels.reference import Kernels, Matrix
from foveal.layers.shard import Share
from foveal.layers.weights import Weights

_LARGE_ROWS = 32  # A product of more rows is long enough to be worth a call to `Kernels.pace`.


class RowSelection(Protocol):
    """The rows of a checkpoint's weight that a layer holds, in the layer's order. A `Share` is the simplest kind."""

    def of(self, tensor: Tensor) -> Tensor:
        """Select from a weight's row numbers, its bias or a LoRA adapter's B matrix."""


@dataclass(frozen=True, slots=True)
class Projection:
    """One projection of a fused linear layer: its full size, and this tensor-parallel rank's part of it."""

    outputs: int
    inputs: int
    rows: RowSelection
    columns: Share


class Linear:
    def __init__(
        self, kernels: Kernels, weight: Weight | Matrix, bias: Tensor | None = None, exact: bool = False
    ) -> None:
        """An `exact` layer is never quantized. A `Matrix` is packed already, and holds its own bias."""
        self.kernels = kernels
        self.matrix = weight if isinstance(weight, Matrix) else kernels.pack(weight, bias, exact)
        self.parts: dict[str, Projection] = {}  # The checkpoint's projections that this layer fuses, by name.
        self.adapters: dict[str, tuple[Linear, Linear]] = {}  # Each LoRA adapter's A and B matrices, by name.

    @classmethod
    def load(
        cls, weights: Weights, *names: str, rows: Sequence[RowSelection] = (), columns: Share = Share()
    ) -> "Linear":
        """Load a layer. Several names are fused, with their outputs side by side. A convolution is flattened.

        Under tensor parallelism, a rank takes either a share of each weight's `rows` (column-parallel) or a share of
        the `columns` (row-parallel). In the second case the ranks' outputs are summed, so only the first rank has the
        bias.
        """
        selections = dict(zip(names, rows or [Share()] * len(names), strict=True))

        def pack() -> tuple[Matrix, list[tuple[int, int]]]:
            shapes = []
            matrices = []
            biases = []
            for name, share in selections.items():
                matrix = weights.matrix(f"{name}.weight")
                matrix = matrix.flatten(1) if isinstance(matrix, Tensor) else matrix
                outputs, inputs = matrix.shape
                shapes.append((outputs, inputs))
                matrix = select_rows(matrix, share.of(torch.arange(outputs)))
                matrices.append(weights.quantize(name, select_columns(matrix, columns.of(torch.arange(inputs)))))
                has_bias = f"{name}.bias" in weights
                biases.append(share.of(weights.stored(f"{name}.bias")) if has_bias else None)
            bias = None if columns.index else _join(biases, matrices)
            return weights.kernels.pack_parts(fuse(matrices), bias), shapes

        matrix, shapes = weights.cached(" ".join(names), pack)
        linear = cls(weights.kernels, matrix)
        for (name, share), (outputs, inputs) in zip(selections.items(), shapes, strict=True):
            linear.parts[name] = Projection(outputs, inputs, share, columns)
        return linear

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T + bias) + residual, for x of [tokens, inputs]."""
        if x.shape[0] > _LARGE_ROWS:
            self.kernels.pace()
        return self.kernels.linear(x, self.matrix, activation, residual)

    def adapted(self, x: Tensor, rows: Mapping[str, Tensor]) -> Tensor:
        """The layer's output, with each LoRA adapter's update added to the `rows` that use that adapter."""
        y = self(x)
        for name, indices in rows.items():
            if name in self.adapters:
                down, up = self.adapters[name]
                y.index_add_(0, indices, up(down(x[indices])))
        return y


def _join(biases: Sequence[Tensor | None], matrices: Sequence[Weight]) -> Tensor | None:
    """The fused matrices' biases side by side, with zeros for a matrix that has none."""
    given = next((bias for bias in biases if bias is not None), None)
    if given is None:
        return None
    return torch.cat([given.new_zeros(len(m)) if b is None else b for b, m in zip(biases, matrices, strict=True)])
