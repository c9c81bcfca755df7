"""The memory that a checkpoint's weights will take, estimated from its headers before any is loaded."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from foveal.checkpoint import Checkpoint, consolidated
from foveal.checkpoint.quantization import Scheme
from foveal.checkpoint.quantized_layers import QuantizedLayer, find_layers
from foveal.checkpoint.safetensors_header import TensorEntry
from foveal.layers.decoder_config import DecoderConfig
from foveal.layers.int4_bits import int4_bits

_INT8_BYTES = 1.03  # A parameter under int8 or fp8, with its share of the scales. A tower under int4 takes no more.
_SCALE_BITS = 0.35  # What int4's scales add to each code.

_DENSE_DTYPES = ("F16", "BF16", "F32", "F64")
_SCALE_BYTES = {"F32": 4, "F8_E4M3": 1}  # Other scales take 2.
# The tensors that tensor parallelism splits.
_SPLIT_TENSOR = re.compile(
    r"(?P<stack>(?:\w+\.)*)layers\.(?P<layer>\d+)\.(?:"
    r"(?P<keys>self_attn\.k_proj)\.weight"
    r"|(?P<values>self_attn\.v_proj)\.weight"
    r"|(?P<out>self_attn\.o_proj)\.weight"
    r"|(?P<dense>(?:self_attn|linear_attn|mlp)\.\w+_proj\w*)\.weight"
    r"|(?P<experts>(?:mlp\.|moe\.)?(?:experts|shared_experts?)\..*))"
)
# Tables stay as the checkpoint stores them, except for token embeddings under int4.
_TABLE = re.compile(r"embed_tokens|pos(ition)?_embed|embed_positions")


@dataclass(frozen=True, slots=True)
class _Weight:
    parameters: int
    dtype: str
    is_matrix: bool
    packed_bytes: int | None  # None unless it is quantized.


class WeightSizes:
    """The served weights of a checkpoint. A quantized layer counts once, under its dense weight's name."""

    def __init__(self, checkpoint: Checkpoint, quantization: str | None = None) -> None:
        """`quantization` is that of --quantization, which applies to the matrices that are not quantized yet."""
        self._checkpoint = checkpoint
        self._weights = _served_weights(checkpoint)
        tables = [name for name in self._weights if name.endswith("embed_tokens.weight")]
        if not checkpoint.generates:  # It loads no LM head.
            self._weights = {name: each for name, each in self._weights.items() if not name.endswith("lm_head.weight")}
        elif tables and not any(name.endswith("lm_head.weight") for name in self._weights):
            table = self._weights[tables[0]]
            if quantization or table.packed_bytes is not None:  # A tied head is then packed apart from the table.
                self._weights["lm_head.weight"] = table
        if quantization:
            self._quantize(quantization)

    def total(self, width: Callable[[str], int], shards: int = 1) -> int:
        """The bytes on the first of `shards` devices. `width` gives an unquantized parameter's, by its stored dtype."""

        def size(weight: _Weight) -> int:
            return weight.parameters * width(weight.dtype) if weight.packed_bytes is None else weight.packed_bytes

        return sum(map(size, self._weights.values())) - self._elsewhere(shards, size)

    def parameters_elsewhere(self, shards: int) -> int:
        """Under tensor parallelism, the number of decoder parameters that rank 0 does not hold."""
        return self._elsewhere(shards, lambda weight: weight.parameters)

    def _quantize(self, quantization: str) -> None:
        in_decoder = self._split_tensors() if quantization == "int4" else {}
        bits = int4_bits(self._checkpoint.text_config)
        for name, weight in self._weights.items():
            is_int4 = quantization == "int4" and (name in in_decoder or "lm_head" in name or "embed_tokens" in name)
            if weight.packed_bytes is None and weight.is_matrix and (is_int4 or not _TABLE.search(name)):
                width = (bits(name) + _SCALE_BITS) / 8 if is_int4 else _INT8_BYTES
                self._weights[name] = replace(weight, packed_bytes=int(weight.parameters * width))

    def _split_tensors(self) -> dict[str, tuple[int, str]]:
        """The decoder's projections, each with its layer and its group in `_SPLIT_TENSOR`."""
        stacks: dict[str, dict[str, tuple[int, str]]] = defaultdict(dict)
        for name in self._weights:
            if found := _SPLIT_TENSOR.fullmatch(name):
                stacks[found["stack"]][name] = int(found["layer"]), found.lastgroup or ""
        # A tower may have layers with the same names, but fewer parameters.
        candidates = (stack for stack in stacks.values() if any(part == "out" for _, part in stack.values()))
        return max(candidates, key=lambda stack: sum(self._weights[name].parameters for name in stack), default={})

    def _elsewhere(self, shards: int, size: Callable[[_Weight], int]) -> int:
        if shards == 1:
            return 0
        config = DecoderConfig.of(self._checkpoint.text_config)
        parts: dict[tuple[int, str], list[_Weight]] = defaultdict(list)
        for name, (layer, part) in self._split_tensors().items():
            if layer < config.layers:
                parts[layer, part].append(self._weights[name])
        elsewhere = 0
        for (layer, part), weights in parts.items():
            pieces = shards
            if part in ("keys", "values"):  # A KV head is never split. The number of heads may differ by layer.
                (keys,), (out,) = parts[layer, "keys"], parts[layer, "out"]
                pieces = min(shards, config.heads * keys.parameters // out.parameters)
            whole = sum(map(size, weights))
            elsewhere += whole - whole // pieces
        return elsewhere


def _served_weights(checkpoint: Checkpoint) -> dict[str, _Weight]:
    config = checkpoint.declared
    tensors = {name: entry for name, entry in checkpoint.tensors.items() if checkpoint.is_served(name)}
    if checkpoint.is_consolidated:
        tensors = {consolidated.tensor_name(name, config): entry for name, entry in tensors.items()}
    scheme = Scheme.of(config)
    layers = find_layers(tensors, scheme)
    consumed = {name for layer in layers.values() for name in layer.tensors.values()}
    weights = {name: _stored(entry) for name, entry in tensors.items() if name not in consumed}
    return weights | {name: _quantized(layer, tensors, scheme) for name, layer in layers.items()}


def _stored(entry: TensorEntry) -> _Weight:
    """A tensor in any other dtype than a plain float's, such as one of GGUF's block types, keeps its file's bytes."""
    packed = None if entry["dtype"] in _DENSE_DTYPES else entry["data_offsets"][1] - entry["data_offsets"][0]
    return _Weight(math.prod(entry["shape"]), entry["dtype"], len(entry["shape"]) > 1, packed)


def _quantized(layer: QuantizedLayer, tensors: dict[str, TensorEntry], scheme: Scheme) -> _Weight:
    """In memory each row has its own scales, even if the file has one for a block of rows."""
    has_zeros = "zeros" in layer.tensors and not scheme.symmetric
    per_group = _SCALE_BYTES.get(tensors[layer.tensors["scales"]]["dtype"], 2) + has_zeros
    row = -(-layer.inputs * layer.bits // 8) + layer.groups * per_group
    return _Weight(math.prod(layer.shape), "", True, math.prod(layer.shape[:-1]) * row)
