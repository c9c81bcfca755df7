"""Per-layer embeddings, as in Gemma 4's small models: a token has a short vector of its own for every layer.

The vector is the sum of a row of a large table and a projection of the token's ordinary embedding. Only the first
tensor-parallel rank sees token ids, and a CUDA graph takes only embeddings, so the table's row travels as extra columns
of the token's embedding.
"""

import torch
from torch import Tensor

from foveal.layers.decoder_config import DecoderConfig
from foveal.layers.embedding import load_table, look_up
from foveal.layers.linear import Linear
from foveal.layers.norm import load_norm_weight
from foveal.layers.weights import Weights

_HALF_VARIANCE = 2**-0.5  # Scales the sum of the two parts.


class PerLayerEmbeddings:
    """Makes the vectors of all layers."""

    def __init__(self, config: DecoderConfig, body: Weights) -> None:
        self._kernels = body.kernels
        self._dim = config.per_layer_dim
        self.width = config.layers * config.per_layer_dim
        self._projection = Linear.load(body, "per_layer_model_projection")
        self._norm = load_norm_weight(config, body / "per_layer_projection_norm") * _HALF_VARIANCE
        self._eps = config.eps * config.hidden  # The same as dividing the norm's input by the square root of `hidden`.
        self._table_scale = torch.tensor(self._dim**0.5, dtype=self._kernels.dtype).item() * _HALF_VARIANCE
        if body.shard.share.index == 0:
            self.table = load_table(body, "embed_tokens_per_layer.weight")

    def look_up(self, token_ids: Tensor) -> Tensor:
        return look_up(self._kernels, self.table, token_ids)

    def __call__(self, embeddings: Tensor, looked_up: Tensor) -> Tensor:
        """From [tokens, hidden] and the table's [tokens, width] to [tokens, layers, per_layer_dim]."""
        projected = self._projection(embeddings)
        self._kernels.norm_heads(projected.unflatten(1, (-1, self._dim)), self._norm, self._eps)
        return self._kernels.add(projected, looked_up, self._table_scale).unflatten(1, (-1, self._dim))


class PerLayerGate:
    """One layer's use of its vector: the residual stream gates it, and the result is projected back and normalised."""

    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        self._kernels = weights.kernels
        self._config = config
        self._gate = Linear.load(weights, "per_layer_input_gate")
        self._projection = Linear.load(weights, "per_layer_projection")
        self._norm = load_norm_weight(config, weights / "post_per_layer_input_norm")

    def __call__(self, residual: Tensor, vectors: Tensor) -> Tensor:
        """From [tokens, hidden] and [tokens, per_layer_dim] to the update of the residual stream."""
        gated = self._kernels.multiply(self._gate(residual, self._config.activation), vectors)
        return self._kernels.rms_norm(self._projection(gated), self._norm, self._config.eps)
