"""Choosing the kernel for a product with a quantized matrix, and checking a library's kernel before it is used."""

import logging

import torch
from torch import Tensor

from foveal.kernels.triton import quantized, tiles
from foveal.kernels.triton.libraries import Library
from foveal.kernels.triton.packing import PADDING, WordMatrix
from foveal.kernels.triton.tiles import cdiv

log = logging.getLogger(__name__)

# Up to this many tokens, reading the weights takes most of the time. With more, dequantizing once for cuBLAS pays.
FEW_TOKENS = 64
DEQUANTIZED_AT_ONCE = 2**25  # Numbers.
_MAX_ERROR = 0.02  # Relative to the length of a token's outputs. Rounding to bfloat16 causes about a quarter of it.


def multiply(x: Tensor, matrix: WordMatrix, library: Library | None) -> Tensor:
    """From arranged inputs, [tokens, columns], to [tokens, padded outputs]."""
    if library and 0 < len(x) <= library.max_tokens:
        return library.multiply(x, matrix)
    return _in_registers(x, matrix) if len(x) <= FEW_TOKENS else _through_memory(x, matrix)


def checked(library: Library | None, matrix: WordMatrix, dtype: torch.dtype) -> Library | None:
    """`library`, unless it fails on this matrix or disagrees with dequantizing. This waits for the device.

    Every kernel that `multiply` may launch for the matrix runs here, so that none compiles during a request.
    """
    # Whole numbers up to 7 lose nothing in FP8, so a library that rounds its inputs can be held to the same bound.
    shape = max(library.checked_tokens) if library else 1, matrix.columns
    numbers = torch.randint(-7, 8, shape, generator=torch.Generator().manual_seed(0), device="cpu")
    x = (numbers / 8).to(matrix.weight.device, dtype)
    _in_registers(x[:1], matrix)
    expected = _through_memory(x, matrix).float()
    if library is None:
        return None
    try:
        for tokens in library.checked_tokens:
            error = (library.multiply(x[:tokens], matrix) - expected[:tokens]).norm(dim=1)
            if not (x.is_meta or (error <= _MAX_ERROR * expected[:tokens].norm(dim=1)).all()):
                raise ValueError(f"its result for {tokens} tokens is wrong")
    except Exception as error:
        log.warning(
            "%s is not used for the %d-bit layers of %d x %d, which Foveal's own kernels will run, maybe more slowly. "
            "It failed a check on this GPU: %s",
            *(library.name, matrix.bits, matrix.outputs, matrix.inputs, error),
        )
        return None
    return library


def format_of(matrix: WordMatrix) -> tuple[int, ...]:
    """The arguments from BITS to DEPTH of the kernels in quantized.py."""
    depth = min(matrix.group & -matrix.group, PADDING)
    return matrix.bits, matrix.group, matrix.columns, matrix.padded_outputs, depth


def _in_registers(x: Tensor, matrix: WordMatrix) -> Tensor:
    tokens, outputs = len(x), matrix.padded_outputs
    out = x.new_empty(tokens, outputs)
    sizes = tiles.QUANTIZED
    quantized.quantized_product[cdiv(tokens, sizes["ROWS"]), outputs // sizes["TILE"]](
        out, x, quantized.tensors(matrix), tokens, *format_of(matrix), **sizes
    )
    return out


def _through_memory(x: Tensor, matrix: WordMatrix) -> Tensor:
    """Dequantize some outputs at a time into one buffer, and multiply by that."""
    outputs, arguments = matrix.padded_outputs, format_of(matrix)
    out = x.new_empty(len(x), outputs)
    step = min(max(DEQUANTIZED_AT_ONCE // (matrix.columns * PADDING), 1) * PADDING, outputs)
    dense = x.new_empty(matrix.columns, step)
    for first in range(0, outputs, step):
        count = min(step, outputs - first)
        quantized.dequantize[count // PADDING, matrix.columns // arguments[-1]](
            dense, quantized.tensors(matrix), first // PADDING, step, *arguments, PADDING
        )
        torch.mm(x, dense[:, :count], out=out[:, first : first + count])
    return out
