"""The kernels' back ends, and the plain definitions that they are held to. Without a GPU, Triton is interpreted."""

import random
from importlib.util import find_spec

import torch

from foveal.kernels import cpu
from foveal.kernels.layout import BLOCK_SIZE, AttentionMetadata
from foveal.kernels.reference import Kernels
from foveal.kernels.reference.int8_kv import tensors_of
from support.needs import need

CPU = torch.device("cpu")
GPU = torch.cuda.is_available()
EXACT = Kernels(CPU, torch.float64)
# Tolerances: a few rounding errors of each dtype, for results of about 1.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

COMPILED = [(name, dtype) for name in cpu.libraries() for dtype in cpu.DTYPES]
# The interpreter's bfloat16 products are wrong.
TRITON = [("triton", dtype) for dtype in (torch.float32, torch.float16, *([torch.bfloat16] if GPU else []))]


def build(name, dtype):
    torch.manual_seed(0)
    if name == "reference":
        return Kernels(CPU, dtype)
    if name != "triton":
        return cpu.CpuKernels(name, dtype)
    need(find_spec("triton"), "Triton")
    from foveal.kernels.triton import TritonKernels

    return TritonKernels(torch.device("cuda") if GPU else CPU, dtype)


def normal(kernels, *shape):
    return kernels.cast(torch.randn(*shape))


def assert_close(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.to(expected.device, torch.float64), expected, atol=tolerance, rtol=tolerance)


def plain_attention(q, k, v, visible=None):
    """The definition, with no library's attention in it. `visible` is [queries, keys]."""
    q, k, v = (x.double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5
    if visible is not None:
        scores.masked_fill_(~visible.to(q.device), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


class Sequences:
    """Random sequences, in scattered blocks of a cache whose other slots hold NaN.

    `runs` are each sequence's (start, end) runs of tokens that attend bidirectionally. With `whole_runs`, a
    window does not apply within them.
    """

    def __init__(self, kernels, shape, contexts, runs=None, whole_runs=False):
        (self.heads, kv_heads, self.head_dim), self.kernels, self.contexts = shape, kernels, contexts
        counts = [-(-context // BLOCK_SIZE) for context in contexts]
        free = random.Random(0).sample(range(1, sum(counts) + 1), sum(counts))  # Block 0 pads the tables.
        self.tables = [[free.pop() for _ in range(count)] for count in counts]
        self.cache = kernels.allocate_kv(sum(counts) + 1, kv_heads, self.head_dim)
        for tensor in tensors_of(self.cache):
            tensor.fill_(torch.nan if tensor.is_floating_point() else 99)
        self.fused = [normal(kernels, context, self.heads + 2 * kv_heads, self.head_dim) for context in contexts]
        if kernels.kv_cache_dtype == "int8":  # Numbers that such a cache holds exactly, so that the same bounds apply.
            for x in self.fused:
                codes = (torch.randn(len(x), 2 * kv_heads, self.head_dim) * 40).round().clamp(-127, 127)
                codes[..., 1] = -127
                x[:, self.heads :] = kernels.cast(codes / 2 ** torch.randint(5, 8, (len(x), 2 * kv_heads, 1)))
        self.two_way, self.horizons = runs is not None, [torch.arange(context) + 1 for context in contexts]
        self.whole_runs, self.run_starts = whole_runs, [torch.arange(context) for context in contexts]
        for horizons, run_starts, own in zip(self.horizons, self.run_starts, runs or (), strict=False):
            for start, end in own:
                horizons[start:end], run_starts[start:end] = end, start

    def write(self):
        """Fill the cache with the reference kernels. Triton's layout is the same, and its interpreter is far slower."""
        writer = Kernels if self.kernels.name == "triton" else type(self.kernels)
        k, v = torch.cat(self.fused)[:, self.heads :].chunk(2, 1)
        writer.write_kv(self.kernels, k, v, self.cache, self.metadata(self.contexts))
        return self

    def metadata(self, queries):
        horizons = _last(self.horizons, queries).tolist() if self.two_way else None
        starts = _last(self.run_starts, queries).tolist() if self.whole_runs else None
        return AttentionMetadata.of(queries, self.contexts, self.tables, self.kernels.device, horizons, starts)

    def queries(self, queries):
        return _last(self.fused, queries)[:, : self.heads]

    def attend(self, queries, window=0):
        q, scale = self.queries(queries), self.head_dim**-0.5
        return self.kernels.paged_attention(q, self.cache, self.metadata(queries), scale, window)

    def expected(self, queries, window=0):
        outputs = []
        for x, horizons, count in zip(self.fused, self.horizons, queries, strict=True):
            keys, first = torch.arange(len(x)), len(x) - count
            visible = (keys < horizons[first:, None]) & (keys[first:, None] - keys < (window or len(x)))
            if self.whole_runs:
                visible |= horizons[first:, None] == horizons
            outputs.append(plain_attention(x[first:, : self.heads], *x[:, self.heads :].chunk(2, 1), visible))
        return torch.cat(outputs)

    def check(self, queries, window=0):
        assert_close(self.attend(queries, window), self.expected(queries, window))


def _last(tensors, counts):
    return torch.cat([x[len(x) - count :] for x, count in zip(tensors, counts, strict=True)])
