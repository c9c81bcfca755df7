"""The decoder's tensors under transformers' names, with what llama.cpp's converter did to them undone."""

import re
from dataclasses import replace
from typing import Any

from foveal.checkpoint.gguf.header import StoredTensor
from foveal.checkpoint.gguf.recipe import Recipe, Swap

# A key is a whole name, or a module's name before `.weight` or `.bias`.
_OUTSIDE_LAYERS = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GEMMA_LAYER = _LAYER | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_NORMS_PLUS_ONE = ("gemma3", "qwen35", "qwen35moe")


def decoder_recipes(
    tensors: dict[str, StoredTensor], architecture: str, text: dict[str, Any], body: str
) -> dict[str, Recipe]:
    """`text` is the decoder's config, and `body` the prefix of its names. Raises KeyError for an unknown tensor."""
    layer_names = _GEMMA_LAYER if architecture.startswith("gemma") else _LAYER
    recipes = {}
    for stored, recipe in _with_experts_fused(_unfused(tensors, architecture)).items():
        if found := re.fullmatch(r"blk\.(\d+)\.(.*)", stored):
            if int(found[1]) >= text["num_hidden_layers"]:  # The layers for multi-token prediction follow the others.
                continue
            name = f"{body}layers.{found[1]}.{renamed(found[2], layer_names, stored)}"
        elif stored == "rope_freqs.weight":  # The config gives the same scaling.
            continue
        elif stored == "output.weight":
            name = "lm_head.weight"
        else:
            name = body + renamed(stored, _OUTSIDE_LAYERS, stored)
        recipes[name] = _undone(name, recipe, architecture, text)
    return recipes


def renamed(name: str, names: dict[str, str], whole: str) -> str:
    """Look `name`, the end of the tensor name `whole`, up in a table of names and modules."""
    if name in names:
        return names[name]
    module, _, leaf = name.rpartition(".")
    if module not in names or leaf not in ("weight", "bias"):
        raise KeyError(whole)
    return f"{names[module]}.{leaf}"


def _unfused(tensors: dict[str, StoredTensor], architecture: str) -> dict[str, StoredTensor]:
    """Split the projections that some versions and options of the converter concatenate."""
    result = {}
    for name, tensor in tensors.items():
        found = re.fullmatch(r"(blk\.\d+)\.(attn_qkv|attn_qkv_gate|ssm_beta_alpha)\.(weight|bias)", name)
        if not found:
            result[name] = tensor
            continue
        layer, module, leaf = found.groups()
        rows = tensor.shape[0]
        sizes = {module: rows}  # In a Gated DeltaNet layer, transformers has one `attn_qkv` too.
        if module == "ssm_beta_alpha":
            sizes = {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
        elif module == "attn_qkv_gate" and (out := tensors.get(f"{layer}.ssm_out.weight")):
            sizes = {"attn_qkv": rows - out.shape[1], "attn_gate": out.shape[1]}
        elif module == "attn_qkv" and (out := tensors.get(f"{layer}.attn_output.weight")):
            queries = out.shape[1] * (2 if architecture.startswith("qwen35") else 1)  # A gate follows each head.
            sizes = {"attn_q": queries, "attn_k": (rows - queries) // 2, "attn_v": (rows - queries) // 2}
        start = 0
        for part, count in sizes.items():
            result[f"{layer}.{part}.{leaf}"] = tensor.rows(start, count)
            start += count
    return result


def _with_experts_fused(tensors: dict[str, StoredTensor]) -> dict[str, Recipe]:
    """transformers has each expert's gate and up projections in one matrix."""
    recipes = {name: Recipe.of(tensor) for name, tensor in tensors.items()}
    for name, gate in tensors.items():
        if name.endswith(".ffn_gate_exps.weight") and (up := name.replace("_gate_", "_up_")) in tensors:
            del recipes[name], recipes[up]
            experts, width, hidden = gate.shape
            recipes[name.replace("_gate_", "_gate_up_")] = Recipe((gate, tensors[up]), (experts, 2 * width, hidden))
    return recipes


def _undone(name: str, recipe: Recipe, architecture: str, text: dict[str, Any]) -> Recipe:
    if ".experts." in name:
        return replace(recipe, is_stack=True)
    if ".linear_attn." in name:
        return _in_delta_net(name.partition(".linear_attn.")[2], recipe, text)
    if name.endswith("norm.weight") and architecture in _NORMS_PLUS_ONE:
        return replace(recipe, stored_as="x + 1")
    if name.endswith("shared_expert_gate.weight"):  # A file may leave out a leading axis of one.
        return replace(recipe, shape=(1, recipe.shape[-1]))
    if architecture == "llama" and re.search(r"\.[qk]_proj\.", name):  # ggml's RoPE pairs adjacent features.
        head_dim = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        return replace(recipe, rows=Swap(head_dim // 2, 2))
    if re.search(r"(embed_tokens\w*|lm_head)\.weight", name):  # Gemma's rows past the tokenizer's last word are cut.
        rows, columns = recipe.shape
        missing = max(text["vocab_size"] - rows, 0)
        return replace(recipe, shape=(rows + missing, columns), zero_rows=missing)
    return recipe


def _in_delta_net(name: str, recipe: Recipe, text: dict[str, Any]) -> Recipe:
    """transformers groups the value heads by their key head. The file has every key head's first, then its second."""
    key_heads = text["linear_num_key_heads"]
    heads = Swap(text["linear_num_value_heads"] // key_heads, key_heads)
    values = replace(heads, inner=text["linear_value_head_dim"])
    after_keys = replace(values, start=2 * key_heads * text["linear_key_head_dim"])
    match name:
        case "in_proj_qkv.weight":
            return replace(recipe, rows=after_keys)
        case "conv1d.weight":
            return replace(recipe, rows=after_keys, shape=(recipe.shape[0], 1, recipe.shape[-1]))
        case "in_proj_z.weight":
            return replace(recipe, rows=values)
        case "in_proj_a.weight" | "in_proj_b.weight" | "dt_bias":
            return replace(recipe, rows=heads)
        case "A_log":
            return replace(recipe, rows=heads, stored_as="-exp(x)")
        case "out_proj.weight":
            return replace(recipe, columns=values)
    return recipe
