"""What takes the LM head's place in a model that returns vectors or scores."""

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.pooling import Kind, Pooling
from foveal.checkpoint.sentence_transformers import Projection
from foveal.errors import StartupError
from foveal.kernels.quantization.weight import dense, select_rows
from foveal.layers.decoder import Decoder
from foveal.layers.source import Source
from foveal.layers.weights import Weights


class Pooler:
    """Its layers are small, so they stay in float32 whatever --dtype and --quantization say."""

    def __init__(self, checkpoint: Checkpoint, pooling: Pooling, decoder: Decoder, weights: Weights) -> None:
        self.pooling = pooling
        self._device = decoder.kernels.device
        self._norm = decoder.norm.float()
        self._eps = decoder.config.eps
        self._layers: list[tuple[Tensor, Tensor | None, bool]] = []  # A weight, a bias, and whether tanh follows.
        if pooling.score_tokens:
            self._add(_score_row(checkpoint, pooling, decoder, weights))
        inputs = decoder.config.hidden
        for projection in pooling.projections:
            self._add(*_load(checkpoint, projection, inputs, weights), projection.tanh)
            inputs = projection.outputs

    def states(self, hidden: Tensor) -> Tensor:
        """The final norm: from rows of `Decoder.forward`'s result to the float32 rows that are picked or averaged."""
        return F.rms_norm(hidden.float(), self._norm.shape, self._norm, self._eps)

    def __call__(self, states: Tensor, dimensions: int | None = None, activation: bool | None = None) -> Tensor:
        """From [rows, hidden] to [rows, dimensions or width]. None selects the model's default."""
        for weight, bias, has_tanh in self._layers:
            states = F.linear(states, weight, bias)
            states = states.tanh() if has_tanh else states
        states = states[:, : dimensions or self.pooling.dimensions]
        if not (self.pooling.activation if activation is None else activation):
            return states
        return states.sigmoid() if self.pooling.kind is Kind.SCORE else F.normalize(states, dim=1)

    def _add(self, weight: Tensor, bias: Tensor | None = None, has_tanh: bool = False) -> None:
        place = self._device, torch.float32
        self._layers.append((weight.to(*place), None if bias is None else bias.to(*place), has_tanh))


def _load(checkpoint: Checkpoint, projection: Projection, inputs: int, root: Weights) -> tuple[Tensor, Tensor | None]:
    weights = root / projection.name
    if projection.file:
        path = checkpoint.folder / projection.file
        sources = {name: Source(path, name) for name in checkpoint.tensors_in(path)}
        weights = Weights(root.kernels, sources) / projection.name
    elif "weight" not in weights and checkpoint.pooling_flags.hf_overrides:
        raise StartupError(
            f"The checkpoint lacks the tensor {projection.name}.weight. If the model scores by two tokens' logits, "
            """add "classifier_from_token": ["no", "yes"] to --hf-overrides."""
        )
    if (shape := weights.shape("weight")) != (projection.outputs, inputs):
        raise StartupError(
            f"{projection.file or 'The checkpoint'} has a {projection.name}.weight of shape {list(shape)}, and not "
            f"{[projection.outputs, inputs]}. Its config must match its weights, and a classifier must have one label."
        )
    return weights.stored("weight"), weights.stored("bias") if "bias" in weights else None


def _score_row(checkpoint: Checkpoint, pooling: Pooling, decoder: Decoder, weights: Weights) -> Tensor:
    """A difference of two logits is one product with the difference of their rows, so it needs no LM head."""
    if decoder.config.logit_softcap:
        raise StartupError("The model caps its logits, so it cannot score by them. Serve it with --runner generate.")
    if decoder.missing_head and checkpoint.has_untied_head:
        raise StartupError(f"The checkpoint lacks {decoder.missing_head}, which its scores need. Download it again.")
    name = f"{decoder.prefix}embed_tokens.weight" if decoder.missing_head else decoder.head_name
    ids = _token_ids(checkpoint, pooling.score_tokens, weights.shape(name)[0])
    rows = dense(select_rows(weights.matrix(name), torch.tensor(ids))).float()
    return (rows[:1] - rows[1:].sum(0)) * decoder.config.logit_scale


def _token_ids(checkpoint: Checkpoint, tokens: tuple[int | str, ...], vocabulary: int) -> list[int]:
    path = checkpoint.folder / "tokenizer.json"
    has_words = any(isinstance(token, str) for token in tokens)
    tokenizer = Tokenizer.from_file(str(path)) if has_words and path.exists() else None
    ids = []
    for token in tokens:
        found = tokenizer.token_to_id(token) if tokenizer and isinstance(token, str) else token
        if not isinstance(found, int) or not 0 <= found < vocabulary:
            raise StartupError(
                f"The model scores by the token {token!r}, which its tokenizer.json lacks. Name two of its tokens, as "
                """in --hf-overrides '{"classifier_from_token": ["no", "yes"]}'."""
            )
        ids.append(found)
    return ids
