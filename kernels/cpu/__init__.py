"""The compiled CPU back end: thin calls into one of the libraries that setup.py builds from this folder.

The libraries share PyTorch's OpenMP threads, so `torch.set_num_threads` governs them too.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from itertools import accumulate, pairwise
from math import prod

import torch
from torch import Tensor

from foveal.kernels.cpu.calls import Tape, double
from foveal.kernels.cpu.linear import ACTIVATION_CODES, LinearKernels, address_of
from foveal.kernels.cpu.packing import STRIP
from foveal.kernels.layout import BLOCK_SIZE, AttentionMetadata, KVCache, Segments
from foveal.kernels.reference import Forward
from foveal.kernels.reference.deltanet import count_key_heads
from foveal.kernels.reference.int8_kv import Int8KVCache, tensors_of

DTYPES = (torch.float32, torch.bfloat16)
_WHOLE_CONTEXT, _HORIZONS, _CAUSAL = range(3)  # `Mask` in attention.h.
_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
_REQUIRED_CPU_FEATURES = {
    "avx512bf16": (*_AVX512, "avx512_bf16", "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": ("avx2", "fma3", "f16c"),
    "portable": (),
}


def libraries() -> dict[str, str]:
    """The paths of the libraries that were built and that this CPU can run, by name, fastest first."""
    has = torch.cpu.get_capabilities()
    specs = {
        name: find_spec(f"{__name__}._{name}")
        for name, needs in _REQUIRED_CPU_FEATURES.items()
        if all(map(has.get, needs))
    }
    return {name: spec.origin for name, spec in specs.items() if spec and spec.origin}


class CpuKernels(LinearKernels):
    """The compiled CPU kernels. Each call's arguments are the fields, in order, of that operation's C++ struct."""

    def __init__(self, name: str, dtype: torch.dtype, quantization: str | None = None) -> None:
        super().__init__(name, libraries()[name], dtype, quantization)

    def record(self, forward: Forward, groups: int, *inputs: Tensor) -> Forward:
        direct = self._calls
        placeholders = tuple(replace(_segment_metadata((1,))[0]) for _ in range(groups))
        tape = self._calls = Tape(direct.library, placeholders)
        try:
            with tape.guard:
                output = forward(placeholders, *inputs)
        finally:
            self._calls = direct

        def replay(attention: Sequence[AttentionMetadata], *given: Tensor) -> Tensor:
            if (rows := given[0].shape[0]) > inputs[0].shape[0]:
                return forward(attention, *given)
            for recorded, tensor in zip(inputs, given, strict=True):
                recorded[:rows] = tensor
            tape.replay(rows, attention, self.pace)
            return output[:rows]

        return replay

    def gate(self, x: Tensor, activation: str) -> Tensor:
        rows, width = x.shape
        out = self._calls.empty(self.dtype, rows, width // 2)
        self._calls.call("gate", rows, out.data_ptr(), *self._rows(x), width // 2, ACTIVATION_CODES[activation])
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        rows, width = x.shape
        out = self._calls.empty(self.dtype, rows, width)
        self._calls.call("sigmoid_gate", rows, out.data_ptr(), *self._rows(x), *self._rows(gate), width, gate.shape[1])
        return out

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        rows, width = x.shape
        out = self._calls.empty(self.dtype, rows, width)
        self._calls.call("add", rows, out.data_ptr(), *self._rows(x), *self._rows(y), width, double(scale))
        return out

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        rows, width = x.shape
        if y.shape not in (x.shape, (width,)):
            raise ValueError("The shapes of a product's arguments do not match")
        out = self._calls.empty(self.dtype, rows, width)
        address, stride = self._rows(y)
        self._calls.call("multiply", rows, out.data_ptr(), *self._rows(x), address, stride * (y.dim() - 1), width)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._normalise(self._calls.empty(self.dtype, *x.shape), x, weight, None, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._normalise(self._calls.empty(self.dtype, *x.shape), x, weight, bias, eps)

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> None:
        self._normalise(x, x, weight, None, eps)

    def _normalise(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        rows, *heads, width = x.shape
        self._calls.call(
            "norm", rows, *self._rows(out), *self._rows(x), weight.data_ptr(), address_of(bias), prod(heads), width,
            double(eps),
        )  # fmt: skip
        return out

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        tokens, heads, head_dim = x.shape
        if any(table.dtype is not torch.float32 or table.shape != (tokens, head_dim // 2) for table in (cos, sin)):
            raise ValueError("Expected float32 cosines and sines, one for each pair of each token")
        cos, sin = cos.contiguous(), sin.contiguous()
        self._calls.call("rotate", tokens, *self._rows(x), cos.data_ptr(), sin.data_ptr(), heads, head_dim // 2)

    def causal_conv(self, x: Tensor, weight: Tensor, windows: Tensor, metadata: AttentionMetadata) -> Tensor:
        tokens, channels = x.shape
        width = len(weight)
        out = self._calls.empty(self.dtype, tokens, channels)
        self._calls.call(
            "causal_conv", tokens, out.data_ptr(), *self._rows(x), _floats(weight, width, channels),
            _floats(windows, len(windows), width - 1, channels), self._calls.metadata(metadata), width, channels,
        )  # fmt: skip
        return out

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, decay: Tensor, states: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        tokens = len(qkv)
        _, heads, key_dim, value_dim = states.shape
        key_heads = count_key_heads(qkv, states)
        out = self._calls.empty(self.dtype, tokens, heads, value_dim)
        prepared = self._calls.empty(torch.float32, tokens, 2 * key_heads * key_dim + 2 * heads)
        self._calls.call(
            "gated_delta_rule", tokens, out.data_ptr(), prepared.data_ptr(), *self._rows(qkv), *self._rows(gates),
            _floats(decay, 2, heads), _floats(states, *states.shape), self._calls.metadata(metadata), key_heads, heads,
            key_dim, value_dim,
        )  # fmt: skip
        return out

    def norm_and_gate_heads(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
        tokens, heads, head_dim = x.shape
        self._calls.call(
            "norm_and_gate", tokens, *self._rows(x), *self._rows(gate), weight.data_ptr(), heads, head_dim, double(eps)
        )

    def kv_width(self, head_dim: int) -> int:
        return head_dim + -head_dim % STRIP

    def allocate_kv(self, blocks: int, heads: int, head_dim: int) -> KVCache:
        if self.kv_cache_dtype != "int8":
            return self._allocate_unquantized_kv(blocks, heads, head_dim)
        keys, values = torch.empty(2, heads, blocks, BLOCK_SIZE * self.kv_width(head_dim), dtype=torch.int8)
        return Int8KVCache(keys, values, heads, scales=torch.empty(heads, blocks, 2 * BLOCK_SIZE, dtype=torch.float32))

    def _allocate_unquantized_kv(self, blocks: int, heads: int, head_dim: int) -> KVCache:
        if head_dim % 2 and self.dtype is torch.bfloat16:
            raise ValueError(f"bfloat16 needs an even head size, not {head_dim}")
        keys, values = torch.empty(2, heads, blocks, BLOCK_SIZE * self.kv_width(head_dim), dtype=self.dtype)
        return KVCache(keys, values, heads)

    def view_kv(self, cache: KVCache, heads: int, head_dim: int) -> KVCache:
        blocks = cache.keys.numel() // (heads * BLOCK_SIZE * self.kv_width(head_dim))

        def view(x: Tensor) -> Tensor:
            size = x.numel() // (heads * blocks)
            return x.as_strided((heads, blocks, size), (size, heads * size, 1))

        if isinstance(cache, Int8KVCache):
            if cache.scales.numel() % (heads * blocks * 2 * BLOCK_SIZE):
                raise ValueError(f"The cache has no scales for heads of {head_dim}")
            return Int8KVCache(view(cache.keys), view(cache.values), heads, scales=view(cache.scales))
        return KVCache(view(cache.keys), view(cache.values), heads)

    def clear_block(self, cache: KVCache, block: int) -> None:
        for tensor in tensors_of(cache):
            tensor[:, block].zero_()

    def copy_block(self, cache: KVCache, source: int, target: int) -> None:
        for tensor in tensors_of(cache):
            tensor[:, target] = tensor[:, source]

    def write_kv(self, k: Tensor, v: Tensor, cache: KVCache, metadata: AttentionMetadata) -> None:
        tokens, _, head_dim = k.shape
        self._call_on_cache("write_kv", tokens, cache, head_dim, metadata, *self._rows(k), *self._rows(v))

    def paged_attention(
        self,
        q: Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        window: int = 0,
        causal: bool = False,
    ) -> Tensor:
        out = self._calls.empty(self.dtype, *q.shape)
        return self._attend(out, q, cache, metadata, scale, _CAUSAL if causal else _HORIZONS, window)

    def varlen_attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
        """Copy the keys and values into a temporary paged cache, since the attention kernel reads only that layout."""
        metadata, blocks = _segment_metadata(segments.lengths)
        cache = self._allocate_unquantized_kv(blocks, k.shape[1], k.shape[2])
        self.write_kv(k, v, cache, metadata)
        out = self._calls.empty(self.dtype, *q.shape)
        step = self._rows_per_call(len(q), 2 * max(segments.lengths) * q.shape[1] * q.shape[2])
        if step >= len(q):
            return self._attend(out, q, cache, metadata, scale, _WHOLE_CONTEXT, window=0)
        for first in range(0, len(q), step):
            self.pace()
            chunk_metadata = replace(metadata, query_starts=metadata.query_starts.clamp(first, first + step))
            self._attend(out, q, cache, chunk_metadata, scale, _WHOLE_CONTEXT, window=0)
        return out

    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        mask: int,
        window: int,
    ) -> Tensor:
        tokens, heads, head_dim = q.shape
        self._call_on_cache(
            "attention", tokens, cache, head_dim, metadata, out.data_ptr(), *self._rows(q), heads, mask, window,
            double(scale),
        )  # fmt: skip
        return out

    def _call_on_cache(
        self, operation: str, rows: int, cache: KVCache, head_dim: int, metadata: AttentionMetadata, *arguments: int
    ) -> None:
        """Call an operation whose struct begins with a `Cache` and the metadata."""
        scales = 0, 0
        if isinstance(cache, Int8KVCache):
            operation += "_int8"
            scales = cache.scales.data_ptr(), cache.scales.shape[2]
        head_stride = cache.keys.stride(0) // cache.keys.shape[2]
        self._calls.call(
            operation, rows, cache.keys.data_ptr(), cache.values.data_ptr(), cache.heads, head_stride, head_dim,
            *scales, self._calls.metadata(metadata), *arguments,
        )  # fmt: skip


def _floats(x: Tensor, *shape: int) -> int:
    """The address of a tensor that C++ reads as contiguous float32 of this shape."""
    if x.dtype is not torch.float32 or x.shape != shape or not x.is_contiguous():
        raise ValueError(f"Expected contiguous float32 of the shape {shape}, not {x.dtype} of {tuple(x.shape)}")
    return x.data_ptr()


@lru_cache(maxsize=8)
def _segment_metadata(lengths: tuple[int, ...]) -> tuple[AttentionMetadata, int]:
    """Metadata that gives each segment consecutive blocks of a temporary cache, and the total number of blocks."""
    first_blocks = [0, *accumulate(-(-length // BLOCK_SIZE) for length in lengths)]
    return AttentionMetadata.of(
        lengths, lengths, [range(a, b) for a, b in pairwise(first_blocks)], torch.device("cpu")
    ), first_blocks[-1]
