"""Kernels that read a `WordMatrix`, in any format. packing.py gives the layout.

`matrix` is a tuple of its tensors, as `tensors` orders them. A tile's DEPTH columns lie within one group, and a tile
never passes the matrix's padded edges.
"""

import triton
import triton.language as tl
from torch import Tensor

from foveal.kernels.quantization import weight
from foveal.kernels.triton import packing
from foveal.kernels.triton.moe import choices_of_tile

SUPER_GROUP = tl.constexpr(weight.SUPER_GROUP)
WORD_BITS = tl.constexpr(packing.WORD_BITS)
FLOAT8_MAX = tl.constexpr(448.0)


def tensors(matrix: packing.WordMatrix) -> tuple[Tensor | None, ...]:
    return (
        matrix.weight, matrix.scales, matrix.zeros, matrix.offsets, matrix.super_scales, matrix.super_offsets,
        matrix.levels,
    )  # fmt: skip


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    """To float32. uint8 is float8_e4m3fn, whose bits are those of a float16 that is 256 times smaller."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        wide = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def _plane(
    words: tl.tensor, first: int, BITS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[DEPTH, outputs]: the WIDTH bits that one plane has of each code, in their place. Wider planes come before it."""
    BELOW: tl.constexpr = BITS // (2 * WIDTH) * 2 * WIDTH
    PER_WORD: tl.constexpr = WORD_BITS.value // WIDTH
    USED: tl.constexpr = min(PER_WORD, DEPTH)
    rows = COLUMNS * BELOW // WORD_BITS + first // PER_WORD + tl.arange(0, DEPTH // USED)
    loaded = tl.load(words[None, :] + rows[:, None] * OUTPUTS)
    shifts = (first % PER_WORD + tl.arange(0, USED)) * WIDTH
    parts = loaded[:, None, :] >> shifts[None, :, None] & (1 << WIDTH) - 1
    return tl.reshape(parts, (DEPTH, words.shape[0])) << BELOW


