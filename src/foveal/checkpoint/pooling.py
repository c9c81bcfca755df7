"""What a model returns in place of text: one vector, a score, or a vector for each token. Nothing here loads torch.

vLLM's flags decide first, then Sentence Transformers' files, then the class that config.json names.
"""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from foveal.checkpoint.sentence_transformers import Modules, Position, Projection
from foveal.errors import StartupError

if TYPE_CHECKING:
    from foveal.checkpoint.folder import Checkpoint
    from foveal.settings import Settings

# Late-interaction classes, each with the name of its projection.
LATE_INTERACTION = {
    "ColQwen2": "custom_text_proj",
    "ColQwen2_5": "custom_text_proj",
    "ColQwen2ForRetrieval": "embedding_proj_layer",
    "ColIdefics3": "linear",
}
_LATE_WIDTH = 128  # colpali-engine's classes fix it, so their configs do not give it.
_MATRYOSHKA_TYPES = ("qwen3", "qwen3_vl")  # Their embedders' cards promise it, and their configs do not declare it.
# How the names of tensors start in a model that was saved without its LM head, or inside another model.
_NOT_FOR_CHAT = ("embed_tokens.", "language_model.embed_tokens.", "text_model.", "vlm.")
_POSITIONS: dict[str, Position] = {"LAST": "last", "CLS": "first", "MEAN": "mean", "ALL": "all"}


class Kind(StrEnum):
    """The values are vLLM's names for these tasks."""

    VECTOR = "embed"
    SCORE = "classify"
    TOKENS = "token_embed"


@dataclass(frozen=True, slots=True)
class PoolingFlags:
    """The settings that bear on pooling, whose values `foveal.settings` has checked."""

    runner: str = "auto"
    convert: str = "auto"
    pooler_config: dict[str, Any] = field(default_factory=dict, hash=False)
    hf_overrides: dict[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, settings: "Settings") -> "PoolingFlags":
        runner, convert = settings.runner, settings.convert
        if settings.task != "auto":
            runner = "generate" if settings.task == "generate" else "pooling"
            convert = "classify" if settings.task == "classify" else convert
        flags = cls(runner, convert, settings.pooler_config, settings.hf_overrides)
        if "generate" in (runner, settings.runner) and (flags.asks_for_pooling or settings.runner == "pooling"):
            raise StartupError("The flags ask both for text and for pooling. Leave out those of one or the other.")
        return flags

    @property
    def asks_for_pooling(self) -> bool:
        return self.runner == "pooling" or self.convert in ("embed", "classify") or bool(self.pooler_config)


@dataclass(frozen=True, slots=True)
class Pooling:
    """The steps after the decoder's final norm, in order, and what the checkpoint says of its prompts."""

    kind: Kind
    position: Position  # The token whose hidden state is read, the mean over all, or each of them.
    width: int  # The numbers in a whole vector, or 1 for a score.
    projections: tuple[Projection, ...] = ()
    # If not empty, the score is the first token's logit, less the second's if there is one. Each is an id or a word.
    score_tokens: tuple[int | str, ...] = ()
    sizes: Sequence[int] = ()  # The values that `dimensions` may take. Empty if vectors cannot be shortened.
    dimensions: int | None = None  # The default for a request that gives none.
    activation: bool = True  # By default, whether a vector gets unit length, or a score a sigmoid.
    # Whether it keeps its LM head and also generates. Clients score with a reranker through its logprobs, for one.
    generates: bool = False

    prompts: dict[str, str] = field(default_factory=dict, hash=False)  # By name, such as "query" and "document".
    default_prompt: str | None = None  # The name of the one to use when a request names none.
    template: str | None = None  # The text of the chat template that the checkpoint picks in place of its default.
    template_arguments: dict[str, Any] = field(default_factory=dict, hash=False)  # Such as add_generation_prompt.

    @classmethod
    def of(cls, checkpoint: "Checkpoint") -> "Pooling | None":
        """None for a chat model. Of the weights, it reads only their names."""
        flags = checkpoint.pooling_flags
        if flags.runner == "generate":
            return None
        config = checkpoint.json("config.json") | flags.hf_overrides
        if why_only_chat(checkpoint):
            return None
        modules = Modules.of(checkpoint)
        options = flags.pooler_config
        names = ("pooling_type", "seq_pooling_type", "tok_pooling_type")
        asked = next((_POSITIONS[options[name]] for name in names if name in options), None)
        if not (kind := _kind(flags, asked, modules, config)):
            return None
        _check_causal(checkpoint)

        position: Position = "all" if kind is Kind.TOKENS else asked or modules.position or "last"
        if kind is not Kind.TOKENS and position == "all":
            raise StartupError(f"The pooling type ALL gives a vector for each token, so its task is not {kind}.")
        pooling = cls(
            kind,
            position,
            1,
            activation=options.get("use_activation", kind is Kind.SCORE or modules.normalizes is not False),
            generates=not flags.asks_for_pooling and _can_generate(checkpoint),
            prompts=modules.prompts,
            default_prompt=modules.default_prompt,
            template=modules.template,
            template_arguments=modules.template_arguments,
        )
        if kind is Kind.SCORE:
            pooling = pooling._with_score(modules, config)
        else:
            pooling = pooling._with_vectors(checkpoint, modules, config)
        if (dimensions := options.get("dimensions")) and dimensions not in pooling.sizes:
            raise StartupError(f"--pooler-config has dimensions {dimensions}, but {pooling.describe_sizes()}")
        return replace(pooling, dimensions=dimensions)

    def identity(self) -> bytes:
        """This description's part in the model's fingerprint, which must stay the same from release to release."""
        projections = [astuple(projection) for projection in self.projections]
        steps = self.kind, self.position, projections, self.score_tokens, self.dimensions, self.activation
        prompts = self.prompts, self.default_prompt, self.template, self.template_arguments
        return json.dumps([steps, prompts], sort_keys=True).encode()

    def describe_sizes(self) -> str:
        """The end of a sentence that refuses a value of `dimensions`."""
        if isinstance(self.sizes, range):
            return f"this model's vectors can have 1 to {self.width} dimensions."
        if self.sizes:
            return f"this model's vectors can have these dimensions: {', '.join(map(str, self.sizes))}."
        if self.kind is Kind.SCORE:
            return "this model gives scores, not vectors."
        return (
            f"this model's vectors always have {self.width} dimensions. If it was trained for shorter ones, serve it "
            """with --hf-overrides '{"is_matryoshka": true}'."""
        )

    def _with_score(self, modules: Modules, config: dict[str, Any]) -> "Pooling":
        if words := config.get("classifier_from_token"):  # vLLM lists the false word first.
            return replace(self, score_tokens=tuple(reversed(words)))
        if modules.score_tokens:
            return replace(self, score_tokens=modules.score_tokens)
        if _is_classifier(config) and not config.get("is_original_qwen3_reranker"):
            return replace(self, projections=(Projection("score", 1),))
        return replace(self, score_tokens=("yes", "no"))

    def _with_vectors(self, checkpoint: "Checkpoint", modules: Modules, config: dict[str, Any]) -> "Pooling":
        projections = modules.projections
        if not projections and (name := _late_projection(config)):
            projections = (Projection(name, config.get("embedding_dim", _LATE_WIDTH)),)
        width = projections[-1].outputs if projections else _hidden_size(checkpoint)
        is_promised = modules.position is not None and checkpoint.model_type in _MATRYOSHKA_TYPES
        is_matryoshka = config.get("is_matryoshka", is_promised)
        listed = tuple(size for size in config.get("matryoshka_dimensions") or () if size <= width)
        sizes = listed or (range(1, width + 1) if is_matryoshka else ())
        return replace(self, width=width, projections=projections, sizes=sizes)


