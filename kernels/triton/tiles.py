"""The sizes that kernels are launched with. They are fixed, since tuning at run time would stall the first requests."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from foveal.kernels.layout import BLOCK_SIZE

ROW_TILE = 1024  # Numbers in one program's share of a row: 16 bytes for each thread of 4 warps.
SPLIT_ROWS = 16  # Query rows in a tile of split attention: the fewest that tensor cores take.
CONV_ROWS = 4  # Tokens in a tile of the causal convolution.
CONV_CHANNELS = 256
# Value columns in a program's tile of a Gated DeltaNet state. One warp takes a tile through single steps, so that its
# sums over the key dimension need no shared memory.
STEP_COLUMNS = 8
CHUNK_COLUMNS = 32
# A product that dequantizes in registers. Its tiles of outputs are narrow, so that a layer has one for most SMs.
QUANTIZED = {"ROWS": 16, "TILE": 32, "num_warps": 4, "num_stages": 4}


@dataclass(frozen=True, slots=True)
class Gpu:
    """A GPU's compute capability (90 for sm_90) and its number of SMs."""

    capability: int
    processors: int

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return cls(capability=80, processors=2)  # Triton's interpreter.
        found = torch.cuda.get_device_properties(device)
        return cls(10 * found.major + found.minor, found.multi_processor_count)


def cdiv(a: int, b: int) -> int:
    """Division that rounds up. `triton.cdiv` takes microseconds for each call."""
    return -(-a // b)


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


@cache
def heads(count: int, width: int) -> dict[str, int]:
    """Launch sizes for a row kernel. A program takes whole heads, so it may have more than ROW_TILE elements."""
    width = _padded(width)
    count = min(_padded(count), max(ROW_TILE // width, 1))
    return {"TILE_HEADS": count, "TILE_WIDTH": width, "num_warps": min(max(count * width // 512, 1), 16)}


@cache
def tiled(head_dim: int, element_size: int, capability: int) -> dict[str, int]:
    """Launch sizes for compute-bound attention: large tiles, but none whose unmasked loop spills registers.

    All but Hopper's fit the 99 KB of shared memory of sm_86 and sm_89.
    """
    dim = max(_padded(head_dim), 16)
    if element_size == 4 or capability < 80:  # Triton uses no matrix units for these.
        by_dim = (32, 32, 8, 2), (16, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 1)
    elif capability == 90:
        by_dim = (128, 64, 4, 3), (128, 64, 8, 3), (128, 32, 8, 3), (64, 16, 8, 3)
    else:
        by_dim = (64, 64, 4, 3), (128, 32, 8, 3), (64, 32, 8, 2), (32, 16, 8, 2)
    rows, chunk, warps, stages = by_dim[(dim > 64) + (dim > 128) + (dim > 256)]
    return {"DIM": dim, "ROWS": rows, "CHUNK": chunk, "num_warps": warps, "num_stages": stages}


@cache
def split(head_dim: int, element_size: int) -> dict[str, int]:
    """Launch sizes for memory-bound attention.

    A program loads two chunks of up to 32 KB at once, and an H100's SM holds three such programs.
    """
    dim = max(_padded(head_dim), 16)
    chunk = max(min(16384 // (dim * element_size), 64), BLOCK_SIZE)
    stages = 3 if chunk * dim * element_size <= 16384 else 1  # A head of 512 in float32 leaves no room to load ahead.
    return {"DIM": dim, "ROWS": SPLIT_ROWS, "CHUNK": chunk, "num_warps": 8 if dim > 256 else 4, "num_stages": stages}


@cache
def routing(experts: int, choices: int) -> dict[str, int]:
    """Launch sizes for a router's top-k. One warp takes a token, so that its reductions need no shared memory."""
    return {"TILE_EXPERTS": _padded(experts), "TILE_CHOICES": _padded(choices), "num_warps": 1}


@cache
def grouped(experts: int, element_size: int) -> dict[str, int]:
    """Launch sizes for the experts' grouped GEMM.

    Prefill and decode use the same tile, so a token's result does not depend on its batch. In decode most of a tile's
    rows are masked, and the time goes to reading the weights.
    """
    rows, depth, stages = (16, 32, 2) if element_size == 4 else (64, 64, 4)  # Float32 uses no matrix units.
    return {"TILE_EXPERTS": _padded(experts), "ROWS": rows, "COLUMNS": 64, "DEPTH": depth, "num_stages": stages}


@cache
def quantized_grouped(experts: int, element_size: int) -> dict[str, int]:
    """As `grouped`, for experts that are dequantized in registers."""
    sizes = grouped(experts, element_size)
    return {"TILE_EXPERTS": sizes["TILE_EXPERTS"], "ROWS": sizes["ROWS"], "TILE": 64, "num_stages": 3}


@cache
def delta_chunks(key_dim: int, element_size: int, capability: int) -> dict[str, Any]:
    """Launch sizes for the chunked delta rule. A chunk is short where Triton uses no matrix units."""
    has_units = element_size == 2 and capability >= 80
    chunk, precision = (64, "tf32") if has_units else (16, "ieee")
    return {"DIM": max(_padded(key_dim), 16), "CHUNK": chunk, "PRECISION": precision, "num_warps": 8, "num_stages": 1}
