"""How many bits --quantization int4 gives each of a decoder's matrices.

A bit more divides a matrix's error by four, so it goes to the matrices that cost the most accuracy for their size.
With one kind at a time rounded to 4 bits in SmolLM2-135M, the KL divergence per weight, against that of the MLP's gate
and up projections, was 19 times as large for the values, 6 for the keys, 3 for the down projection and at most 1.4 for
the others.
"""

from collections.abc import Callable
from typing import Any

_NARROW = 1024  # A decoder under this width loses too much in 4 bits, and gets a bit more in all its layers.
_EXTRA_BITS = {
    "v_proj": 1,
    "down_proj": 1,
    # Gated DeltaNet's keys and values, its output, and its two small gates.
    "in_proj_qkv": 1,
    "out_proj": 1,
    "in_proj_a": 3,
    "in_proj_b": 3,
    # The small projections of per-layer embeddings.
    "per_layer_model_projection": 3,
    "per_layer_input_gate": 3,
    "per_layer_projection": 3,
}
_FIXED_BITS = {"lm_head": 5, "embed_tokens": 4, "embed_tokens_per_layer": 5}


def int4_bits(config: dict[str, Any]) -> Callable[[str], int]:
    """From a decoder's config, to a function of a module's full name."""
    base = 5 if config.get("hidden_size", _NARROW) < _NARROW else 4
    heads = config.get("num_attention_heads")
    shares_kv = (config.get("num_key_value_heads") or heads) != heads  # An error then reaches several query heads.

    def bits(name: str) -> int:
        kind = name.removesuffix(".weight").rpartition(".")[2]
        extra = _EXTRA_BITS.get(kind, 0) + (shares_kv and kind in ("k_proj", "v_proj"))
        return _FIXED_BITS.get(kind, min(base + extra, 8))

    return bits
