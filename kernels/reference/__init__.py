"""Every operation in plain PyTorch. This class defines them, and the other back ends override some."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.errors import StartupError
from foveal.kernels.layout import BLOCK_SIZE, AttentionMetadata, KVCache, Segments
from foveal.kernels.matrix import CompactMatrix, CompositeMatrix, Matrix
from foveal.kernels.quantization.compact import CompactWeight
from foveal.kernels.quantization.weight import QuantizedWeight, Weight
from foveal.kernels.reference import deltanet, int8_kv
from foveal.kernels.reference.int8_kv import Int8KVCache

__all__ = ["ACTIVATIONS", "Forward", "Kernels", "Matrix", "Routing"]

# Activation functions, by their names in checkpoints' configs.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}

# A forward pass. It takes each cache group's `AttentionMetadata`, then tensors with a row for each token, and returns a
# tensor with a row for each token.
Forward = Callable[..., Tensor]


@dataclass(frozen=True, slots=True)
class Routing:
    """How a router's logits choose experts."""

    scales: Tensor  # float32 [experts]: a factor on the weight of each routed expert.
    top_k: int
    renormalize: bool  # Whether the chosen experts' probabilities are rescaled to sum to 1.
    shared: int = 0  # The number of experts that every token uses. Their ids follow those of the routed experts.

    @property
    def experts(self) -> int:
        return len(self.scales)

    @property
    def choices(self) -> int:
        """The number of experts that run for each token."""
        return self.top_k + self.shared


