"""The CPU back end for processors with AMX, whose matrix tiles PyTorch reaches through oneDNN."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal.kernels.cpu import CpuKernels
from foveal.kernels.cpu.calls import Tape
from foveal.kernels.cpu.packing import STRIP, from_strips
from foveal.kernels.layout import AttentionMetadata
from foveal.kernels.matrix import Matrix
from foveal.kernels.reference import ACTIVATIONS, Forward

LIBRARY = "avx512bf16"
# oneDNN needs a plain copy of the weights for each product, which pays only with many rows. This bound is an estimate.
MIN_ROWS = 128
_COPIED_AT_ONCE = 2**21  # Weights. `pace` runs between the parts, and no copy is large.


def is_available() -> bool:
    """Whether the CPU has AMX for bfloat16, and the operating system lets this process use it."""
    has_tiles = torch.cpu.get_capabilities().get("amx_bf16") and torch.backends.mkldnn.is_available()
    return bool(has_tiles and torch.cpu._init_amx())


class AmxKernels(CpuKernels):
    """Gives oneDNN the products of many rows with bfloat16 weights: those of a tower, and of a long prefill."""

    def __init__(self, library: str) -> None:
        super().__init__(library, torch.bfloat16)
        self.name = "amx"
        self._has_dense_layers = False  # In the pass that is being recorded.

    def record(self, forward: Forward, groups: int, *inputs: Tensor) -> Forward:
        self._has_dense_layers = False
        replay = super().record(forward, groups, *inputs)
        if not self._has_dense_layers:
            return replay

        def run(attention: Sequence[AttentionMetadata], *given: Tensor) -> Tensor:
            return (replay if len(given[0]) < MIN_ROWS else forward)(attention, *given)

        return run

    def linear(
        self, x: Tensor, matrix: Matrix, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        is_dense = type(matrix) is Matrix
        self._has_dense_layers |= is_dense
        if len(x) < MIN_ROWS or not is_dense or isinstance(self._calls, Tape):
            return super().linear(x, matrix, activation, residual)
        out = x.new_empty(len(x), matrix.outputs)
        step = max(_COPIED_AT_ONCE // (matrix.inputs * STRIP), 1) * STRIP
        for left in range(0, matrix.outputs, step):
            self.pace()
            columns = slice(left, min(left + step, matrix.outputs))
            weight = from_strips(matrix.weight[left // STRIP : (left + step) // STRIP])[: columns.stop - left]
            y = torch.nn.functional.linear(x, weight, None if matrix.bias is None else self.cast(matrix.bias[columns]))
            out[:, columns] = ACTIVATIONS[activation](y) if activation else y
        return out if residual is None else out.add_(residual)
