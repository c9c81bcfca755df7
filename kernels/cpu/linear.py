"""The compiled CPU kernels that read weights: linear layers and experts."""

import torch
from torch import Tensor

from foveal.kernels.cpu.calls import EagerCalls, Library, Tape
from foveal.kernels.cpu.memory import empty_in_huge_pages
from foveal.kernels.cpu.packing import GROUP, to_groups, to_strips
from foveal.kernels.quantization.weight import Weight, dense
from foveal.kernels.reference import Kernels, Matrix, Routing

ACTIVATION_CODES = {None: 0, "silu": 1, "gelu": 2, "gelu_pytorch_tanh": 3, "quick_gelu": 4}
_LINEARS = {
    dtype: f"linear_{str(dtype).removeprefix('torch.')}"
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
}
_MULTIPLY_ADDS_PER_CALL = 2**31  # Multiply-adds for each thread between two calls to `pace`: under a tenth of a second.
_ROW_STEP = 96  # A long operation is split at multiples of this many rows.


class LinearKernels(Kernels):
    keeps_16_bits = True

    def __init__(self, name: str, library: str, dtype: torch.dtype, quantization: str | None) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name = name
        self.quantization = quantization
        self._calls: EagerCalls | Tape = EagerCalls(Library(library, self.dtype_name))

    def pack(self, weight: Weight, bias: Tensor | None, exact: bool = False) -> Matrix:
        """Pack a weight into strips. A 16-bit weight stays in 16 bits, since the kernel widens it without loss."""
        weight = dense(weight)
        outputs, inputs = weight.shape
        if self.quantization and not exact:
            weight = to_groups(weight)
        elif inputs % 2 == 0 and torch.bfloat16 in (weight.dtype, self.dtype):
            weight = weight.bfloat16()
        elif self.dtype == torch.float32:
            weight = weight if weight.dtype == torch.float16 else weight.float()
        else:
            raise ValueError(f"bfloat16 needs an even number of inputs, not {inputs}")
        return Matrix(to_strips(weight), None if bias is None else bias.to(torch.float32, copy=True), inputs, outputs)

    def _empty_stack(self, weight: Tensor, count: int) -> Tensor:
        return empty_in_huge_pages(weight, count, *weight.shape)

    def linear(
        self, x: Tensor, matrix: Matrix, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        rows, depth = x.shape
        weight = matrix.weight
        out = self._calls.empty(self.dtype, rows, matrix.outputs)
        if depth != matrix.inputs or (residual is not None and residual.shape != out.shape):
            raise ValueError("The shapes of a linear layer's arguments do not match")
        residual = residual if residual is None else residual.contiguous()
        _, stride = self._rows(x)
        if weight.dtype is torch.uint8:
            depth = -(-depth // GROUP)
            groups = self._calls.empty(torch.uint8, rows, depth, GROUP + 8)  # Each is an InputGroup.
            self._calls.call("quantize", rows, groups.data_ptr(), *self._rows(x), matrix.inputs)
            x = groups
            stride = depth
        step = self._rows_per_call(rows, matrix.inputs * matrix.outputs)
        for first in range(0, rows, step):
            if first:
                self.pace()
            self._calls.call(
                _LINEARS[weight.dtype], min(step, rows - first), _row(out, first), _row(x, first), stride,
                weight.data_ptr(), address_of(matrix.bias), 0 if residual is None else _row(residual, first), depth,
                matrix.outputs, ACTIVATION_CODES[activation],
            )  # fmt: skip
        return out

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        rows, width = logits.shape
        if width not in (routing.experts, routing.experts + 1) or routing.top_k > routing.experts:
            raise ValueError("The router's logits do not match its experts")
        ids = self._calls.empty(torch.int32, rows, routing.choices)
        weights = self._calls.empty(torch.float32, rows, routing.choices)
        self._calls.call(
            "route", rows, ids.data_ptr(), weights.data_ptr(), *self._rows(logits), routing.scales.data_ptr(),
            routing.experts, routing.top_k, routing.renormalize, routing.shared, width > routing.experts,
        )  # fmt: skip
        return ids, weights

    def experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, activation: str
    ) -> Tensor:
        calls = self._calls
        rows, choices = ids.shape
        experts = len(down.weight)
        if x.shape != (rows, gate_up.inputs) or gate_up.outputs != 2 * down.inputs:
            raise ValueError("The shapes of the experts' arguments do not match")
        # The struct Bands in experts.h: two counters, then four numbers for each band. Every band has at least one row.
        bands = calls.empty(torch.int64, 2 + 4 * rows * choices)
        places = calls.empty(torch.int32, rows, choices)
        calls.call("sort", rows, bands.data_ptr(), places.data_ptr(), ids.data_ptr(), choices, experts)

        # Rebinding `y` frees each intermediate tensor, so that the last can reuse the memory of the first.
        y = calls.empty(self.dtype, rows * choices, gate_up.inputs)
        calls.call("dispatch", rows, y.data_ptr(), *self._rows(x), places.data_ptr(), choices, gate_up.inputs)
        y = self._grouped_linear(y, gate_up, bands, choices)
        gated = calls.empty(self.dtype, rows * choices, down.inputs)
        calls.call(
            "gate_choices", rows, choices, gated.data_ptr(), *self._rows(y), down.inputs, ACTIVATION_CODES[activation]
        )
        if rows > _ROW_STEP:
            self.pace()
        y = self._grouped_linear(gated, down, bands, choices)

        out = calls.empty(self.dtype, rows, down.outputs)
        calls.call(
            "weighted_sum", rows, out.data_ptr(), y.data_ptr(), places.data_ptr(), weights.data_ptr(), choices,
            down.outputs,
        )  # fmt: skip
        return out

    def _grouped_linear(self, x: Tensor, stack: Matrix, bands: Tensor, choices: int) -> Tensor:
        """Multiply each band of the rows of `x`, which are sorted by expert, by that expert's weights."""
        rows = len(x) // choices
        depth = stack.inputs
        out = self._calls.empty(self.dtype, len(x), stack.outputs)
        if stack.weight.dtype is torch.uint8:
            depth = -(-depth // GROUP)
            groups = self._calls.empty(torch.uint8, len(x), depth, GROUP + 8)  # Each is an InputGroup.
            self._calls.call("quantize_choices", rows, choices, groups.data_ptr(), *self._rows(x), stack.inputs)
            x = groups
        self._calls.call(
            f"grouped_{_LINEARS[stack.weight.dtype]}", rows, out.data_ptr(), x.data_ptr(), stack.weight.data_ptr(),
            bands.data_ptr(), choices, len(stack.weight), depth, stack.outputs,
        )  # fmt: skip
        return out

    def _rows_per_call(self, rows: int, row_work: int) -> int:
        """How many rows to compute in one call.

        A long operation is split so that `pace` can run between its parts. A recorded pass needs no split, because
        `Tape.replay` calls `pace` itself.
        """
        if rows <= _ROW_STEP or isinstance(self._calls, Tape):
            return max(rows, 1)
        return max(_MULTIPLY_ADDS_PER_CALL * torch.get_num_threads() // (row_work * _ROW_STEP), 1) * _ROW_STEP

    def _rows(self, x: Tensor) -> tuple[int, int]:
        """A tensor's address and stride. C++ would misread one of another dtype, or with gaps in its rows."""
        strides = x.stride()
        if x.dtype is not self.dtype or strides[-1] != 1 or (len(strides) == 3 and strides[1] != x.shape[2]):
            raise ValueError(f"Expected contiguous rows of {self.dtype}, not {x.dtype} with strides {strides}")
        return x.data_ptr(), strides[0]


def _row(x: Tensor, index: int) -> int:
    return x.data_ptr() + (index and index * x.stride(0) * x.element_size())


def address_of(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
