"""An mmproj file's tensors under transformers' names, with what llama.cpp's converter did to them undone.

Each function raises KeyError for a tensor that it does not know.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foveal.checkpoint.gguf.decoder_layout import renamed
from foveal.checkpoint.gguf.header import StoredTensor
from foveal.checkpoint.gguf.recipe import Recipe, Swap

Recipes = dict[str, Recipe]

_SIGLIP = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
}
_SIGLIP_BLOCK = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
    **{f"ln{i}": f"layer_norm{i}" for i in (1, 2)},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_QWEN_BLOCK = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
_QWEN2_MERGER = {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"}
_GEMMA4_VISION_BLOCK = {
    **{f"attn_{x}": f"self_attn.{x}_proj.linear" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj.linear" for x in ("gate", "up", "down")},
    "attn_out": "self_attn.o_proj.linear",
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_GEMMA4_AUDIO_BLOCK = {
    **{f"attn_{x}": f"self_attn.{x}_proj.linear" for x in "qkv"},
    "attn_out": "self_attn.post.linear",
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "ln2": "norm_out",
    "conv_norm": "lconv1d.pre_layer_norm",
    "conv_pw1": "lconv1d.linear_start.linear",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "norm_conv": "lconv1d.conv_norm",
    "conv_pw2": "lconv1d.linear_end.linear",
    **{
        f"ffn_{stored}{suffix}": f"feed_forward{number}.{name}"
        for number, suffix in ((1, ""), (2, "_1"))
        for stored, name in {
            "norm": "pre_layer_norm",
            "up": "ffw_layer_1.linear",
            "down": "ffw_layer_2.linear",
            "post_norm": "post_layer_norm",
        }.items()
    },
}
_GEMMA4_PROJECTIONS = {
    "mm.input_projection": "embed_vision.embedding_projection",
    "mm.a.input_projection": "embed_audio.embedding_projection",
}


def tower_recipes(tensors: dict[str, StoredTensor], model_type: str, vision: dict[str, Any]) -> Recipes:
    """`vision` is the tower's config."""
    recipes = {name: Recipe.of(tensor) for name, tensor in _in_current_names(tensors).items()}
    return {f"model.{name}": recipe for name, recipe in _TOWERS[model_type](recipes, vision).items()}


