"""The CUDA back end: Triton kernels over the reference's layout, with cuBLAS and FlashAttention through PyTorch.

No method waits for the device, so any can be captured in a graph. What is compiled depends on the model alone, and
never on a batch's sizes. The exception is the first product with each kind of quantized matrix, which the warm-up
makes: it waits for `products.checked`.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.kernels.layout import AttentionMetadata, KVCache, Segments
from foveal.kernels.quantization.rounding import to_float8, to_integers
from foveal.kernels.quantization.weight import Weight
from foveal.kernels.reference import Kernels, Matrix, Routing
from foveal.kernels.reference.deltanet import count_key_heads
from foveal.kernels.reference.int8_kv import Int8KVCache
from foveal.kernels.triton import attention, deltanet, flash, moe, packing, products, quantized, rows, tiles
from foveal.kernels.triton.libraries import Library, library_for
from foveal.kernels.triton.packing import MixedStack, WordMatrix
from foveal.kernels.triton.tiles import ROW_TILE, SPLIT_ROWS, Gpu, cdiv

_ALIGNMENT = 8  # cuBLAS has its fastest kernels only for rows of a multiple of 16 bytes.
# Split attention aims for this many programs on each SM, so that contexts of different lengths balance out.
_PROGRAMS_PER_SM = 8
# The columns that share a scale when a weight is quantized as it loads. With their scale, 4-bit codes take 4.5 bits.
_GROUP = 64


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.gpu = Gpu.of(device)
        has_flash = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
        self.flash = has_flash and self.gpu.capability >= 80  # If cleared, Triton does all attention.
        self._libraries: dict[str, Library | None] = {}  # By the signature of each quantized matrix used so far.

    def quantize(self, weight: Tensor, bits: int = 8) -> Weight:
        if not self.quantization:
            return weight
        weight = weight.to(self.device)
        if self.quantization == "fp8":
            return to_float8(weight)
        return to_integers(weight, 4 if self.quantization == "int4" and bits <= 5 else 8, _GROUP)  # gemlite's widths.

    def pack(self, weight: Weight, bias: Tensor | None, exact: bool = False) -> Matrix:
        if isinstance(weight, Tensor) and not exact:
            weight = self.quantize(weight)
        if not isinstance(weight, Tensor):
            return packing.pack(weight, None if bias is None else self.cast(bias), self.device)
        outputs, inputs = weight.shape
        weight = self.cast(weight)
        if inputs % _ALIGNMENT or outputs % _ALIGNMENT:
            weight = F.pad(weight, (0, -inputs % _ALIGNMENT, 0, -outputs % _ALIGNMENT))
        bias = None if bias is None else F.pad(self.cast(bias), (0, -outputs % _ALIGNMENT))
        return Matrix(weight, bias, inputs, outputs)

    def linear(
        self, x: Tensor, matrix: Matrix, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if isinstance(matrix, WordMatrix):
            y = products.multiply(packing.arrange(x, matrix), matrix, self._library(matrix))[:, : matrix.outputs]
            return self._finish(y if matrix.bias is None else y.add_(matrix.bias), activation, residual)
        if type(matrix) is not Matrix:
            return super().linear(x, matrix, activation, residual)
        if matrix.inputs % _ALIGNMENT:
            x = F.pad(x, (0, -matrix.inputs % _ALIGNMENT))
        if activation == "gelu_pytorch_tanh" and matrix.bias is not None and x.is_cuda:
            # cuBLAS fuses the tanh GELU into its epilogue. On a CPU, this call would compute the exact GELU instead.
            y = torch._addmm_activation(matrix.bias, x, matrix.weight.T, use_gelu=True)
            activation = None
        else:
            y = F.linear(x, matrix.weight, matrix.bias)
        if matrix.outputs % _ALIGNMENT:
            y = y[:, : matrix.outputs]
        return self._finish(y, activation, residual)

    def _finish(self, y: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        y = self._activate(y, y.shape[1], activation) if activation else y.contiguous()
        return y if residual is None else y.add_(residual)

    def _library(self, matrix: WordMatrix) -> Library | None:
        """It is checked at its first use and not in `pack`, because a matrix may come from the cache on disk."""
        if matrix.signature not in self._libraries:
            library = library_for(matrix, self.dtype, self.gpu.capability, self.exact_inputs)
            self._libraries[matrix.signature] = products.checked(library, matrix, self.dtype)
        return self._libraries[matrix.signature]

    def gate(self, x: Tensor, activation: str) -> Tensor:
        return self._activate(x, x.shape[1] // 2, activation)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        tokens, width = x.shape
        out = x.new_empty(tokens, width)
        rows.sigmoid_gate[tokens, cdiv(width, ROW_TILE)](
            out, x, gate, _stride(x), _stride(gate), width, gate.shape[1], ROW_TILE
        )
        return out

    def _activate(self, x: Tensor, width: int, activation: str) -> Tensor:
        out = x.new_empty(x.shape[0], width)
        rows.activate[(x.shape[0] * cdiv(width, ROW_TILE),)](
            out, x, _stride(x), width, activation, GATED=width < x.shape[1], TILE=ROW_TILE
        )
        return out

    def pack_stack(self, weights: Iterator[Weight], count: int) -> Matrix:
        first = next(weights)
        weights = chain([first], weights)
        if isinstance(first, Tensor) and not self.quantization:
            return super().pack_stack(weights, count)
        return packing.stack([self.pack(weight, None) for weight in weights])

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        tokens, width = logits.shape
        ids = logits.new_empty(tokens, routing.choices, dtype=torch.int32)
        weights = logits.new_empty(tokens, routing.choices, dtype=torch.float32)
        moe.route[(tokens,)](
            ids, weights, logits, routing.scales, _stride(logits), routing.experts, routing.top_k, routing.choices,
            routing.renormalize, width > routing.experts, **tiles.routing(routing.experts, routing.choices),
        )  # fmt: skip
        return ids, weights

    def experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, activation: str
    ) -> Tensor:
        tokens, choices = ids.shape
        experts = sum(map(len, down.members)) if isinstance(down, MixedStack) else len(down.weight)
        groups = ids.new_empty(experts, tokens)
        counts = ids.new_empty(experts)
        moe.group_choices[(experts,)](groups, counts, ids, tokens, choices, ROW_TILE)

        def multiply(inputs: Tensor, stack: Matrix, choices_per_row: int) -> Tensor:
            out = inputs.new_empty(tokens * choices, stack.outputs)
            if isinstance(stack, MixedStack):
                for part, members in zip(stack.stacks, stack.members, strict=True):
                    _grouped_product(out, inputs, part, groups[members], counts[members], choices_per_row)
            else:
                _grouped_product(out, inputs, stack, groups, counts, choices_per_row)
            return out

        outputs = multiply(self.gate(multiply(x, gate_up, choices), activation), down, 1)
        total = x.new_empty(tokens, down.outputs)
        moe.weighted_sum[tokens, cdiv(down.outputs, ROW_TILE)](total, outputs, weights, choices, down.outputs, ROW_TILE)
        return total

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _norm(x.new_empty(x.shape), x, weight, eps)

    def add_rms_norm(self, x: Tensor, y: Tensor, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = x.new_empty(x.shape)
        return total, _norm(x.new_empty(x.shape), x, weight, eps, total=total, y=y, scale=scale)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return _norm(x.new_empty(x.shape), x, weight, eps, bias)

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> None:
        _norm(x, x, weight, eps)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        _rotate(x, cos, sin, 0, None, None, None)

    def rotate_and_write(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: KVCache, metadata: AttentionMetadata
    ) -> None:
        if isinstance(cache, Int8KVCache):
            super().rotate_and_write(qkv, cos, sin, cache, metadata)
        else:
            _rotate(qkv, cos, sin, cache.heads, cache.keys, cache.values, metadata.slots)

    def causal_conv(self, x: Tensor, weight: Tensor, windows: Tensor, metadata: AttentionMetadata) -> Tensor:
        tokens, channels = x.shape
        sequences = len(metadata.block_tables)
        out = x.new_empty(x.shape)
        deltanet.causal_conv[tokens // tiles.CONV_ROWS + sequences, cdiv(channels, tiles.CONV_CHANNELS)](
            out, x, weight, windows, *_state_slots(metadata), sequences, _stride(x), len(weight), channels,
            tiles.CONV_ROWS, tiles.CONV_CHANNELS,
        )  # fmt: skip
        return out

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, decay: Tensor, states: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        tokens = len(qkv)
        sequences = len(metadata.block_tables)
        _, heads, key_dim, value_dim = states.shape
        out = qkv.new_empty(tokens, heads, value_dim)
        inputs = qkv, gates, decay, states, *_state_slots(metadata)
        shape = _stride(qkv), _stride(gates), count_key_heads(qkv, states), heads, key_dim
        sizes = tiles.delta_chunks(key_dim, qkv.element_size(), self.gpu.capability)
        deltanet.delta_rule_steps[cdiv(value_dim, tiles.STEP_COLUMNS), heads, sequences](
            out, *inputs, *shape, value_dim, sizes["DIM"], tiles.STEP_COLUMNS, num_warps=1
        )
        if metadata.longest_query > deltanet.SHORT_QUERY.value:
            matrices = qkv.new_empty(tokens, heads, 2, sizes["CHUNK"])
            deltanet.delta_rule_prepare[tokens // sizes["CHUNK"] + sequences, heads](
                matrices, qkv, gates, decay, metadata.query_starts, sequences, *shape, **sizes
            )
            deltanet.delta_rule_chunks[cdiv(value_dim, tiles.CHUNK_COLUMNS), heads, sequences](
                out, matrices, *inputs, *shape, value_dim, COLUMNS=tiles.CHUNK_COLUMNS, **sizes
            )
        return out

    def norm_and_gate_heads(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
        tokens, heads, head_dim = x.shape
        sizes = tiles.heads(heads, head_dim)
        deltanet.norm_and_gate[tokens, cdiv(heads, sizes["TILE_HEADS"])](
            x, gate, weight, float(eps), _stride(x), _stride(gate), heads, head_dim, **sizes
        )

    def write_kv(self, k: Tensor, v: Tensor, cache: KVCache, metadata: AttentionMetadata) -> None:
        tokens, heads, head_dim = k.shape
        if isinstance(cache, Int8KVCache):
            sizes = tiles.heads(heads, head_dim)
            rows.write_int8_kv[tokens, cdiv(heads, sizes["TILE_HEADS"])](
                cache.keys, cache.values, cache.scales, k, v, metadata.slots, _stride(k), _stride(v),
                cache.scales.stride(1), heads, head_dim, **sizes,
            )  # fmt: skip
            return
        width = heads * head_dim
        rows.write_kv[tokens, cdiv(width, ROW_TILE)](
            cache.keys, cache.values, k, v, metadata.slots, _stride(k), _stride(v), width, ROW_TILE
        )

    def paged_attention(
        self,
        q: Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        window: int = 0,
        causal: bool = False,
    ) -> Tensor:
        if causal and metadata.horizons is not None:
            metadata = replace(metadata, horizons=None, run_starts=None)
        runs = flash.long_chunks(metadata, window) if self.flash and flash.takes(q) else []
        if runs and len(runs[0]) == len(metadata.host_queries):
            return flash.paged_attention(q, cache, metadata, runs[0], scale)
        out = q.new_empty(q.shape)
        longest = metadata.longest_query
        if runs:
            queries = list(metadata.host_queries)
            for run in reversed(runs):
                own = slice(sum(queries[: run.start]), sum(queries[: run.stop]))
                out[own] = flash.paged_attention(q[own], cache, metadata, run, scale)
                del queries[run.start : run.stop]
            longest = max(queries, default=0)
        if longest:
            self._attend(out, q, cache, metadata, scale, window, longest)
        return out

    def _attend(
        self, out: Tensor, q: Tensor, cache: KVCache, metadata: AttentionMetadata, scale: float, window: int,
        longest: int,
    ) -> None:  # fmt: skip
        """Triton's attention, for the sequences that have at most `longest` queries."""
        tokens, heads, head_dim = q.shape
        sequences = metadata.block_tables.shape[0]
        group = heads // cache.heads
        # Short sequences use split-KV attention (flash-decoding), and the rest use tiled attention. A sequence is short
        # if its query rows fit one small tile. All count as short if even small tiles would not fill the GPU.
        underfills_gpu = sequences * cache.heads * cdiv(longest * group, SPLIT_ROWS) <= self.gpu.processors
        short = longest if underfills_gpu else min(longest, max(SPLIT_ROWS // group, 1))
        # A batch may lack these. The kernels still need pointers, which they never read.
        optional = metadata.horizons, metadata.run_starts
        horizons, run_starts = (metadata.context_lengths if x is None else x for x in optional)
        bidirectional = sum(x is not None for x in optional)
        tables = metadata.block_tables
        scales = cache.scales if isinstance(cache, Int8KVCache) else None
        inputs = (
            q, cache.keys, cache.values, scales, metadata.query_starts, metadata.context_lengths, tables, horizons,
            run_starts, tables.stride(0), bidirectional, window, float(scale), short,
        )  # fmt: skip
        shape = _stride(q), cache.heads, group, head_dim, 0 if scales is None else scales.stride(1)

        if longest > short:
            sizes = tiles.tiled(head_dim, q.element_size(), self.gpu.capability)
            programs = (tokens * group // sizes["ROWS"] + sequences) * cache.heads
            attention.tiled_attention[(programs,)](out, *inputs, longest, sequences, *shape, **sizes)
        if tokens <= (sequences - 1) * metadata.longest_query + short:  # With more, no sequence can be short.
            sizes = tiles.split(head_dim, q.element_size())
            programs = cdiv(short * group, SPLIT_ROWS) * cache.heads
            splits = min(cdiv(_PROGRAMS_PER_SM * self.gpu.processors, programs * sequences), attention.MAX_SPLITS)
            parts = q.new_empty(sequences, short, heads, splits, head_dim, dtype=torch.float32)
            log_weights = parts.new_empty(parts.shape[:-1])
            attention.split_attention[programs, sequences, splits](parts, log_weights, *inputs, *shape, **sizes)
            attention.merge_splits[heads, short, sequences](
                out, parts, log_weights, metadata.query_starts, splits, heads, head_dim, sizes["DIM"],
                attention.MAX_SPLITS,
            )  # fmt: skip

    def varlen_attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
        if self.flash and flash.takes(q, k, v):
            return flash.varlen_attention(q, k, v, segments, scale)
        tokens, heads, head_dim = q.shape
        count = len(segments.lengths)
        out = q.new_empty(q.shape)
        sizes = tiles.tiled(head_dim, q.element_size(), self.gpu.capability)
        attention.varlen_attention[tokens // sizes["ROWS"] + count, heads](
            out, q, k, v, segments.starts, float(scale), count, _stride(q), _stride(k), _stride(v),
            heads // k.shape[1], head_dim, **sizes,
        )  # fmt: skip
        return out


def _grouped_product(
    out: Tensor, x: Tensor, stack: Matrix, groups: Tensor, counts: Tensor, choices_per_row: int
) -> None:
    """Fill the rows of `out` whose choices are in `groups`, which has a row for each expert of `stack`."""
    experts, tokens = groups.shape
    sizes = (tiles.quantized_grouped if isinstance(stack, WordMatrix) else tiles.grouped)(experts, x.element_size())
    # An upper bound: the full tiles of rows, and a partial one for each expert that may have been chosen.
    row_tiles = len(out) // sizes["ROWS"] + min(experts, len(out))
    if isinstance(stack, WordMatrix):
        x = packing.arrange(x, stack) if stack.rotated else x
        quantized.quantized_grouped_product[(row_tiles * stack.padded_outputs // sizes["TILE"],)](
            out, x, quantized.tensors(stack), stack.order, groups, counts, tokens, _stride(x), choices_per_row, experts,
            x.shape[1], stack.outputs, *products.format_of(stack), **sizes,
        )  # fmt: skip
    else:
        moe.grouped_gemm[(row_tiles * cdiv(stack.outputs, sizes["COLUMNS"]),)](
            out, x, stack.weight, groups, counts, tokens, _stride(x), choices_per_row, *stack.weight.stride()[:2],
            experts, stack.inputs, stack.outputs, **sizes,
        )  # fmt: skip


def _norm(
    out: Tensor, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None,
    total: Tensor | None = None, y: Tensor | None = None, scale: float = 1,
) -> Tensor:  # fmt: skip
    heads = prod(x.shape[1:-1])
    width = x.shape[-1]
    sizes = tiles.heads(heads, width)
    rows.norm[x.shape[0], cdiv(heads, sizes["TILE_HEADS"])](
        out, total, x, y, weight, bias, float(scale), float(eps), _stride(out), _stride(x),
        0 if y is None else _stride(y), heads, width, **sizes,
    )  # fmt: skip
    return out


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, kv_heads: int, *cache: Tensor | None) -> None:
    tokens, heads, head_dim = x.shape
    sizes = tiles.heads(x.shape[1], x.shape[2] // 2)
    if any(table.dtype is not torch.float32 or table.shape != (tokens, head_dim // 2) for table in (cos, sin)):
        raise ValueError("Expected float32 cosines and sines, one for each pair of each token")
    rows.rotate[tokens, cdiv(heads, sizes["TILE_HEADS"])](
        x, cos.contiguous(), sin.contiguous(), *cache, _stride(x), heads - 2 * kv_heads, kv_heads, head_dim // 2,
        **sizes,
    )  # fmt: skip


def _state_slots(metadata: AttentionMetadata) -> tuple[Tensor, Tensor, Tensor, int]:
    return metadata.query_starts, metadata.block_tables, metadata.slots, metadata.block_tables.stride(0)


def _stride(x: Tensor) -> int:
    """The stride between rows. A tensor with gaps within its rows is refused, since a kernel would misread it."""
    strides = x.stride()
    if strides[-1] != 1 or (len(strides) == 3 and strides[1] != x.shape[2]):
        raise ValueError(f"Expected contiguous rows, not strides {strides}")
    return strides[0]
