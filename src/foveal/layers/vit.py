"""The blocks of a vision transformer, over tiles packed end to end with no padding."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.kernels.layout import Segments
from foveal.layers.linear import Linear
from foveal.layers.weights import Weights

_QK_EPS = 1e-6
_ALIGNMENT = 16
# The MLP runs on at most this many rows at a time. Its activations are several times as wide as the block's, and would
# otherwise set the peak memory.
_MLP_ROWS = 8192


class LayerNorm:
    def __init__(self, weights: Weights, eps: float) -> None:
        self.kernels = weights.kernels
        self.weight = weights["weight"]
        self.bias = weights["bias"]
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.layer_norm(x, self.weight, self.bias, self.eps)


class RmsNorm:
    def __init__(self, weights: Weights, eps: float) -> None:
        self.kernels = weights.kernels
        self.weight = weights["weight"]
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)


@dataclass(frozen=True, slots=True)
class BlockNames:
    """A block's weight names. The defaults are CLIP's and SigLIP's."""

    attention_norm: str = "layer_norm1"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # One name if they are fused.
    out: str = "self_attn.out_proj"
    mlp_norm: str = "layer_norm2"
    up: tuple[str, ...] = ("mlp.fc1",)  # Two names, gate and up, for a gated MLP.
    down: str = "mlp.fc2"
    qk_norms: tuple[str, ...] = ()  # RMS norms of the queries and of the keys, each across all heads.
    scales: tuple[str, ...] = ()  # LayerScale tensors: one for attention's output and one for the MLP's.


@dataclass(frozen=True, slots=True)
class BlockConfig:
    heads: int
    activation: str
    eps: float
    names: BlockNames = BlockNames()
    norm: type[LayerNorm | RmsNorm] = LayerNorm


class Block:
    """Pre-norm attention and MLP."""

    def __init__(self, config: BlockConfig, weights: Weights) -> None:
        self.config = config
        self.kernels = weights.kernels
        names = config.names
        self.attention_norm = config.norm(weights / names.attention_norm, config.eps)
        self.qkv = Linear.load(weights, *names.qkv)
        self.out = Linear.load(weights, names.out)
        self.mlp_norm = config.norm(weights / names.mlp_norm, config.eps)
        self.up, self.down = _mlp(weights, names)
        self.qk_norms = [weights[f"{name}.weight"] for name in names.qk_norms]
        scales: list[Tensor | None] = [weights[name] for name in names.scales]
        self.attention_scale, self.mlp_scale = scales or [None, None]

    def __call__(self, x: Tensor, segments: Segments, angles: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """x is [patches, width]. `angles` are rotary cosines and sines, each float32 [patches, head_dim / 2]."""
        x = self._attend(x, segments, angles)
        if len(x) <= _MLP_ROWS:
            return self._feed_forward(x)
        for part in x.split(_MLP_ROWS):
            part.copy_(self._feed_forward(part))
        return x

    def _attend(self, x: Tensor, segments: Segments, angles: tuple[Tensor, Tensor] | None) -> Tensor:
        config = self.config
        kernels = self.kernels
        patches, width = x.shape
        head_dim = width // config.heads
        qkv = self.qkv(self.attention_norm(x)).view(patches, -1, head_dim)
        for index, weight in enumerate(self.qk_norms):
            kernels.norm_heads(qkv.view(patches, 3, width)[:, index : index + 1], weight, _QK_EPS)
        if angles:
            kernels.rotate(qkv[:, : 2 * config.heads], *angles)
        q, k, v = qkv.chunk(3, 1)
        attended = kernels.varlen_attention(q, k, v, segments, head_dim**-0.5).reshape(patches, width)
        return _add(x, self.out, attended, self.attention_scale)

    def _feed_forward(self, x: Tensor) -> Tensor:
        config = self.config
        kernels = self.kernels
        if len(config.names.up) == 1:
            return _add(x, self.down, self.up(self.mlp_norm(x), config.activation), self.mlp_scale)
        return _add(x, self.down, kernels.gate(self.up(self.mlp_norm(x)), config.activation), self.mlp_scale)


def _mlp(weights: Weights, names: BlockNames) -> tuple[Linear, Linear]:
    """Load the MLP's up and down projections.

    A dense MLP's hidden width is padded with zeros, since a GPU's fastest matrix products need aligned rows.
    Qwen2.5-VL's is 3420.
    """
    padding = -weights.shape(f"{names.down}.weight")[1] % _ALIGNMENT
    is_quantized = weights.kernels.quantization or any(
        weights.is_quantized(f"{x}.weight") for x in (*names.up, names.down)
    )
    if is_quantized or not padding:
        return Linear.load(weights, *names.up), Linear.load(weights, names.down)

    def bias(layers: tuple[str, ...], padding: int) -> Tensor | None:
        if f"{layers[0]}.bias" not in weights:
            return None
        return torch.cat([F.pad(weights.stored(f"{name}.bias"), (0, padding)) for name in layers])

    up = torch.cat([F.pad(weights.stored(f"{name}.weight"), (0, 0, 0, padding)) for name in names.up])
    down = F.pad(weights.stored(f"{names.down}.weight"), (0, padding))
    return Linear(weights.kernels, up, bias(names.up, padding)), Linear(weights.kernels, down, bias((names.down,), 0))


def _add(residual: Tensor, linear: Linear, x: Tensor, scale: Tensor | None) -> Tensor:
    """residual + linear(x) * scale. Folding the scale into the weights would round them again, or need float32."""
    return linear(x, residual=residual) if scale is None else torch.addcmul(residual, linear(x), scale)