class Kernels:
    """The kernel interface, and its reference implementation.

    Tensors are in `dtype` on `device`. Rows may be strided, but each row is contiguous.
    """

    name = "reference"
    quantization: str | None = None
    # Whether a product with a quantized weight takes its inputs as they are. Otherwise it may round them to 8 bits.
    exact_inputs = False
    kv_cache_dtype = "auto"  # Or "int8". It decides what `allocate_kv` makes.
    # Whether a weight that the checkpoint stores in 16 bits stays in 16 bits in memory, whatever the dtype.
    keeps_16_bits = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        # Layers call this before each large product, so that a process can give up or take back cores mid-pass.
        self.pace: Callable[[], None] = lambda: None

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def queued(self) -> bool:
        """Whether calls only queue work on the device and never wait for it, so that the host can run ahead."""
        return self.device.type == "cuda" and self.name != "reference"

    @property
    def packing(self) -> str:
        """Everything about these kernels that decides what `quantize` and `pack` make of a weight."""
        return f"{self.name} {self.dtype_name} {self.quantization}"

    def cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)

    def record(self, forward: Forward, groups: int, *inputs: Tensor) -> Forward:
        """A faster equivalent of `forward`, for calls with no more rows than `inputs`, whose values do not matter.

        `groups` is the number of cache groups. `forward` may only call these kernels and take views: a back end that
        records it raises an error on anything else. A result is valid until the next call.
        """
        return forward

    def quantize(self, weight: Tensor, bits: int = 8) -> Weight:
        """A dense weight as `quantization` asks for it. `bits` is the width that int4 gives this weight's codes."""
        return weight

    def pack(self, weight: Weight, bias: Tensor | None, exact: bool = False) -> Matrix:
        """Prepare a [outputs, inputs] weight, as the checkpoint has it, for `linear`. `exact` is never quantized."""
        outputs, inputs = weight.shape
        bias = None if bias is None else self.cast(bias)
        if isinstance(weight, Tensor):
            return Matrix(self.cast(weight), bias, inputs, outputs)
        compact = CompactWeight.of(weight, self.device)
        return CompactMatrix(compact.packed.codes, bias, inputs, outputs, compact)

    def pack_parts(self, weights: Sequence[Weight], bias: Tensor | None) -> Matrix:
        """Pack weights of different formats as one layer, with their outputs side by side."""
        biases = [None] * len(weights) if bias is None else bias.split([len(weight) for weight in weights])
        parts = tuple(self.pack(*pair) for pair in zip(weights, biases, strict=True))
        if len(parts) == 1:
            return parts[0]
        return CompositeMatrix(torch.empty(0), None, parts[0].inputs, sum(part.outputs for part in parts), parts)

    def linear(
        self, x: Tensor, matrix: Matrix, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """activation(x @ weight.T + bias) + residual, for x of [tokens, inputs]."""
        if isinstance(matrix, CompositeMatrix):
            y = torch.cat([self.linear(x, part) for part in matrix.parts], 1)
        else:
            y = F.linear(x, self._dense(matrix), matrix.bias)
        if activation:
            y = ACTIVATIONS[activation](y)
        return y if residual is None else y.add_(residual)

    def _dense(self, matrix: Matrix) -> Tensor:
        return matrix.compact.dequantize(self.dtype) if isinstance(matrix, CompactMatrix) else matrix.weight

    def gate(self, x: Tensor, activation: str) -> Tensor:
        """activation(first half of each row) * second half."""
        gate, up = x.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gate) * up

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate). x is [tokens, width], and `gate` the same or [tokens, 1]."""
        return x * torch.sigmoid(gate)

    def pack_stack(self, weights: Iterator[Weight], count: int) -> Matrix:
        """Pack `count` experts' weights of one shape, for `experts`. They are read one at a time, to save memory."""
        weight = next(weights)
        if isinstance(weight, QuantizedWeight):
            return self._pack_quantized_stack(chain([weight], weights), count)
        first = self.pack(weight, None)
        stack = self._empty_stack(first.weight, count)
        stack[0] = first.weight
        for slot, weight in zip(stack[1:], weights, strict=True):
            packed = self.pack(weight, None).weight
            if packed.dtype != stack.dtype:  # The packed layout depends on the dtype.
                raise StartupError("The checkpoint stores the experts of one layer in different dtypes.")
            slot.copy_(packed)
        return replace(first, weight=stack)

    def _pack_quantized_stack(self, weights: Iterator[Weight], count: int) -> Matrix:
        parts = tuple(self.pack(weight, None) for weight in weights)
        return CompositeMatrix(torch.empty(0), None, parts[0].inputs, parts[0].outputs, parts)

    def _empty_stack(self, weight: Tensor, count: int) -> Tensor:
        return weight.new_empty(count, *weight.shape)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """The ids (int32) and weights (float32) of each token's experts, both [tokens, routing.choices].

        The routed experts are the top k of a softmax over [tokens, experts] logits, and a tie goes to the lower id. The
        shared experts have a weight of 1 or, if `logits` has one more column, the sigmoid of that column. Every row
        gets distinct and valid ids, even a row of NaNs.
        """
        scores, gate = logits.to(torch.promote_types(logits.dtype, torch.float32)).tensor_split([routing.experts], 1)
        ids = scores.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
        probs = scores.gather(1, ids).softmax(1) if routing.renormalize else scores.softmax(1).gather(1, ids)
        shared_ids = routing.experts + torch.arange(routing.shared, device=ids.device).expand(len(ids), -1)
        shared_weights = gate.sigmoid() if gate.shape[1] else scores.new_ones(1)
        weights = torch.cat([probs * routing.scales[ids], shared_weights.expand(shared_ids.shape)], 1)
        return torch.cat([ids, shared_ids], 1).int(), weights.float()

    def experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, activation: str
    ) -> Tensor:
        """The weighted sum of each token's experts, each a gated MLP. `ids` and `weights` are the result of `route`."""
        outputs = x.new_empty(*ids.shape, down.outputs)

        def weight(stack: Matrix, expert: int) -> Tensor:
            return self._dense(stack.parts[expert]) if isinstance(stack, CompositeMatrix) else stack.weight[expert]

        for expert in ids.unique().tolist():
            tokens, choices = torch.where(ids == expert)
            gated = self.gate(F.linear(x[tokens], weight(gate_up, expert)), activation)
            outputs[tokens, choices] = F.linear(gated, weight(down, expert))
        return (outputs * weights[..., None]).sum(1).to(x.dtype)

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return x.add(y, alpha=scale)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """x * y, for x of [tokens, width]. y has the same shape, or is [width] and multiplies every row."""
        return x * y

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def add_rms_norm(self, x: Tensor, y: Tensor, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """x + y * scale, and the norm of that. Both are new tensors."""
        total = self.add(x, y, scale)
        return total, self.rms_norm(total, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> None:
        """An RMS norm of each head of [tokens, heads, head_dim], in place."""
        x.copy_(F.rms_norm(x, weight.shape, weight, eps))

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotary positions, in place. x is [tokens, heads, head_dim]; cos and sin, float32 [tokens, head_dim / 2]."""
        low, high = x.chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        x.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))

    def causal_conv(self, x: Tensor, weight: Tensor, windows: Tensor, metadata: AttentionMetadata) -> Tensor:
        """SiLU of a depthwise convolution of [tokens, channels] along each sequence.

        `weight` is float32 [width, channels], with the current token's tap last. `windows` is the recurrent state,
        [slots, width - 1, channels]: the latest inputs. `metadata` comes from `AttentionMetadata.for_states`.
        """
        return F.silu(deltanet.causal_conv(x, weight, windows, metadata)).to(x.dtype)

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, decay: Tensor, states: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Gated DeltaNet's recurrence along each sequence. The result is [tokens, heads, value_dim].

        A row of `qkv` has the queries, the keys and the values, and a key head may serve several value heads. A row of
        `gates` has each head's b and then each head's a. `decay` is float32 [2, heads]: a rate and a bias. With q and k
        of unit length, each token does this to a head's state S:

            S = exp(-rate * softplus(a + bias)) * S
            S = S + sigmoid(b) * outer(k, v - k @ S)
            output = q @ S / sqrt(key_dim)

        `states` is [slots, heads, key_dim, value_dim], though a back end may order a head's elements in its own way.
        `metadata` comes from `AttentionMetadata.for_states`.
        """
        return deltanet.gated_delta_rule(qkv, gates, decay, states, metadata).to(qkv.dtype)

    def norm_and_gate_heads(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
        """`norm_heads`, and then a product with SiLU of `gate`, [tokens, heads * head_dim], in place."""
        x.copy_(F.rms_norm(x, weight.shape, weight, eps) * F.silu(gate).view(x.shape))

    def kv_width(self, head_dim: int) -> int:
        """The elements that one head's key, or its value, takes in the cache, including any padding."""
        return head_dim

    def kv_bytes(self, head_dim: int) -> int:
        """The memory that one head's key, or its value, takes in the cache."""
        width = self.kv_width(head_dim)
        return width + int8_kv.SCALE_BYTES if self.kv_cache_dtype == "int8" else width * self.dtype.itemsize

    def allocate_kv(self, blocks: int, heads: int, head_dim: int) -> KVCache:
        slots = blocks * BLOCK_SIZE
        is_int8 = self.kv_cache_dtype == "int8"
        dtype = torch.int8 if is_int8 else self.dtype
        keys, values = torch.empty(2, slots, heads, head_dim, dtype=dtype, device=self.device)
        if is_int8:
            return Int8KVCache(keys, values, heads, scales=keys.new_empty(slots, heads, 2, dtype=torch.float32))
        return KVCache(keys, values, heads)

    def view_kv(self, cache: KVCache, heads: int, head_dim: int) -> KVCache:
        """The memory of `cache`, for heads of another shape. In a view, each block is one range of that memory.

        So if a token of one view is n times as wide as another's, its block b is the other's n blocks from n * b on.
        An 8-bit cache has scales only for heads whose `kv_width` is a multiple of the one that it was allocated with.
        """
        keys, values = (x.view(-1, heads, head_dim) for x in (cache.keys, cache.values))
        if isinstance(cache, Int8KVCache):
            return Int8KVCache(keys, values, heads, scales=cache.scales.view(len(keys), heads, -1, 2)[:, :, 0])
        return KVCache(keys, values, heads)

    def clear_block(self, cache: KVCache, block: int) -> None:
        for tensor in int8_kv.tensors_of(cache):
            tensor[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE].zero_()

    def copy_block(self, cache: KVCache, source: int, target: int) -> None:
        for tensor in int8_kv.tensors_of(cache):
            blocks = tensor.unflatten(0, (-1, BLOCK_SIZE))
            blocks[target] = blocks[source]

    def write_kv(self, k: Tensor, v: Tensor, cache: KVCache, metadata: AttentionMetadata) -> None:
        """Store the batch's [tokens, kv_heads, head_dim] keys and values in their slots."""
        real = metadata.slots >= 0
        slots = metadata.slots[real]
        if isinstance(cache, Int8KVCache):
            int8_kv.write(cache, slots, k[real], v[real])
        else:
            cache.keys[slots] = k[real]
            cache.values[slots] = v[real]

    def rotate_and_write(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: KVCache, metadata: AttentionMetadata
    ) -> None:
        """Rotate the queries of [tokens, heads + 2 * kv_heads, head_dim] in place, and store rotated keys and values.

        Afterwards, the keys' part of `qkv` is undefined.
        """
        keys, values = qkv.shape[1] - 2 * cache.heads, qkv.shape[1] - cache.heads
        self.rotate(qkv[:, :values], cos, sin)
        self.write_kv(qkv[:, keys:values], qkv[:, values:], cache, metadata)

    def paged_attention(
        self,
        q: Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        window: int = 0,
        causal: bool = False,
    ) -> Tensor:
        """Attention of [tokens, heads, head_dim] queries over the cache, which already holds their keys.

        A query attends to the keys before its entry in `metadata.horizons`, or causally if that is None or `causal` is
        set. With a sliding `window`, it attends to no key that is `window` or more tokens behind it, except
        those from its entry in `metadata.run_starts` on.
        """
        horizons = None if causal else metadata.horizons
        outputs = []
        starts = metadata.query_starts.tolist()
        offsets = torch.arange(BLOCK_SIZE, device=q.device)
        contexts = metadata.context_lengths.tolist()
        for (start, end), context, table in zip(pairwise(starts), contexts, metadata.block_tables, strict=True):
            slots = (table[:, None] * BLOCK_SIZE + offsets).flatten()[:context]
            keys = torch.arange(context, device=q.device)
            query_positions = keys[context - (end - start) :, None]
            mask = keys <= query_positions if horizons is None else keys < horizons[start:end, None]
            if window:
                first = query_positions - window + 1
                if not causal and metadata.run_starts is not None:
                    first = first.minimum(metadata.run_starts[start:end, None])
                mask &= keys >= first
            k, v = cache.keys[slots], cache.values[slots]
            if isinstance(cache, Int8KVCache):
                k, v = int8_kv.dequantize(k, v, cache.scales[slots], q.dtype)
            outputs.append(_attend(q[start:end], k, v, scale, mask))
        return torch.cat(outputs)

    def varlen_attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
        """Full attention within each segment of [tokens, heads, head_dim] inputs."""
        parts = zip(*(x.split(list(segments.lengths)) for x in (q, k, v)), strict=True)
        return torch.cat([_attend(query, keys, values, scale, None) for query, keys, values in parts])


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, head_dim]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)
