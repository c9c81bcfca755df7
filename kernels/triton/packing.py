"""How the CUDA back end lays out a quantized weight. gemlite, `torch._scaled_mm` and our kernels read the same memory.

Integer codes are int32 [words, outputs]: a word has consecutive columns of one output, lowest bits first. A code whose
width does not divide a word is cut into `planes`, which follow each other. FP8 codes stay [outputs, columns]. Scales
and the like are [groups, outputs]. Outputs and columns are padded with zeros to multiples of PADDING.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.kernels.matrix import Matrix
from foveal.kernels.quantization.compact import pack_bits
from foveal.kernels.quantization.hadamard import HADAMARD, WIDTH
from foveal.kernels.quantization.weight import SUPER_GROUP, QuantizedWeight

PADDING = 64
WORD_BITS = 32
_PACKED_AT_ONCE = 2**24


@dataclass(frozen=True, slots=True)
class WordMatrix(Matrix):
    """A `QuantizedWeight` on the device. In a stack of experts, each tensor has one more dimension in front.

    A value is `scales * super_scales * (level(code) - zeros) + offsets * super_offsets`.
    """

    scales: Tensor  # uint8 stands for float8_e4m3fn, a type that Triton refuses before sm_89. So it does in `weight`.
    zeros: Tensor | None  # uint8, or int32 [1] for one zero point.
    offsets: Tensor | None
    super_scales: Tensor | None
    super_offsets: Tensor | None
    levels: Tensor | None  # int8 [16]
    order: Tensor | None  # int32 [columns]: the input that each column multiplies, or `inputs` for none.
    bits: int
    group: int
    columns: int
    rotated: bool
    signature: str  # Equal for matrices that differ in nothing but their values.

    @property
    def is_float8(self) -> bool:
        return self.weight.dtype is torch.uint8

    @property
    def padded_outputs(self) -> int:
        return self.scales.shape[-1]


@dataclass(frozen=True, slots=True)
class MixedStack(Matrix):
    """Experts of several formats, with a stack for each format. `weight` is empty."""

    stacks: tuple[Matrix, ...]
    members: tuple[Tensor, ...]  # int64: the ids of each stack's experts.


def pack(weight: QuantizedWeight, bias: Tensor | None, device: torch.device) -> WordMatrix:
    outputs, inputs = weight.shape
    used = weight.codes.shape[1]
    columns = used + -used % PADDING
    group = columns if weight.group >= used else weight.group

    def padded(x: Tensor, width: int) -> Tensor:
        x = x.view(torch.uint8) if x.dtype is torch.float8_e4m3fn else x
        return F.pad(x.to(device), (0, width - x.shape[1], 0, -outputs % PADDING))

    def by_group(x: Tensor, size: int = group) -> Tensor:
        return padded(x, -(-columns // size)).T.clone(memory_format=torch.contiguous_format)

    codes = padded(weight.codes, columns).contiguous()
    zeros, mins, super_scales, super_mins = weight.zeros, weight.mins, weight.super_scales, weight.super_mins
    # Both libraries apply a whole row's scale to the row's sum, which float16 could not hold.
    scales = weight.scales.float() if group == columns else weight.scales
    if mins is not None and mins.dtype is torch.float8_e4m3fn:
        mins = mins.half()
    if super_mins is not None:
        super_mins = -super_mins
    elif mins is not None:
        mins = -(mins if mins.is_floating_point() else mins.short())
    order = None
    if weight.order is not None:
        order = F.pad(weight.order.masked_fill(weight.order < 0, inputs), (0, columns - used), value=inputs)
    zero_points = None
    if isinstance(zeros, Tensor):
        zero_points = by_group(zeros)
    elif zeros or not (weight.is_float8 or mins is not None):  # gemlite needs a zero point or an offset.
        zero_points = torch.full((1,), zeros, dtype=torch.int32, device=device)
    tensors = (
        by_group(scales),
        zero_points,
        None if mins is None else by_group(mins),
        None if super_scales is None else by_group(super_scales, SUPER_GROUP),
        None if super_mins is None else by_group(super_mins, SUPER_GROUP),
        torch.tensor(weight.levels, dtype=torch.int8, device=device) if weight.levels else None,
        None if order is None else order.to(device, torch.int32),
    )
    sizes = weight.bits, group, columns, weight.rotated and order is None
    signature = repr((outputs, inputs, weight.codes.dtype, sizes, [x if x is None else x.dtype for x in tensors]))
    words = codes if weight.is_float8 else _to_words(codes, weight.bits)
    return WordMatrix(words, bias, inputs, outputs, *tensors, *sizes, signature)


def _to_words(codes: Tensor, bits: int) -> Tensor:
    outputs, columns = codes.shape
    words = codes.new_empty(columns * bits // WORD_BITS, outputs, dtype=torch.int32)
    step = outputs if codes.is_meta else max(_PACKED_AT_ONCE // columns, 1)
    for top in range(0, outputs, step):
        words[:, top : top + step] = pack_bits(codes[top : top + step], bits).view(torch.int32).T
    return words


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Stack experts. Act-order under tensor parallelism, for one, leaves them in different formats."""
    by_format: dict[str, list[int]] = {}
    for expert, matrix in enumerate(matrices):
        by_format.setdefault(matrix.signature if isinstance(matrix, WordMatrix) else "dense", []).append(expert)
    stacks = tuple(_stack_alike([matrices[expert] for expert in experts]) for experts in by_format.values())
    if len(stacks) == 1:
        return stacks[0]
    members = tuple(torch.tensor(experts, device=stacks[0].weight.device) for experts in by_format.values())
    return MixedStack(torch.empty(0), None, stacks[0].inputs, stacks[0].outputs, stacks, members)


def _stack_alike(matrices: Sequence[Matrix]) -> Matrix:
    first = matrices[0]
    names = (field.name for field in fields(first) if isinstance(getattr(first, field.name), Tensor))
    stacked: dict[str, Any] = {name: torch.stack([getattr(each, name) for each in matrices]) for name in names}
    return replace(first, **stacked)


def arrange(x: Tensor, matrix: WordMatrix) -> Tensor:
    """The input that each of the matrix's columns multiplies, as a contiguous [tokens, columns]."""
    if matrix.order is not None:
        return (F.pad(x, (0, 1)) if matrix.columns > matrix.inputs else x).index_select(1, matrix.order)
    if matrix.columns > matrix.inputs:
        x = F.pad(x, (0, matrix.columns - matrix.inputs))
    if matrix.rotated:
        x = (x.reshape(-1, WIDTH) @ _hadamard(x.device, x.dtype)).view(x.shape)
    return x.contiguous()


@cache  # An upload could not be captured in a CUDA graph.
def _hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    return HADAMARD.to(device, dtype)
