"""The decoder: token embeddings, a stack of layers that the family chooses, and the LM head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foveal.kernels.reference import Matrix
from foveal.layers.batch import Batch
from foveal.layers.cache_spec import CacheSpec, SharedKVSpec
from foveal.layers.decoder_config import DecoderConfig
from foveal.layers.decoder_layer import DecoderLayer, dense_layer
from foveal.layers.embedding import load_table, look_up
from foveal.layers.linear import Linear
from foveal.layers.norm import load_norm_weight
from foveal.layers.per_layer_embeddings import PerLayerEmbeddings
from foveal.layers.rotary import RopeSpec, Rotary
from foveal.layers.weights import Weights

if TYPE_CHECKING:
    from foveal.layers.pooler import Pooler

__all__ = ["Batch", "Decoder", "DecoderConfig"]

LayerBuilder = Callable[[DecoderConfig, Weights, int], DecoderLayer]  # Builds a layer from its weights and its index.
# Runs some consecutive layers. It takes the batch, the residual stream, the angles, and any per-layer embeddings.
Stage = Callable[..., Tensor]


class Decoder:
    pooler: "Pooler | None" = None  # A model that pools has this on its first rank, and then has no `head`.

    def __init__(
        self, config: DecoderConfig, body: Weights, head: Weights, build_layer: LayerBuilder = dense_layer
    ) -> None:
        """`body` holds `layers`. If `head` has no weight, it is tied to the token embeddings."""
        self.config = config
        self.kernels = body.kernels
        self.prefix = body.prefix
        self.shard = body.shard
        self.layers = [build_layer(config, body / f"layers.{index}", index) for index in range(config.layers)]
        ropes: list[RopeSpec] = []
        for layer in self.layers:
            if layer.rope and layer.rope not in ropes:
                ropes.append(layer.rope)
        device = self.kernels.device
        self._rotaries = [Rotary(rope.parameters, rope.dim, device, rope.axes, rope.unrotated) for rope in ropes]
        # Where each layer's cosines and sines are in the result of `_angles`.
        slices = [slice(*ends) for ends in pairwise(accumulate((each.tables for each in self._rotaries), initial=0))]
        self._angle_slices = [slices[ropes.index(layer.rope)] if layer.rope else slice(0) for layer in self.layers]
        # The last layers may write nothing to the cache. They are then a stage of their own: see `skips_rows`.
        writers = [index for index, spec in enumerate(self.cache_specs) if not isinstance(spec, SharedKVSpec)]
        split = writers[-1] + 1 if writers and config.streams == 1 else config.layers
        self._stages = [layers for layers in (range(split), range(split, config.layers)) if layers]
        self.per_layer = PerLayerEmbeddings(config, body) if config.per_layer_dim else None
        self.norm = load_norm_weight(config, body / "norm")
        self.head_name = f"{head.prefix}weight"
        # The name of the LM head's tensor if the checkpoint lacks it, in which case the embeddings are tied.
        self.missing_head = None if "weight" in head else self.head_name
        if self.shard.share.index == 0:  # The other tensor-parallel ranks see no tokens and make no logits.
            self.table = load_table(body, "embed_tokens.weight")
            if not body.makes_logits:
                head.ignore(["weight"])
            elif "weight" in head:
                self.head = _load_head(head, "weight")
            elif isinstance(self.table, Tensor) and not self.kernels.quantization:
                self.head = Linear(self.kernels, self.table)  # On a GPU, the two share their memory.
            else:
                self.head = _load_head(body, "embed_tokens.weight")
            self._embedded_ids = None
            if config.embedded_as:
                replaced = dict(config.embedded_as)
                self._embedded_ids = torch.tensor([replaced.get(i, i) for i in range(self.vocabulary)], device=device)

    @property
    def vocabulary(self) -> int:
        return len(self.table)

    @property
    def input_width(self) -> int:
        """The columns that `embed` returns: a token's embedding, and then its row of any per-layer embeddings."""
        return self.config.hidden + (self.per_layer.width if self.per_layer else 0)

    @property
    def skips_rows(self) -> bool:
        """Whether a pass honours `Batch.outputs`, and then returns the hidden states of only those rows.

        If the last layers all attend over earlier layers' keys and values, no later token depends on what they compute.
        So they need not run for most of a prompt's tokens.
        """
        return len(self._stages) > 1

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """What each layer keeps between steps."""
        return [layer.cache_spec for layer in self.layers]

    @property
    def activation_width(self) -> int:
        """The elements in all the intermediate tensors of the widest layer, for one token."""
        per_layer = 2 * self.per_layer.width if self.per_layer else 0
        return max(layer.activation_width for layer in self.layers) + per_layer

    @property
    def lora_targets(self) -> list[tuple[int, Linear]]:
        """The projections that an adapter may target, each with the index of its layer."""
        return [(index, linear) for index, layer in enumerate(self.layers) for linear in layer.linears]

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens, input_width]"""
        if self._embedded_ids is not None:
            token_ids = self._embedded_ids.index_select(0, token_ids)
        x = _scaled(look_up(self.kernels, self.table, token_ids), self.config.embedding_scale)
        return torch.cat([x, self.per_layer.look_up(token_ids)], 1) if self.per_layer else x

    def forward(self, x: Tensor, caches: Sequence[Any], batch: Batch) -> Tensor:
        """From [tokens, input_width] to [tokens, hidden]. `caches` has what each of `cache_specs` asks for."""
        return self._run_stages([partial(self._run_layers, layers, caches) for layers in self._stages], x, batch)

    def recorded(self, caches: Sequence[Any], tokens: int, groups: int = 1) -> Callable[[Tensor, Batch], Tensor]:
        """Record `forward` over these caches, for batches of up to `tokens` tokens. A replay runs no layer's Python.

        A batch with LoRA adapters or deep streams still runs eagerly. `groups` is the number of cache groups.
        """
        if self.shard.share.count > 1:  # An all-reduce is not one of the kernels, so it cannot be recorded.
            return lambda x, batch: self.forward(x, caches, batch)
        stages = [self._record(layers, caches, tokens, groups) for layers in self._stages]

        def forward(x: Tensor, batch: Batch) -> Tensor:
            if batch.deep_streams is not None or batch.adapter_rows:
                return self.forward(x, caches, batch)
            return self._run_stages(stages, x, batch)

        return forward

    def logits(self, hidden: Tensor) -> Tensor:
        """The final norm and the LM head: from [rows, hidden] to [rows, vocabulary]."""
        config = self.config
        logits = self.head(_scaled(self.kernels.rms_norm(hidden, self.norm, config.eps), config.logit_scale))
        return logits.div_(cap).tanh_().mul_(cap) if (cap := config.logit_softcap) else logits

    def _record(self, layers: range, caches: Sequence[Any], tokens: int, groups: int) -> Stage:
        positions = torch.zeros(tokens, 1, dtype=torch.int64, device=self.kernels.device)
        replay = self.kernels.record(
            lambda attention, *inputs: self._run_layers(layers, caches, Batch(positions, attention), *inputs),
            groups,
            self.norm.new_empty(tokens, self.config.hidden),
            *self._angles(positions),
            *([self.norm.new_empty(tokens, self.config.layers, self.config.per_layer_dim)] if self.per_layer else []),
        )
        return lambda batch, *inputs: replay(batch.attention, *inputs)

    def _run_stages(self, stages: Sequence[Stage], x: Tensor, batch: Batch) -> Tensor:
        inputs = self._angles(batch.positions)
        if self.per_layer:
            x, looked_up = x.split_with_sizes((self.config.hidden, self.per_layer.width), 1)
            inputs.append(self.per_layer(x, looked_up))
        x = stages[0](batch, x, *inputs)
        if not self.skips_rows:
            return x
        if batch.outputs:
            rows, batch = batch.outputs
            x, *inputs = (each.index_select(0, rows) for each in (x, *inputs))
        return stages[1](batch, x, *inputs) if len(x) else x

    def _angles(self, positions: Tensor) -> list[Tensor]:
        """The cosines and then the sines of each kind of rotary positions that the layers have."""
        return [table for rotary in self._rotaries for table in rotary(positions)]

    def _run_layers(self, layers: range, caches: Sequence[Any], batch: Batch, x: Tensor, *inputs: Tensor) -> Tensor:
        if self.per_layer:
            batch = replace(batch, per_layer_inputs=inputs[-1])
        update = None
        for index in layers:
            x, update = self.layers[index](x, update, caches[index], inputs[self._angle_slices[index]], batch)
            if batch.deep_streams is not None and index < len(batch.deep_streams):
                x += batch.deep_streams[index]
        return x if update is None else self.kernels.add(x, update, self.config.residual_scale)


def _load_head(weights: Weights, name: str) -> Linear:
    def pack() -> Matrix:
        return weights.kernels.pack(weights.quantize("lm_head", weights.matrix(name)), None)

    return Linear(weights.kernels, weights.cached(f"{name} head", pack))


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)
