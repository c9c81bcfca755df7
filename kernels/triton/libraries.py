"""Other libraries' kernels for a `WordMatrix`: gemlite for integers, and `torch._scaled_mm` for FP8."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.kernels.triton import quantized, tiles
from foveal.kernels.triton.packing import WORD_BITS, WordMatrix

# gemlite reads the scales of whole tiles without a mask, and its tiles are up to this size in both directions.
_GEMLITE_TILE = 256
# gemlite's codes for how a weight is computed, and for a scale that multiplies a row's sum.
_MINUS_ZEROS, _MINUS_ZEROS_TIMES_SCALES, _TIMES_SCALES_PLUS_ZEROS = 1, 3, 4
_NO_ROW_SCALE, _ROW_SCALE = 0, 1


@dataclass(frozen=True, slots=True)
class Library:
    name: str
    multiply: Callable[[Tensor, WordMatrix], Tensor]  # From [tokens, columns] to [tokens, padded outputs].
    checked_tokens: tuple[int, ...]  # Numbers of tokens that reach each of its kernels.
    max_tokens: float


def library_for(matrix: WordMatrix, dtype: torch.dtype, capability: int, exact_inputs: bool) -> Library | None:
    if dtype.itemsize != 2 or any(x is not None for x in (matrix.levels, matrix.super_scales, matrix.super_offsets)):
        return None
    is_by_row = matrix.group == matrix.columns
    if matrix.is_float8:
        fits = is_by_row and matrix.zeros is None and matrix.offsets is None
        return _SCALED_MM if fits and capability >= 89 and not exact_inputs else None
    fits = (
        matrix.bits in (4, 8)
        and matrix.scales.is_floating_point()
        and not (matrix.columns % _GEMLITE_TILE or matrix.padded_outputs % _GEMLITE_TILE)
        and (is_by_row or (matrix.group >= 32 and matrix.group.bit_count() == 1 and matrix.columns % matrix.group == 0))
        # gemlite has a zero point or an offset, and not both.
        and (matrix.offsets is None or (matrix.zeros is None and not is_by_row))
    )
    return _GEMLITE if fits and capability >= 80 and find_spec("gemlite") else None


def _scaled_mm(x: Tensor, matrix: WordMatrix) -> Tensor:
    """Each token's inputs are rounded to FP8 too, as vLLM's dynamic scheme does."""
    tokens, width = x.shape
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty(tokens, 1, dtype=torch.float32)
    sizes = tiles.heads(1, width)
    quantized.round_to_float8[(tokens,)](codes, scales, x, width, sizes["TILE_WIDTH"], num_warps=sizes["num_warps"])
    left, right = codes.view(torch.float8_e4m3fn), matrix.weight.view(torch.float8_e4m3fn).T
    return torch._scaled_mm(left, right, scales, matrix.scales, out_dtype=x.dtype)


@cache
def _import_gemlite() -> Any:
    import gemlite  # It is optional, and importing it needs a GPU.

    # Its wider search would compile for minutes. It still uses the tuned sizes that it ships for common shapes.
    gemlite.set_autotune("default")
    return gemlite


def _gemlite(x: Tensor, matrix: WordMatrix) -> Tensor:
    """Tokens are padded to a power of two, because gemlite compiles and tunes its kernels for each size."""
    gemlite = _import_gemlite()
    tokens = len(x)
    if padding := (1 << (tokens - 1).bit_length()) - tokens:
        x = F.pad(x, (0, 0, 0, padding))
    zeros: Tensor | None
    if matrix.offsets is not None:
        zeros, modes = matrix.offsets, (_NO_ROW_SCALE, _TIMES_SCALES_PLUS_ZEROS)
    elif matrix.group == matrix.columns:
        zeros, modes = matrix.zeros, (_ROW_SCALE, _MINUS_ZEROS)
    else:
        zeros, modes = matrix.zeros, (_NO_ROW_SCALE, _MINUS_ZEROS_TIMES_SCALES)
    # Of the inputs, the outputs, the sums and the scales. Outputs are added atomically, which 16 bits would round.
    dtypes = x.dtype, torch.float32, torch.float32, matrix.scales.dtype
    # The order of `GemLiteLinear.get_meta_args`. The layer itself is not used, because it would pack a copy.
    meta = [
        0, matrix.bits, matrix.group, 2**matrix.bits - 1, WORD_BITS // matrix.bits,
        *(gemlite.dtypes.TORCH_TO_DTYPE[dtype].value for dtype in dtypes), *modes, 1,
    ]  # fmt: skip
    kernel = gemlite.core.GEMLITE_MATMUL_TYPES_MAPPING["GEMV_REVSPLITK" if tokens == 1 else "GEMM_SPLITK"]
    return gemlite.forward_functional(x, None, [matrix.weight, matrix.scales, zeros], meta, kernel)[:tokens].to(x.dtype)


_SCALED_MM = Library("torch._scaled_mm", _scaled_mm, (1, 17, 256), float("inf"))
_GEMLITE = Library("gemlite", _gemlite, (1, 2, 4, 8, 16, 32, 64), 64)
