"""The small layers that Gemma 4's towers share."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal.layers.linear import Linear, RowSelection
from foveal.layers.shard import Share
from foveal.layers.weights import Weights


@dataclass(frozen=True, slots=True)
class _HeadOrder:
    order: Tensor  # A permutation of each head's features.

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, len(self.order)))[:, self.order].flatten(0, 1)


class ClippedLinear:
    """Linear layers on one input, with their outputs side by side.

    If `clipped`, each has the bounds that it was trained with, to which its input and its output are clamped.
    """

    def __init__(self, weights: Weights, clipped: bool, *names: str, orders: Mapping[str, Tensor] = {}) -> None:
        """`orders` has a permutation of each head's output features, for the layers that need one."""

        def bounds(name: str, side: str) -> tuple[float, float]:
            low, high = (weights.stored(f"{name}.{side}_{end}").item() for end in ("min", "max"))
            return low, high

        input_bounds = [bounds(name, "input") if clipped else None for name in names]

        def load(*fused: str) -> Linear:
            rows: list[RowSelection] = [_HeadOrder(orders[name]) if name in orders else Share() for name in fused]
            return Linear.load(weights, *(f"{name}.linear" for name in fused), rows=rows)

        if len(set(input_bounds)) == 1:  # Then one product serves them all.
            self._parts = [(input_bounds[0], load(*names))]
        else:
            self._parts = [(x, load(name)) for x, name in zip(input_bounds, names, strict=True)]
        self._output_bounds: tuple[Tensor, ...] = ()  # The lowest and the highest value of each column.
        if clipped:
            widths = torch.tensor([weights.shape(f"{name}.linear.weight")[0] for name in names])
            by_column = torch.tensor([bounds(name, "output") for name in names]).T.repeat_interleave(widths, 1)
            self._output_bounds = weights.kernels.cast(by_column).unbind()

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [linear(x.clamp(*bounds) if bounds else x) for bounds, linear in self._parts]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return y.clamp_(*self._output_bounds) if self._output_bounds else y


class Projector:
    """From a tower's output to the decoder's embeddings: an RMS norm with no weight, and a linear layer."""

    def __init__(self, weights: Weights, eps: float) -> None:
        self._kernels = weights.kernels
        self._eps = eps
        self._linear = Linear.load(weights, "embedding_projection")
        self._ones = self._kernels.cast(torch.ones(self._linear.matrix.inputs))
        self.embedding_shape = (1, self._linear.matrix.outputs)

    def __call__(self, x: Tensor) -> Tensor:
        """From [tokens, width] to [tokens, 1, hidden]."""
        return self._linear(self._kernels.rms_norm(x, self._ones, self._eps))[:, None]
