"""Laying a [outputs, inputs] weight out in the strips that product.h and quantized.h read."""

from dataclasses import dataclass, replace
from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.kernels.cpu.memory import empty_in_huge_pages
from foveal.kernels.matrix import Matrix
from foveal.kernels.quantization.compact import planes
from foveal.kernels.quantization.weight import SUPER_GROUP, QuantizedWeight, select_rows

STRIP = 16  # Output features in a strip, the unit in which the kernels read a weight matrix.
# The bits and groups that integer_product.h has kernels for: with any scales, and with steps (`Format::has_steps`).
KERNELS = ((2, 16), (3, 16), (4, 32), (4, 16), (5, 32), (6, 16), (8, 32), (8, 16))
STEP_KERNELS = ((2, 16), (3, 16), (4, 32), (5, 32), (6, 16), (6, 64), (7, 64), (8, 64))
_UNIT = 32  # The inputs whose codes are packed together.
_FLOAT8_GROUP = 128  # The most inputs that float_product.h multiplies at once.
_FIELD_TYPES = (None, torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32)
_INTEGERS, _LEVELS, _FLOAT8 = range(3)  # `Format::Kind`
_PACKED_AT_ONCE = 2**19  # Codes. The steps of packing then stay in the CPU's cache.


@dataclass(frozen=True, slots=True)
class QuantizedMatrix(Matrix):
    """`weight` is uint8 [strips, bytes], or a stack of those."""

    format: Tensor  # The struct Format of quantized.h, as int64.
    group: int  # The inputs that share a scale once they are rounded to int8, or 0 for FP8, which takes them unrounded.
    rotated: bool
    has_steps: bool  # If so, a whole slice of the inputs shares one scale.
    order: Tensor | None  # int32 [columns], or [experts, columns] in a stack. See `QuantizedWeight.order`.


def to_strips(weight: Tensor) -> Tensor:
    """Rearrange a dense weight as [strips, depth, 16 outputs].

    Elements move as 32-bit words, so two bfloat16 values of one output stay together. Float16 values move singly.
    """
    word = torch.int16 if weight.dtype == torch.float16 else torch.int32
    words = F.pad(weight, (0, 0, 0, -len(weight) % STRIP)).contiguous().view(word)
    strips = words.unflatten(0, (-1, STRIP)).transpose(1, 2)
    return empty_in_huge_pages(strips, *strips.shape).copy_(strips).view(weight.dtype)


def from_strips(strips: Tensor) -> Tensor:
    """The inverse of `to_strips` for bfloat16, with the rows that pad the last strip."""
    return strips.view(torch.int32).transpose(1, 2).contiguous().flatten(0, 1).view(strips.dtype)


