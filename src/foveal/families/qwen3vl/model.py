"""Qwen3-VL's tower and decoder."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.families.qwen2vl.model import EPS, NAMES, Merger, Qwen2VlTower, decoder
from foveal.families.qwen3moe.model import sparse_layers
from foveal.kernels.layout import Segments
from foveal.layers.decoder import Decoder
from foveal.layers.decoder_layer import dense_layer
from foveal.layers.linear import Linear
from foveal.layers.tower import Tower
from foveal.layers.vit import BlockConfig, LayerNorm
from foveal.layers.weights import Weights


class Qwen3VlTower(Qwen2VlTower):
    def block_config(self) -> BlockConfig:
        return replace(super().block_config(), names=replace(NAMES, up=("mlp.linear_fc1",), down="mlp.linear_fc2"))

    def load_extra_weights(self, vision: Weights) -> None:
        self.table = self.position_table(vision.stored("pos_embed.weight"))
        self.merger = _merger(vision / "merger")
        depths = self.deepstack_depths()
        self.deep_mergers = {depth: _merger(vision / f"deepstack_merger_list.{i}") for i, depth in enumerate(depths)}
        self.embedding_shape = (1 + len(depths), self.embedding_shape[1])

    def deepstack_depths(self) -> list[int]:
        """The blocks whose outputs are also merged and given to the decoder."""
        return self.config["deepstack_visual_indexes"]

    def encode(self, x: Tensor, coordinates: list[Tensor], segments: Segments) -> Tensor:
        self.add_positions(x, coordinates, self.table, align_corners=True)
        angles = self.angles(torch.cat(coordinates))
        deep = []
        for index, block in enumerate(self.blocks):
            x = block(x, segments, angles)
            if index in self.deep_mergers:
                deep.append(self.deep_mergers[index](x))
        return torch.stack([self.merger(x), *deep], 1)


def _merger(weights: Weights) -> Merger:
    norm = LayerNorm(weights / "norm", EPS)
    return Merger(norm, Linear.load(weights, "linear_fc1"), Linear.load(weights, "linear_fc2"))


def interleaved_axes(sections: Sequence[int], rotary_dim: int) -> tuple[int, ...]:
    """Interleaved M-RoPE: time, rows and columns take the frequencies in turn, and time takes any that are left."""
    return tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(rotary_dim // 2))


def load_tower(checkpoint: Checkpoint, weights: Weights) -> Tower:
    return Qwen3VlTower(checkpoint, weights)


def load_decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    config = checkpoint.text_config
    axes = interleaved_axes(config["rope_parameters"].get("mrope_section", (24, 20, 20)), config["head_dim"])
    streams = 1 + len(checkpoint.config["vision_config"]["deepstack_visual_indexes"])
    # With experts, transformers always renormalizes their weights, whatever `norm_topk_prob` says.
    has_experts = config["model_type"] == "qwen3_vl_moe_text"
    build_layer = sparse_layers(config, renormalize=True) if has_experts else dense_layer
    return decoder(checkpoint, weights, build_layer, rope_axes=axes, streams=streams)
