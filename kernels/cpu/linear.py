"""The compiled CPU kernels that read weights: linear layers and experts."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from foveal.errors import StartupError
from foveal.kernels.cpu.calls import EagerCalls, Library, Tape
from foveal.kernels.cpu.memory import empty_in_huge_pages
from foveal.kernels.cpu.packing import QuantizedMatrix, pack_quantized, to_strips
from foveal.kernels.matrix import CompositeMatrix, Matrix
from foveal.kernels.quantization.rounding import CANDIDATES, to_float8, to_rotated_integers
from foveal.kernels.quantization.weight import SUPER_GROUP, QuantizedWeight, Weight
from foveal.kernels.reference import Kernels, Routing

ACTIVATION_CODES = {None: 0, "silu": 1, "gelu": 2, "gelu_pytorch_tanh": 3, "quick_gelu": 4}
_INPUT_SLICE_BYTES = 384  # The size of InputSlice in inputs.h.
_MULTIPLY_ADDS_PER_CALL = 2**31  # Multiply-adds for each thread between two calls to `pace`: under a tenth of a second.
_ROW_STEP = 96  # A long operation is split at multiples of this many rows.
_MIXED_EXPERTS = (
    "The experts of one layer are quantized in different ways, which the compiled CPU kernels cannot stack. "
    "--kernels reference serves them. If they use act-order, so does --tensor-parallel-size 1."
)
_Rounded = dict[tuple[int, bool, bool], Tensor]  # Inputs rounded to int8, by the arguments of that rounding.


class LinearKernels(Kernels):
    """The part of `CpuKernels` that reads weights."""

    keeps_16_bits = True

    def __init__(self, name: str, library: str, dtype: torch.dtype, quantization: str | None) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name = name
        self.quantization = quantization
        self._calls: EagerCalls | Tape = EagerCalls(Library(library, self.dtype_name))

    def quantize(self, weight: Tensor, bits: int = 8) -> Weight:
        if not self.quantization:
            return weight
        if self.quantization == "fp8":
            return to_float8(weight) if weight.shape[1] % 2 == 0 else weight
        # Without VNNI, 7-bit codes multiply much faster than 8-bit ones. Beside 4-bit layers, the bit is not missed.
        bits = min(bits, 7) if self.quantization == "int4" else 8
        return to_rotated_integers(weight, bits, 32 if bits <= 5 else 64, self._best_scales if weight.is_cpu else None)

    def _best_scales(self, groups: Tensor, bits: int) -> Tensor:
        scales = groups.new_empty(groups.shape[:2])
        groups, candidates = groups.contiguous(), groups.new_tensor(CANDIDATES)
        self._calls.call(
            "best_scales", scales.numel(), scales.data_ptr(), groups.data_ptr(), candidates.data_ptr(), len(candidates),
            groups.shape[2], 1 << bits - 1,
        )  # fmt: skip
        return scales

    def pack(self, weight: Weight, bias: Tensor | None, exact: bool = False) -> Matrix:
        """Pack a weight into strips. A 16-bit weight stays in 16 bits, since the kernel widens it without loss."""
        outputs, inputs = weight.shape
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        if isinstance(weight, Tensor) and not exact:
            weight = self.quantize(weight)
        if inputs % 2 and self.dtype is torch.bfloat16 and (isinstance(weight, Tensor) or weight.is_float8):
            raise ValueError(f"bfloat16 needs an even number of inputs, not {inputs}")
        if isinstance(weight, QuantizedWeight):
            return pack_quantized(weight, bias)
        if inputs % 2 == 0 and torch.bfloat16 in (weight.dtype, self.dtype):
            weight = weight.bfloat16()
        elif weight.dtype != torch.float16:
            weight = weight.float()
        return Matrix(to_strips(weight), bias, inputs, outputs)

    def _pack_quantized_stack(self, weights: Iterator[Weight], count: int) -> Matrix:
        first = self.pack(next(weights), None)
        assert isinstance(first, QuantizedMatrix)
        stack = self._empty_stack(first.weight, count)
        stack[0] = first.weight
        orders = [first.order]
        for slot, weight in zip(stack[1:], weights, strict=True):
            matrix = self.pack(weight, None)
            if not isinstance(matrix, QuantizedMatrix) or not torch.equal(matrix.format, first.format):
                raise StartupError(_MIXED_EXPERTS)
            slot.copy_(matrix.weight)
            orders.append(matrix.order)
        if all(order is None for order in orders):
            return replace(first, weight=stack)
        plain = torch.arange(first.inputs, dtype=torch.int32)
        rows = [plain if order is None else order for order in orders]
        return replace(first, weight=stack, order=pad_sequence(rows, batch_first=True, padding_value=-1))

    def _empty_stack(self, weight: Tensor, count: int) -> Tensor:
        return empty_in_huge_pages(weight, count, *weight.shape)

    def linear(
        self, x: Tensor, matrix: Matrix, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        rows, depth = x.shape
        out = self._calls.empty(self.dtype, rows, matrix.outputs)
        if depth != matrix.inputs or (residual is not None and residual.shape != out.shape):
            raise ValueError("The shapes of a linear layer's arguments do not match")
        residual = residual if residual is None else residual.contiguous()
        rounded: _Rounded = {}
        left = 0
        for part in matrix.parts if isinstance(matrix, CompositeMatrix) else (matrix,):
            product, inputs, stride, depth, layout = self._inputs(x, part, rounded)
            step = self._rows_per_call(rows, part.inputs * part.outputs)
            for first in range(0, rows, step):
                if first:
                    self.pace()
                self._calls.call(
                    f"linear_{product}", min(step, rows - first), _row(out, first) + left, _row(inputs, first), stride,
                    part.weight.data_ptr(), address_of(part.bias),
                    0 if residual is None else _row(residual, first) + left, depth, part.outputs,
                    ACTIVATION_CODES[activation], matrix.outputs, layout,
                )  # fmt: skip
            left += part.outputs * out.element_size()
        return out

    def _inputs(
        self, x: Tensor, matrix: Matrix, rounded: _Rounded, sorted_by: tuple[int, Tensor] | None = None
    ) -> tuple[str, Tensor, int, int, int]:
        """The name of the product for `matrix`, its inputs, their stride and depth, and the address of its Format.

        `rounded` lets the parts of a layer share their inputs. For experts, `sorted_by` is the choices and the bands.
        """
        if not isinstance(matrix, QuantizedMatrix):
            return str(matrix.weight.dtype).removeprefix("torch."), x, self._rows(x)[1], matrix.inputs, 0
        calls = self._calls
        suffix, choices = ("_choices", sorted_by[:1]) if sorted_by else ("", ())
        tokens = len(x) // sorted_by[0] if sorted_by else len(x)
        if (order := matrix.order) is not None:
            reordered = calls.empty(self.dtype, len(x), order.shape[-1])
            bands = (sorted_by[1].data_ptr(),) if sorted_by else ()
            calls.call(
                f"reorder{suffix}", tokens, *choices, *bands, reordered.data_ptr(), *self._rows(x), order.data_ptr(),
                order.shape[-1],
            )  # fmt: skip
            x, rounded = reordered, {}
        depth = x.shape[1]
        if not matrix.group or (self.exact_inputs and self.dtype is torch.float32 and not matrix.rotated):
            return "dequantized", x, self._rows(x)[1], depth, matrix.format.data_ptr()
        slices = -(-depth // SUPER_GROUP)
        rounding = matrix.group, matrix.rotated, matrix.has_steps
        if rounding not in rounded:
            out = rounded[rounding] = calls.empty(torch.uint8, len(x), slices, _INPUT_SLICE_BYTES)
            calls.call(f"quantize{suffix}", tokens, *choices, out.data_ptr(), *self._rows(x), depth, *rounding)
        return "integers", rounded[rounding], slices, depth, matrix.format.data_ptr()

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
        out = self._calls.empty(self.dtype, len(x), stack.outputs)
        product, inputs, stride, depth, layout = self._inputs(x, stack, {}, (choices, bands))
        self._calls.call(
            f"grouped_linear_{product}", len(x) // choices, out.data_ptr(), inputs.data_ptr(), stack.weight.data_ptr(),
            bands.data_ptr(), choices, len(stack.weight), depth, stack.outputs, stride, layout,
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
