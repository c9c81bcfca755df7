"""PaddleOCR-VL's tower. Its decoder has Qwen2-VL's M-RoPE and weight names."""

import torch
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.families.qwen2vl.image_tower import ImageGridTower
from foveal.families.qwen2vl.model import Merger, load_decoder
from foveal.kernels.layout import Segments
from foveal.layers.linear import Linear
from foveal.layers.tower import Tower
from foveal.layers.vit import Block, BlockConfig, LayerNorm
from foveal.layers.weights import Weights

__all__ = ["load_decoder", "load_tower"]

_PROJECTOR_EPS = 1e-5


class PaddleOcrTower(ImageGridTower):
    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        config = checkpoint.config["vision_config"]
        vision = weights.holding("post_layernorm.weight", "visual.vision_model")
        block = BlockConfig(config["num_attention_heads"], config["hidden_act"], config["layer_norm_eps"])
        blocks = [Block(block, vision / f"encoder.layers.{i}") for i in range(config["num_hidden_layers"])]
        super().__init__(checkpoint, Linear.load(vision, "embeddings.patch_embedding"), blocks)
        self.table = self.position_table(vision.stored("embeddings.position_embedding.weight"))
        vision.ignore(["embeddings.packing_position_embedding.weight"])  # Published, but not used in inference.
        self.norm = LayerNorm(vision / "post_layernorm", block.eps)
        projector = weights.holding("pre_norm.weight", "mlp_AR", "projector")
        pre_norm = LayerNorm(projector / "pre_norm", _PROJECTOR_EPS)
        self.merger = Merger(pre_norm, Linear.load(projector, "linear_1"), Linear.load(projector, "linear_2"))

    def encode(self, x: Tensor, coordinates: list[Tensor], segments: Segments) -> Tensor:
        self.add_positions(x, coordinates, self.table, align_corners=False)
        angles = self.angles(torch.cat(coordinates))
        for block in self.blocks:
            x = block(x, segments, angles)
        return self.merger(self.norm(x))[:, None]


def load_tower(checkpoint: Checkpoint, weights: Weights) -> Tower:
    return PaddleOcrTower(checkpoint, weights)
