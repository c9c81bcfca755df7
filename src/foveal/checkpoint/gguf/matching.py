"""Checks that a base model's config and tokenizer describe the model in some GGUF files."""

import math
import re
from collections.abc import Iterator
from typing import Any

from foveal.checkpoint.gguf.architectures import ARCHITECTURES
from foveal.checkpoint.gguf.header import GgufHeader, StoredTensor, tensors_of
from foveal.errors import StartupError

_MAX_CUT_ROWS = 256  # Gemma's embeddings are padded by 64 rows, which the converter removes.
_MAX_OTHER_TOKENS = 0.25  # The converter respells a few tokens, and invents names for unused ids.
# The file's metadata, after the architecture's name, and the decoder's config fields that must agree with it.
_DECODER_FIELDS = {
    "embedding_length": ("hidden_size",),
    "feed_forward_length": ("intermediate_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "expert_count": ("num_experts", "num_local_experts"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "ssm.state_size": ("linear_key_head_dim",),
    "ssm.group_count": ("linear_num_key_heads",),
    "ssm.time_step_rank": ("linear_num_value_heads",),
}

Fact = tuple[str, Any, Any]  # A config field's name, its value in the file, and its value in the config.


def check_model_type(model_type: str, header: GgufHeader) -> None:
    if model_type not in ARCHITECTURES:
        raise StartupError(
            f"The model type {model_type!r} is not supported in GGUF. These are: {', '.join(sorted(ARCHITECTURES))}."
        )
    if ARCHITECTURES[model_type].decoder != header.architecture:
        raise StartupError(f"It is a {model_type} model, and {header.name} holds a {header.architecture} model.")


def check_config(headers: list[GgufHeader], config: dict[str, Any]) -> None:
    """The arguments are as for `layout.recipes`. A value that either side leaves out is not compared."""
    facts = []
    if expected := ARCHITECTURES[config["model_type"]].projector:
        *headers, projector = headers
        kind = projector.metadata.get("clip.projector_type") or projector.metadata.get("clip.vision.projector_type")
        if kind != expected:
            raise StartupError(
                f"It needs an mmproj file of the type {expected}, and that of {projector.name} is {kind}."
            )
        facts = [(projector, fact) for fact in _tower_facts(projector, config)]
    facts = [(headers[0], fact) for fact in _decoder_facts(headers, config.get("text_config", config))] + facts
    for header, (name, stored, declared) in facts:
        are_numbers = isinstance(stored, int | float) and isinstance(declared, int | float)
        if are_numbers and not math.isclose(stored, declared, rel_tol=1e-6):
            raise StartupError(f"Its {name} is {declared}, and that of {header.name} is {stored:.7g}.")


def check_tokenizer(header: GgufHeader, tokenizer: dict[str, Any]) -> None:
    """`tokenizer` is the content of tokenizer.json, or empty."""
    vocabulary = (tokenizer.get("model") or {}).get("vocab")
    if not isinstance(vocabulary, dict):
        return
    sampled = {token: number for token, number in header.sampled_tokens.items() if number < len(vocabulary)}
    other = [token for token, number in sampled.items() if vocabulary.get(token) != number]
    if len(other) > _MAX_OTHER_TOKENS * len(sampled):
        token = other[0]
        raise StartupError(f"Its tokenizer is not that of {header.name}, whose token {sampled[token]} is {token!r}.")


def unmatched_rope_scaling(headers: list[GgufHeader], config: dict[str, Any]) -> str | None:
    """The files' RoPE scaling in words, if the config, as it is written, has none or another."""
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or config.get("rope_scaling") or {}
    rope = rope.get("full_attention", rope)
    first = headers[0]
    kind, factor = (first.metadata.get(f"{first.architecture}.rope.scaling.{key}") for key in ("type", "factor"))
    if kind != "none" and isinstance(factor, int | float) and factor not in (0, 1):
        kind = kind or "linear"  # llama.cpp's default.
        is_same_kind = kind == (rope.get("rope_type") or rope.get("type"))
        if not (is_same_kind and math.isclose(factor, rope.get("factor") or 1, rel_tol=1e-6)):
            return f"{kind} RoPE scaling by {factor:g}"
    if first.architecture == "llama" and "rope_freqs.weight" in tensors_of(headers) and not rope.get("factor"):
        return "llama3 RoPE scaling"
    return None


def _decoder_facts(headers: list[GgufHeader], text: dict[str, Any]) -> Iterator[Fact]:
    first = headers[0]
    tensors = tensors_of(headers)

    def stored(key: str) -> Any:
        return first.metadata.get(f"{first.architecture}.{key}")

    layers = _blocks(tensors, "blk") - (stored("nextn_predict_layers") or 0)
    yield "num_hidden_layers", layers, text.get("num_hidden_layers")
    for key, names in _DECODER_FIELDS.items():
        for name in names:
            yield name, stored(key), text.get(name)
    yield "head_dim", stored("attention.key_length_swa") or stored("attention.key_length"), text.get("head_dim")
    rope = text.get("rope_parameters") or {}
    yield "rope_theta", stored("rope.freq_base"), rope.get("full_attention", rope).get("rope_theta")
    if table := tensors.get("token_embd.weight"):
        rows, declared = table.shape[0], text["vocab_size"]
        is_cut = first.architecture.startswith("gemma") and 0 < declared - rows <= _MAX_CUT_ROWS
        yield "vocab_size", declared if is_cut else rows, declared


def _tower_facts(projector: GgufHeader, config: dict[str, Any]) -> Iterator[Fact]:
    vision = config["vision_config"]
    tensors = projector.tensors

    def stored(key: str) -> Any:
        return projector.metadata.get(f"clip.vision.{key}")

    yield "decoder's hidden_size", stored("projection_dim"), config.get("text_config", config)["hidden_size"]
    yield "patch_size", stored("patch_size"), vision.get("patch_size")
    yield "scale_factor", stored("projector.scale_factor"), config.get("scale_factor")
    if config["model_type"] == "gemma4_unified":  # Its tower has no blocks.
        return
    yield "tower's depth", _blocks(tensors, "v.blk"), vision.get("depth") or vision.get("num_hidden_layers")
    yield "tower's width", stored("embedding_length"), vision.get("embed_dim") or vision.get("hidden_size")
    heads = vision.get("num_heads") or vision.get("num_attention_heads")
    yield "tower's number of heads", stored("attention.head_count"), heads
    if up := tensors.get("v.blk.0.ffn_up.weight"):
        yield (
            "tower's intermediate_size",
            up.elements / (stored("embedding_length") or 1),
            vision.get("intermediate_size"),
        )
    if config["model_type"] in ("idefics3", "smolvlm", "gemma3"):
        yield "image_size", stored("image_size"), vision.get("image_size")
    yield "audio tower's depth", _blocks(tensors, "a.blk"), (config.get("audio_config") or {}).get("num_hidden_layers")


def _blocks(tensors: dict[str, StoredTensor], prefix: str) -> int:
    return len({found[0] for name in tensors if (found := re.match(rf"{re.escape(prefix)}\.\d+\.", name))})
