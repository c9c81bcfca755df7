"""The FLOPs and bytes that a model needs, counted from its config. A multiply-add counts as two FLOPs."""

from dataclasses import dataclass
from typing import Any

from foveal.checkpoint import Checkpoint
from foveal.families import Family
from foveal.records import Header, Media, Modality, Plan


@dataclass(frozen=True, slots=True)
class TowerWork:
    """A ViT, in which each of a tile's patches attends to all the others."""

    layers: int
    width: int
    inner: int
    patches: int  # In one tile.
    ends: int  # The multiply-adds for each patch in the patch embedding and the projector.

    @property
    def tile_flops(self) -> int:
        layer = self.width * (4 * self.width + 2 * self.inner + 2 * self.patches)
        return 2 * self.patches * (self.layers * layer + self.ends)

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        """The (rows, inputs, outputs) of one tile's matrix products."""
        rows, width, inner = self.patches, self.width, self.inner
        return [(rows, width, 3 * width), (rows, width, width), (rows, width, inner), (rows, inner, width)]


@dataclass(frozen=True, slots=True)
class Work:
    tower: TowerWork
    tiles: int  # In the workloads' picture.
    layer_weights: int  # Those that one token uses in all of the decoder's layers, so only its own experts.
    head_weights: int
    attention_width: int  # The width of the queries, summed over the layers that have attention.
    token_bytes: int  # One token's keys and values, in 16 bits.
    state_size: int = 0  # The elements of Gated DeltaNet's matrices, in all layers.
    has_experts: bool = False

    @property
    def step_bytes(self) -> int:
        """The 16-bit weights that one decode step reads. Keys, values and recurrent state are left out."""
        return 2 * (self.layer_weights + self.head_weights)

    def prompt_flops(self, pictures: int, tokens: float) -> float:
        """The FLOPs up to the first token.

        Attention in the decoder is causal, so it counts half. The delta rule multiplies each element of its state three
        times: to recall by the key, to update it, and to read by the query.
        """
        each_token = self.layer_weights + self.attention_width * tokens + 3 * self.state_size
        return pictures * self.tiles * self.tower.tile_flops + 2 * tokens * each_token

    def attention_flops(self, tokens: float) -> float:
        """Of `prompt_flops` for one picture, those that multiply no weight, and so stay in floating point."""
        tower = 4 * self.tiles * self.tower.layers * self.tower.width * self.tower.patches**2
        return tower + 2 * tokens * (self.attention_width * tokens + 3 * self.state_size)


def work_of(checkpoint: Checkpoint, size: tuple[int, int]) -> Work | None:
    """The work of a picture of this size. None for a model whose work is not counted here."""
    count = _COUNTERS.get(checkpoint.model_type)
    if not count or "vision_config" not in checkpoint.config:
        return None
    plan = Family.of(checkpoint).prompter().plan(Media(Modality.IMAGE, header=Header(*size)), {})
    return count(checkpoint.config["vision_config"], checkpoint.text_config, plan)


def _smolvlm(vision: dict[str, Any], text: dict[str, Any], plan: Plan) -> Work:
    width, hidden, layers = vision["hidden_size"], text["hidden_size"], text["num_hidden_layers"]
    patches = (vision["image_size"] // vision["patch_size"]) ** 2
    ends = width * (3 * vision["patch_size"] ** 2 + hidden)
    return Work(
        TowerWork(vision["num_hidden_layers"], width, vision["intermediate_size"], patches, ends),
        tiles=plan.rows * plan.columns + 1,
        layer_weights=layers * (_attention_weights(text) + _feed_forward_weights(text)),
        head_weights=text["vocab_size"] * hidden,
        attention_width=layers * _query_width(text),
        token_bytes=layers * _kv_bytes(text),
    )


def _qwen35(vision: dict[str, Any], text: dict[str, Any], plan: Plan) -> Work:
    width, hidden, merged = vision["hidden_size"], text["hidden_size"], vision["spatial_merge_size"] ** 2
    ends = width * (3 * vision["temporal_patch_size"] * vision["patch_size"] ** 2 + merged * width + hidden)
    recurrent = text["layer_types"].count("linear_attention")
    attending = text["num_hidden_layers"] - recurrent
    heads = text["linear_num_value_heads"]
    keys, values = text["linear_num_key_heads"] * text["linear_key_head_dim"], heads * text["linear_value_head_dim"]
    deltanet = hidden * (2 * keys + 3 * values + 2 * heads) + text["linear_conv_kernel_dim"] * (2 * keys + values)
    gated_attention = _attention_weights(text) + hidden * _query_width(text)
    mixers = recurrent * deltanet + attending * gated_attention
    return Work(
        TowerWork(vision["depth"], width, vision["intermediate_size"], plan.tokens * merged, ends),
        tiles=1,
        layer_weights=mixers + text["num_hidden_layers"] * _feed_forward_weights(text),
        head_weights=text["vocab_size"] * hidden,
        attention_width=attending * _query_width(text),
        token_bytes=attending * _kv_bytes(text),
        state_size=recurrent * text["linear_key_head_dim"] * values,
        has_experts="num_experts" in text,
    )


_COUNTERS = {"idefics3": _smolvlm, "smolvlm": _smolvlm, "qwen3_5": _qwen35, "qwen3_5_moe": _qwen35}


def _query_width(text: dict[str, Any]) -> int:
    return text["num_attention_heads"] * text["head_dim"]


def _kv_bytes(text: dict[str, Any]) -> int:
    return 2 * 2 * text["num_key_value_heads"] * text["head_dim"]


def _attention_weights(text: dict[str, Any]) -> int:
    return 2 * text["hidden_size"] * (_query_width(text) + text["num_key_value_heads"] * text["head_dim"])


def _feed_forward_weights(text: dict[str, Any]) -> int:
    if "num_experts" not in text:
        return 3 * text["hidden_size"] * text["intermediate_size"]
    used = text["num_experts_per_tok"] * text["moe_intermediate_size"] + text["shared_expert_intermediate_size"]
    return text["hidden_size"] * (3 * used + text["num_experts"] + 1)  # The router, and the shared expert's gate.