def why_only_chat(checkpoint: "Checkpoint") -> str | None:
    """Why a model's files name a pooling that cannot be served, if no flag asks for one and the model can chat."""
    if checkpoint.pooling_flags == PoolingFlags():
        try:
            if not Modules.of(checkpoint).score_tokens:
                _check_one_label(checkpoint.json("config.json"))
        except StartupError as error:
            return str(error) if _can_generate(checkpoint) else None
    return None


def _can_generate(checkpoint: "Checkpoint") -> bool:
    """Whether the weights are laid out as a chat model's. They count as such until they are downloaded."""
    config = checkpoint.json("config.json")
    if checkpoint.adapter or config.get("model_type") == "colqwen2":
        return False
    if checkpoint.is_gguf or (checkpoint.outline is None and not checkpoint.has_weights):
        return True
    try:
        names = checkpoint.tensors
    except ValueError:  # Loading the weights explains a damaged file.
        return False
    lacks_head = config.get("tie_word_embeddings") is False and not any("lm_head." in name for name in names)
    return not (lacks_head or any(name.startswith(_NOT_FOR_CHAT) for name in names))


def _kind(flags: PoolingFlags, asked: Position | None, modules: Modules, config: dict[str, Any]) -> Kind | None:
    if task := flags.pooler_config.get("task"):
        return Kind(task)
    if asked == "all":
        return Kind.TOKENS
    if flags.convert == "classify":
        return Kind.SCORE
    if flags.convert != "embed":
        if modules.score_tokens or config.get("classifier_from_token") or _is_classifier(config):
            return Kind.SCORE
        if not (asked or modules.position) and (modules.projections or _late_projection(config)):
            return Kind.TOKENS
    return Kind.VECTOR if modules.position or flags.asks_for_pooling else None


def _is_classifier(config: dict[str, Any]) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def _check_one_label(config: dict[str, Any]) -> None:
    is_by_tokens = config.get("classifier_from_token") or config.get("is_original_qwen3_reranker")
    labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)  # transformers leaves out its default.
    if _is_classifier(config) and not is_by_tokens and labels > 1:
        raise StartupError(f"It is a classifier with {labels} labels, and only one with a single label gives scores.")


def _late_projection(config: dict[str, Any]) -> str | None:
    if config.get("model_type") == "colqwen2":
        return LATE_INTERACTION["ColQwen2ForRetrieval"]
    names = config.get("architectures") or ()
    return next((LATE_INTERACTION[name] for name in names if name in LATE_INTERACTION), None)


def _hidden_size(checkpoint: "Checkpoint") -> int:
    """Asks transformers only if config.json leaves it out, since the gateway avoids that import."""
    declared = checkpoint.declared
    return (declared.get("text_config") or declared).get("hidden_size") or checkpoint.text_config["hidden_size"]


def _check_causal(checkpoint: "Checkpoint") -> None:
    config = checkpoint.declared | (checkpoint.declared.get("text_config") or {})
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") in (True, "all"):
        raise StartupError(
            "The model's text attends in both directions, which is not supported. Serve a causal embedding model, "
            "such as Qwen/Qwen3-Embedding-0.6B."
        )