def _in_current_names(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Split fused queries, keys and values. Older files also have `ffn_up` and `ffn_down` under each other's name."""
    result = {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(v\.blk\.\d+)\.ffn_(up|down)\.(weight|bias)", name):
            block, side, leaf = found.groups()
            up, norm = tensors.get(f"{block}.ffn_up.weight"), tensors.get(f"{block}.ln1.weight")
            is_swapped = up and norm and up.shape[-1] != norm.elements
            result[f"{block}.ffn_{'down' if side == 'up' else 'up'}.{leaf}" if is_swapped else name] = tensor
        elif ".attn_qkv." in name:
            rows = tensor.shape[0] // 3
            result |= {name.replace("qkv", x): tensor.rows(i * rows, rows) for i, x in enumerate("qkv")}
        else:
            result[name] = tensor
    return result


def _named(recipes: Recipes, outside: dict[str, str], **blocks: tuple[str, dict[str, str]]) -> Recipes:
    """`blocks` has, for the vision (v) or audio (a) blocks, their prefix and the names inside one."""
    result = {}
    for stored, recipe in recipes.items():
        # A clipped linear layer has four bounds, which are scalars beside its `linear` module.
        module, _, leaf = stored.rpartition(".")
        is_bound = bool(re.fullmatch(r"(in|out)put_(min|max)", leaf))
        key = f"{module}.weight" if is_bound else stored
        if (found := re.fullmatch(r"([va])\.blk\.(\d+)\.(.*)", key)) and found[1] in blocks:
            prefix, names = blocks[found[1]]
            name = f"{prefix}.{found[2]}.{renamed(found[3], names, stored)}"
        else:
            name = renamed(key, outside, stored)
        if is_bound:
            result[name.removesuffix("linear.weight") + leaf] = replace(recipe, shape=())
        else:
            result[name] = recipe
    return result


def _siglip(recipes: Recipes, prefix: str, projector: dict[str, str]) -> Recipes:
    outside = {stored: f"{prefix}.{name}" for stored, name in _SIGLIP.items()}
    return _named(recipes, outside | projector, v=(f"{prefix}.encoder.layers", _SIGLIP_BLOCK))


def _smolvlm(recipes: Recipes, vision: dict[str, Any]) -> Recipes:
    return _siglip(recipes, "vision_model", {"mm.model.fc": "connector.modality_projection.proj"})


def _gemma3(recipes: Recipes, vision: dict[str, Any]) -> Recipes:
    projector = {
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    }
    named = _siglip(recipes, "vision_tower", projector)
    return {name: replace(x, stored_as="x + 1") if "soft_emb_norm" in name else x for name, x in named.items()}


def _qwen(recipes: Recipes, outside: dict[str, str], mlp: dict[str, str]) -> Recipes:
    recipes = dict(recipes)
    for name in [name for name in recipes if ".attn_q." in name]:
        parts = tuple(recipes.pop(name.replace("attn_q", f"attn_{x}")).parts[0] for x in "qkv")
        recipes[name.replace("attn_q", "attn_qkv")] = Recipe(parts, (3 * parts[0].shape[0], *parts[0].shape[1:]))
    # The file has a 2D convolution for each of a patch's two frames.
    frames = tuple(recipes.pop(f"v.patch_embd.weight{suffix}").parts[0] for suffix in ("", ".1"))
    width, channels, side, _ = frames[0].shape
    shape = (width, channels, 2, side, side)
    recipes["v.patch_embd.weight"] = Recipe(frames, shape, side_by_side=True, columns=Swap(2, channels, side**2))
    named = _named(recipes, outside | {"v.patch_embd": "patch_embed.proj"}, v=("blocks", _QWEN_BLOCK | mlp))
    return {f"visual.{name}": recipe for name, recipe in named.items()}


def _qwen2_vl(recipes: Recipes, vision: dict[str, Any]) -> Recipes:
    return _qwen(recipes, _QWEN2_MERGER, {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"})


def _qwen25_vl(recipes: Recipes, vision: dict[str, Any]) -> Recipes:
    return _qwen(recipes, _QWEN2_MERGER, {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")})


def _qwen3_vl(recipes: Recipes, vision: dict[str, Any]) -> Recipes:
    outside = {"v.position_embd": "pos_embed", "v.post_ln": "merger.norm"}
    outside |= {"mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
    for index, depth in enumerate(vision.get("deepstack_visual_indexes") or ()):  # The file numbers them by block.
        for stored, name in ("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"):
            outside[f"v.deepstack.{depth}.{stored}"] = f"deepstack_merger_list.{index}.{name}"
    return _qwen(recipes, outside, {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"})


def _gemma4(recipes: Recipes, vision: dict[str, Any]) -> Recipes:
    front = "audio_tower.subsample_conv_projection"
    outside = _GEMMA4_PROJECTIONS | {
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "vision_tower.std_bias",
        "v.std_scale": "vision_tower.std_scale",
        **{f"a.conv1d.{i}": f"{front}.layer{i}.conv" for i in range(2)},
        **{f"a.conv1d.{i}.norm": f"{front}.layer{i}.norm" for i in range(2)},
        "a.input_projection": f"{front}.input_proj_linear",
        "a.pre_encode.out": "audio_tower.output_proj",
    }

    def undone(name: str, recipe: Recipe) -> Recipe:
        if name == "v.patch_embd.weight":  # The file has a convolution, with its channels first.
            width, channels, side, _ = recipe.shape
            return replace(recipe, shape=(width, channels * side**2), columns=Swap(channels, side**2))
        if name.endswith(".conv_dw.weight"):
            return replace(recipe, shape=(recipe.shape[0], 1, recipe.shape[-1]))
        return replace(recipe, stored_as="softplus(x)") if name.endswith(".per_dim_scale.weight") else recipe

    return _named(
        {name: undone(name, recipe) for name, recipe in recipes.items()},
        outside,
        v=("vision_tower.encoder.layers", _GEMMA4_VISION_BLOCK),
        a=("audio_tower.layers", _GEMMA4_AUDIO_BLOCK),
    )


def _gemma4_unified(recipes: Recipes, vision: dict[str, Any]) -> Recipes:
    outside = _GEMMA4_PROJECTIONS | {
        "v.patch_norm.1": "vision_embedder.patch_ln1",
        "v.patch_embd": "vision_embedder.patch_dense",
        "v.patch_norm.2": "vision_embedder.patch_ln2",
        "v.position_embd.weight": "vision_embedder.pos_embedding",
        "v.patch_norm.3": "vision_embedder.pos_norm",
    }

    def undone(name: str, recipe: Recipe) -> Recipe:
        channels_last = Swap(3, recipe.shape[-1] // 3)
        if name == "v.position_embd.weight":
            axes, positions, width = recipe.shape
            part = replace(recipe.parts[0], shape=(axes * positions, width))
            return Recipe((part,), (positions, axes, width), rows=Swap(axes, positions))
        if name == "v.patch_embd.weight":
            return replace(recipe, columns=channels_last)
        return replace(recipe, rows=channels_last) if name.startswith("v.patch_norm.1.") else recipe

    return _named({name: undone(name, recipe) for name, recipe in recipes.items()}, outside)


_TOWERS: dict[str, Callable[[Recipes, dict[str, Any]], Recipes]] = {
    "idefics3": _smolvlm,
    "smolvlm": _smolvlm,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
    "qwen2_vl": _qwen2_vl,
    "qwen2_5_vl": _qwen25_vl,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen3_vl),
}
