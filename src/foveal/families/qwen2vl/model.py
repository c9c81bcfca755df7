"""Qwen2-VL's tower and weight names, on which the later versions build."""

import math
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.families.qwen2vl.prompt import processors
from foveal.kernels.layout import Segments
from foveal.kernels.transfer import upload
from foveal.layers.decoder import Decoder, DecoderConfig, LayerBuilder
from foveal.layers.decoder_layer import dense_layer
from foveal.layers.linear import Linear
from foveal.layers.pixels import Patches, resize
from foveal.layers.tower import Content, Tile, Tower
from foveal.layers.vit import Block, BlockConfig, BlockNames, LayerNorm, RmsNorm
from foveal.layers.weights import Weights
from foveal.records import Modality, Plan

EPS = 1e-6
NAMES = BlockNames("norm1", ("attn.qkv",), "attn.proj", "norm2")


@dataclass(frozen=True, slots=True)
class Merger:
    """Merges each square of patches into one token.

    Its norm covers one patch or a whole square, depending on the length of the norm's weight.
    """

    norm: LayerNorm | RmsNorm
    up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(self.norm(x.view(-1, len(self.norm.weight))).view(-1, self.up.matrix.inputs), "gelu"))


class Qwen2VlTower:
    """Attention spans an image or one group of frames, so each is a tile: uint8 [frames, height, width, 3]."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        config = self.config = checkpoint.main_config["vision_config"]
        self.device = weights.kernels.device
        self.processors = processors(checkpoint)
        self.patch = config["patch_size"]
        self.merge = config["spatial_merge_size"]
        self.group = config["temporal_patch_size"]
        self.embedding_shape = (1, checkpoint.text_config["hidden_size"])

        vision = weights / ("visual" if "visual.patch_embed.proj.weight" in weights else "model.visual")
        self.patches = {key: Patches(weights.kernels, value, self.patch) for key, value in self.processors.items()}
        self.embed = Linear.load(vision, "patch_embed.proj")
        self.blocks = [Block(self.block_config(), vision / f"blocks.{i}") for i in range(config["depth"])]
        self.load_extra_weights(vision)
        # Half of a head's features. One half encodes the patch's row, and the other its column.
        half = self.embed.matrix.outputs // config["num_heads"] // 2
        theta = (config.get("rope_parameters") or {}).get("rope_theta", 10000.0)
        self.frequencies = (1.0 / theta ** (torch.arange(0, half, 2, dtype=torch.float32) / half)).to(self.device)

    def block_config(self) -> BlockConfig:
        return BlockConfig(self.config["num_heads"], self.config["hidden_act"], EPS, NAMES)

    def load_extra_weights(self, vision: Weights) -> None:
        norm = self.block_config().norm(vision / "merger.ln_q", EPS)
        self.merger = Merger(norm, Linear.load(vision, "merger.mlp.0"), Linear.load(vision, "merger.mlp.2"))

    def tiles(self, content: Content, plan: Plan) -> list[Tile]:
        (size,) = plan.sizes
        resample = self.processors[content.modality]["resample"]
        frames = (resize(frame, size, resample) for frame in content.frames)
        groups = iter(lambda: list(islice(frames, self.group)), [])
        tokens = size.width * size.height // (self.patch * self.merge) ** 2
        return [Tile(torch.stack(group), tokens, (content.modality.value,)) for group in groups]

    def forward(self, tiles: list[Tile]) -> Tensor:
        coordinates = [self.patch_coordinates(tile) for tile in tiles]
        runs = groupby(tiles, lambda tile: (tile.data.shape, tile.parameters))
        x = self.embed(torch.cat([self.pixel_values(*run) for _, run in runs]))
        return self.encode(x, coordinates, Segments.of(list(map(len, coordinates)), self.device))

    def encode(self, x: Tensor, coordinates: list[Tensor], segments: Segments) -> Tensor:
        """From embedded patches to [tokens, streams, hidden]."""
        angles = self.angles(torch.cat(coordinates))
        for block in self.blocks:
            x = block(x, segments, angles)
        return self.merger(x)[:, None]

    def patch_coordinates(self, tile: Tile) -> Tensor:
        """Each patch's row and column, as [patches, 2] on the host. The patches of one token are adjacent."""
        rows, columns = (torch.arange(n // self.patch) for n in tile.data.shape[1:3])
        return self._by_token(torch.cartesian_prod(rows, columns), len(columns))

    def pixel_values(self, *tiles: Tile) -> Tensor:
        """[patches, 3 * group * patch * patch] for same-shaped tiles, ordered as in `patch_coordinates`.

        The last frame is repeated to fill a short group.
        """
        count, _, width, _ = tiles[0].data.shape
        patches = self.patches[Modality(int(tiles[0].parameters[0]))](*(tile.data for tile in tiles))
        frames = list(patches.view(len(tiles), count, -1, 3, self.patch**2).unbind(1))
        frames += frames[-1:] * (self.group - count)
        return self._by_token(torch.stack(frames, 3).flatten(2).flatten(0, 1), width // self.patch)

    def angles(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        angles = (upload(coordinates, self.device)[:, :, None] * self.frequencies).flatten(1)
        return angles.cos(), angles.sin()

    def position_table(self, stored: Tensor) -> Tensor:
        """A square table of learned positions as [1, width, side, side], for `add_positions`.

        Its channels are last in memory. `interpolate` keeps that layout, so its result needs no transposing copy.
        """
        side = math.isqrt(len(stored))
        return stored.to(self.device, torch.float32).view(1, side, side, -1).permute(0, 3, 1, 2)

    def add_positions(self, x: Tensor, coordinates: list[Tensor], table: Tensor, align_corners: bool) -> None:
        """Stretch the table over each tile's grid, and add it to the embedded patches in place."""
        first = 0
        for (rows, columns), run in groupby((part[-1] + 1).tolist() for part in coordinates):
            stretched = F.interpolate(table, (rows, columns), mode="bilinear", align_corners=align_corners)
            positions = self._by_token(stretched[0].flatten(1).T, columns)
            end = first + len(list(run)) * len(positions)
            x[first:end].view(-1, *positions.shape).add_(positions)
            first = end

    def _by_token(self, patches: Tensor, columns: int) -> Tensor:
        squares = patches.view(-1, self.merge, columns // self.merge, self.merge, patches.shape[1])
        return squares.transpose(1, 2).reshape(patches.shape)


def decoder(
    checkpoint: Checkpoint, weights: Weights, build_layer: LayerBuilder = dense_layer, **overrides: Any
) -> Decoder:
    body = weights / ("model" if "model.norm.weight" in weights else "model.language_model")
    return Decoder(DecoderConfig.of(checkpoint.text_config, **overrides), body, weights / "lm_head", build_layer)


def load_tower(checkpoint: Checkpoint, weights: Weights) -> Tower:
    return Qwen2VlTower(checkpoint, weights)


def load_decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """M-RoPE gives the highest frequencies to time, the next to rows, and the lowest to columns."""
    sections = checkpoint.text_config["rope_parameters"].get("mrope_section", (16, 24, 24))
    return decoder(checkpoint, weights, rope_axes=tuple(axis for axis, n in enumerate(sections) for _ in range(n)))
