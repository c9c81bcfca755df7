"""The machine's limits, by PyTorch's operations and none of Foveal's.

A limit that is too low would flatter Foveal, so each is the best of several methods and several tries.
"""

import mmap
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import prod

import torch

from benchmarks.entrants import has_bfloat16

_BUFFER_BYTES = 2**30  # Far more than any cache holds.


class Limits:
    def __init__(self, shapes: list[tuple[int, int, int]]) -> None:
        self._products = []
        for dtype in [torch.float32, torch.bfloat16] if has_bfloat16() else [torch.float32]:
            for rows, inputs, outputs in shapes:
                left, right = torch.randn(rows, inputs, dtype=dtype), torch.randn(inputs, outputs, dtype=dtype)
                multiply = partial(torch.mm, left, right, out=left.new_empty(rows, outputs))
                self._products.append((2 * rows * inputs * outputs, multiply))

        self._int8_products = [(2 * prod(shape), _int8_product(*shape)) for shape in shapes]

        memory = mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # A kernel without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        numbers = torch.frombuffer(memory, dtype=torch.float32).fill_(1)
        self._reads: list[Callable[[], object]] = [numbers.sum, numbers.max, partial(torch.dot, *numbers.chunk(2))]

    def measure(self) -> dict[str, float]:
        """In GFLOP/s and GB/s. 8-bit weights may also be multiplied in floating point, if that is faster."""
        gemm, int8 = (
            max(flops / _fastest(multiply, 4) for flops, multiply in products) / 1e9
            for products in (self._products, self._int8_products)
        )
        return {
            "gemm": gemm,
            "int8_gemm": max(gemm, int8),
            "memory": max(_BUFFER_BYTES / _fastest(read, 2) for read in self._reads) / 1e9,
        }


def _int8_product(rows: int, inputs: int, outputs: int) -> Callable[[], object]:
    """oneDNN's product of 8-bit inputs and packed 8-bit weights. `torch._int_mm` is slow without VNNI."""
    left = torch.randint(0, 128, (rows, inputs), dtype=torch.uint8)
    right = torch.ops.onednn.qlinear_prepack(torch.randint(-64, 64, (outputs, inputs), dtype=torch.int8), left.shape)
    scales, zeros = torch.ones(outputs), torch.zeros(outputs, dtype=torch.int64)
    output = (None, 1.0, 0, torch.float32, "none", list[float](), "")  # No bias, no requantizing, and no activation.
    return partial(torch.ops.onednn.qlinear_pointwise, left, 1.0, 0, right, scales, zeros, *output)


def _fastest(operation: Callable[[], object], tries: int) -> float:
    times = []
    for _ in range(tries):
        start = time.perf_counter()
        operation()
        times.append(time.perf_counter() - start)
    return min(times)