def pack_quantized(weight: QuantizedWeight, bias: Tensor | None) -> QuantizedMatrix:
    outputs, inputs = weight.shape
    weight, group = _for_kernels(weight)
    columns = -(-weight.codes.shape[1] // _UNIT) * _UNIT
    slices = -(-columns // SUPER_GROUP)
    fields = []
    header_bytes = 0
    for tensor, count in _fields(weight):
        fields += [_FIELD_TYPES.index(None if tensor is None else tensor.dtype), header_bytes]
        header_bytes += 0 if tensor is None else count * STRIP * tensor.element_size()
    header_bytes += -header_bytes % 32  # The codes are aligned for AVX2's loads.
    column_bytes = weight.bits * STRIP // 8
    strip_bytes = slices * header_bytes + columns * column_bytes

    packed = empty_in_huge_pages(weight.codes.view(torch.uint8), -(-outputs // STRIP), strip_bytes)
    if not packed.is_meta:
        step = max(_PACKED_AT_ONCE // (columns * STRIP), 1)
        for first in range(0, len(packed), step):
            rows = select_rows(weight, slice(first * STRIP, (first + step) * STRIP))
            packed[first : first + step] = _pack_strips(rows, slices, header_bytes)[:, :strip_bytes]

    kind = _FLOAT8 if weight.is_float8 else _LEVELS if weight.levels else _INTEGERS
    zero = (0 if isinstance(weight.zeros, Tensor) else weight.zeros) + (128 if weight.levels else 0)
    shift = (weight.group // group).bit_length() - 1
    steps = _has_steps(weight) and weight.group == group
    sizes = columns, header_bytes, header_bytes + SUPER_GROUP * column_bytes, strip_bytes
    levels = (torch.tensor(weight.levels or [0] * 16) + 128).byte().view(torch.int64)
    layout = torch.cat([torch.tensor([kind, weight.bits, group, shift, steps, *sizes, zero, *fields]), levels])
    order = None if weight.order is None else weight.order.int()
    return QuantizedMatrix(
        packed, bias, inputs, outputs, layout, group * (kind != _FLOAT8), weight.rotated, steps, order
    )


def _for_kernels(weight: QuantizedWeight) -> tuple[QuantizedWeight, int]:
    """The same values in groups that divide a slice and with bits that a kernel takes, and that kernel's group."""
    is_one_group = weight.group >= weight.codes.shape[1] and weight.super_scales is None and not weight.rotated
    weight = weight.regrouped(SUPER_GROUP if is_one_group else gcd(weight.group, SUPER_GROUP))
    if weight.is_float8:
        return weight, min(weight.group, _FLOAT8_GROUP)
    if _has_steps(weight):
        return weight, weight.group
    bits, group = next((bits, group) for bits, group in KERNELS if bits >= weight.bits and group <= weight.group)
    return replace(weight, bits=bits), group


def _has_steps(weight: QuantizedWeight) -> bool:
    """Whether the scales are int8 multiples of a 16-bit number, and so are the offsets: mins, or one zero point."""
    pairs = [(weight.scales, weight.super_scales), *([] if weight.mins is None else [(weight.mins, weight.super_mins)])]
    return (
        (weight.bits, weight.group) in STEP_KERNELS
        and all(x.dtype is torch.int8 and whole is not None and whole.element_size() == 2 for x, whole in pairs)
        and not (weight.is_float8 or isinstance(weight.zeros, Tensor))
        and (weight.mins is None or not (weight.zeros or weight.levels or weight.bits == 8))
    )


def _fields(weight: QuantizedWeight) -> list[tuple[Tensor | None, int]]:
    """The tensors in a slice's header, in the order of `Format`, each with its columns in a slice."""
    zeros = weight.zeros if isinstance(weight.zeros, Tensor) else None
    count = SUPER_GROUP // weight.group
    return [
        (weight.scales, count),
        (zeros, count),
        (weight.mins, count),
        (weight.super_scales, 1),
        (weight.super_mins, 1),
    ]


def _pack_strips(weight: QuantizedWeight, slices: int, header_bytes: int) -> Tensor:
    """uint8 [strips, bytes], with the last slice padded to a whole one."""

    def by_strip(x: Tensor, count: int, word: torch.dtype) -> Tensor:
        """From [rows, at most slices * count] to the bytes of [strips, slices, words, 16 rows]."""
        padding = (slices * count - x.shape[1]) * x.element_size()
        words = F.pad(x.contiguous().view(torch.uint8), (0, padding, 0, -len(x) % STRIP)).view(word)
        strips = words.unflatten(0, (-1, STRIP)).transpose(1, 2).contiguous()
        return strips.view(len(strips), slices, -1).view(torch.uint8)

    header = torch.cat([by_strip(x, count, x.dtype) for x, count in _fields(weight) if x is not None], 2)
    codes = by_strip(weight.codes, SUPER_GROUP, torch.uint8 if weight.is_float8 else torch.int32)
    if weight.bits < 8:
        lines = codes.view(torch.int32).unflatten(2, (-1, _UNIT // 4, STRIP))  # [strips, slices, units, lines, rows]
        parts = []
        for width in planes(weight.bits):
            shared = (lines & 0x01010101 * ((1 << width) - 1)).unflatten(3, (width, -1)).unbind(4)
            parts.append(sum(line << index * width for index, line in enumerate(shared[1:], 1)) + shared[0])
            lines = lines >> width
        codes = torch.cat(parts, 3).flatten(2).view(torch.uint8)
    return torch.cat([F.pad(header, (0, header_bytes - header.shape[2])), codes], 2).flatten(1)