@triton.jit
def _tile(
    matrix: tl.tuple, expert: int, first: int, output: tl.tensor, BITS: tl.constexpr, GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [DEPTH, outputs]: the values of some outputs, from the column `first` on."""
    if matrix[0].dtype.element_ty == tl.uint8:
        rows = matrix[0] + (expert * OUTPUTS + output.to(tl.int64)) * COLUMNS
        values = _widen(tl.load(rows[None, :] + first + tl.arange(0, DEPTH)[:, None]))
    else:
        words = matrix[0] + expert * (COLUMNS * BITS // WORD_BITS * OUTPUTS) + output
        codes = tl.zeros((DEPTH, output.shape[0]), tl.int32)
        for power in tl.static_range(4):
            if BITS >> power & 1:
                codes |= _plane(words, first, BITS, 1 << power, COLUMNS, OUTPUTS, DEPTH)
        if matrix[6] is not None:
            codes = tl.load(matrix[6] + expert * 16 + codes).to(tl.int32)
        values = codes.to(tl.float32)

    group = (expert * ((COLUMNS + GROUP - 1) // GROUP) + first // GROUP) * OUTPUTS + output
    super_group = (expert * ((COLUMNS + SUPER_GROUP - 1) // SUPER_GROUP) + first // SUPER_GROUP) * OUTPUTS + output
    scales = _widen(tl.load(matrix[1] + group))
    if matrix[4] is not None:
        scales *= tl.load(matrix[4] + super_group).to(tl.float32)
    if matrix[2] is not None:
        if matrix[2].dtype.element_ty == tl.uint8:
            values -= tl.load(matrix[2] + group).to(tl.float32)[None, :]
        else:
            values -= tl.load(matrix[2] + expert).to(tl.float32)
    values *= scales[None, :]
    if matrix[3] is not None:
        offsets = tl.load(matrix[3] + group).to(tl.float32)
        if matrix[5] is not None:
            offsets *= tl.load(matrix[5] + super_group).to(tl.float32)
        values += offsets[None, :]
    return values


@triton.jit(do_not_specialize=["first_tile"])
def dequantize(
    out: tl.tensor, matrix: tl.tuple, first_tile: int, STRIDE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tile of outputs, tile of columns). `out` is [columns, outputs], for the outputs from `first_tile` on."""
    output = tl.program_id(0) * TILE + tl.arange(0, TILE)
    first = tl.program_id(1) * DEPTH
    values = _tile(matrix, 0, first, first_tile * TILE + output, BITS, GROUP, COLUMNS, OUTPUTS, DEPTH)
    tl.store(out + (first + tl.arange(0, DEPTH))[:, None] * STRIDE + output[None, :], values)


@triton.jit(do_not_specialize=["tokens"])
def quantized_product(
    out: tl.tensor, xs: tl.tensor, matrix: tl.tuple, tokens: int, BITS: tl.constexpr, GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tile of tokens, tile of outputs). The weights are dequantized in registers."""
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    output = tl.program_id(1) * TILE + tl.arange(0, TILE)
    xs += token * COLUMNS + tl.arange(0, DEPTH)[None, :]
    sums = tl.zeros((ROWS, TILE), tl.float32)
    for first in range(0, COLUMNS, DEPTH):
        x = tl.load(xs + first, token < tokens, 0.0)
        values = _tile(matrix, 0, first, output, BITS, GROUP, COLUMNS, OUTPUTS, DEPTH)
        sums = tl.dot(x, values.to(x.dtype), sums, input_precision="ieee")
    tl.store(out + token * OUTPUTS + output[None, :], sums, token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def quantized_grouped_product(
    out: tl.tensor, xs: tl.tensor, matrix: tl.tuple, order: tl.tensor, groups: tl.tensor, counts: tl.tensor,
    tokens: int, X_STRIDE: tl.constexpr, CHOICES_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr, INPUTS: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr, TILE_EXPERTS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """As `moe.grouped_gemm`. Rows of `xs` have INPUTS numbers, and rows of `out` WIDTH. Each expert has an `order`."""
    TILES: tl.constexpr = OUTPUTS // TILE
    expert, choice, is_real = choices_of_tile(
        tl.program_id(0) // TILES, groups, counts, tokens, EXPERTS, TILE_EXPERTS, ROWS
    )
    if expert >= EXPERTS:
        return
    expert = expert.to(tl.int64)
    output = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    xs += (choice // CHOICES_PER_ROW * X_STRIDE)[:, None]
    sums = tl.zeros((ROWS, TILE), tl.float32)
    for first in range(0, COLUMNS, DEPTH):
        inputs = first + tl.arange(0, DEPTH)
        if order is not None:
            inputs = tl.load(order + expert * COLUMNS + inputs)
        x = tl.load(xs + inputs[None, :], is_real[:, None] & (inputs < INPUTS)[None, :], 0.0)
        values = _tile(matrix, expert, first, output, BITS, GROUP, COLUMNS, OUTPUTS, DEPTH)
        sums = tl.dot(x, values.to(x.dtype), sums, input_precision="ieee")
    tl.store(out + choice[:, None] * WIDTH + output[None, :], sums, is_real[:, None] & (output < WIDTH)[None, :])


@triton.jit
def round_to_float8(out: tl.tensor, scales: tl.tensor, xs: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    """Grid: (token,). Round each row to the bits of float8_e4m3fn, under a scale of its own."""
    token = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, TILE)
    x = tl.load(xs + token * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 0), 1e-30) / FLOAT8_MAX
    # Times 2^-120, a float32 has the exponent field of the float8, subnormals included. Then round to nearest even.
    bits = (tl.minimum(tl.abs(x) / scale, FLOAT8_MAX) * 2.0**-120).to(tl.int32, bitcast=True)
    codes = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    tl.store(out + token * WIDTH + at, codes | tl.where(x < 0, 0x80, 0), at < WIDTH)
    tl.store(scales + token, scale)
