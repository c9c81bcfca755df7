"""Model families. Each is a package that lists its MODEL_TYPES and holds two files:

- prompt.py, without torch: `Prompter`, a subclass of the one in `prompter.py`.
- model.py: `load_decoder(checkpoint, weights)` and, unless it is text-only, `load_tower(checkpoint, weights)`.

A package may also define REFUSED, which maps a related but unsupported model type to advice on what to serve instead.
The package `generic` serves the models that have no family, through transformers.
"""

import pkgutil
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.metadata import entry_points
from types import ModuleType
from typing import TYPE_CHECKING

from foveal.checkpoint import Checkpoint
from foveal.errors import StartupError
from foveal.families import checkpoint_checks
from foveal.families.prompter import Prompter
from foveal.layers.int4_bits import int4_bits

if TYPE_CHECKING:
    from foveal.layers.decoder import Decoder
    from foveal.layers.tower import Tower
    from foveal.layers.weights import Weights

_GENERIC = f"{__name__}.generic"


@dataclass(frozen=True, slots=True)
class Family:
    """A checkpoint and its family's package. Each service imports only the file of the package that it needs."""

    checkpoint: Checkpoint
    package: str

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Family":
        """Reads only config.json, and does not import transformers."""
        if checkpoint.model_impl == "transformers":
            return cls(checkpoint, _GENERIC)
        known = packages()
        model_type = checkpoint.model_type
        variants = [*(checkpoint.declared.get("architectures") or ()), checkpoint.tower_type]
        for key in (*(f"{model_type}/{variant}" for variant in variants), model_type):
            if key in known:
                return cls(checkpoint, known[key])
        refused = {name: advice for each in _built_in() for name, advice in getattr(each, "REFUSED", {}).items()}
        has_parts = "vision_config" in checkpoint.declared or "text_config" in checkpoint.declared
        if has_parts and model_type not in refused and checkpoint.model_impl == "auto":
            return cls(checkpoint, _GENERIC)
        others = "--model-impl auto also serves other vision models, if Foveal has the decoder in their text_config."
        advice = refused.get(model_type, f"These are: {', '.join(sorted(known))}. {others}")
        raise StartupError(f"The model type {model_type!r} is not supported. {advice}")

    @property
    def is_native(self) -> bool:
        """False if the model runs its processor and vision modules through transformers.

        Such a model may pass `check` and still be refused by the encoder, which verifies it once it has the weights.
        """
        return self.package != _GENERIC

    @property
    def _built_in_name(self) -> str | None:
        """The package's last name, or None for a plugin, whose configs and tensor names Foveal does not know.

        A plugin may also register a model type of its own to a built-in package.
        """
        parent, _, name = self.package.rpartition(".")
        own_types = import_module(self.package).MODEL_TYPES if parent == __name__ else ()
        return name if any(each.partition("/")[0] == self.checkpoint.model_type for each in own_types) else None

    def check(self) -> None:
        """Refuse an unsupported checkpoint from its config files alone, without loading weights or torch."""
        if self.checkpoint.pooling and not self.is_native:
            raise StartupError(
                "Embeddings and scores need one of Foveal's own families, and this model would run through "
                "transformers. Leave out --model-impl transformers, or serve a model such as Qwen3-VL-Embedding."
            )
        self.prompter()
        if name := self._built_in_name if self.is_native else "generic":
            checkpoint_checks.check_decoder_config(self.checkpoint, name)

    def prompter(self) -> Prompter:
        if name := self._built_in_name:
            checkpoint_checks.check_processor_file(self.checkpoint, name)
            checkpoint_checks.check_decoder_type(self.checkpoint, name)
        return import_module(f"{self.package}.prompt").Prompter(self.checkpoint)

    def sizing_prompter(self) -> Prompter:
        """A prompter that can plan from a header alone, even if it has to load torch and a processor for that."""
        if self.is_native:
            return self.prompter()
        return import_module(f"{self.package}.processor").ImageProcessor(self.checkpoint).prompter

    def decoder(self, weights: "Weights") -> "Decoder":
        if not self.is_native:
            self.check()
        if name := self._built_in_name:
            checkpoint_checks.check_decoder_config(self.checkpoint, name)
        pooling = self.checkpoint.pooling
        generates = self.checkpoint.generates
        weights = replace(weights, bits=int4_bits(self.checkpoint.text_config), makes_logits=generates)
        decoder: Decoder = import_module(f"{self.package}.model").load_decoder(self.checkpoint, weights)
        if weights.shard.share.index == 0:  # The other shards read neither the embeddings nor the head.
            if pooling:
                pooler = import_module("foveal.layers.pooler").Pooler  # It imports torch.
                decoder.pooler = pooler(self.checkpoint, pooling, decoder, weights)
            if generates:
                checkpoint_checks.warn_of_missing_head(self.checkpoint, decoder)
            if name:
                checkpoint_checks.warn_of_unread_tensors(self.checkpoint, name, weights, "decoder")
        return decoder

    def tower(self, weights: "Weights") -> "Tower | None":
        if name := self._built_in_name:
            checkpoint_checks.check_processor_file(self.checkpoint, name)
        load = getattr(import_module(f"{self.package}.model"), "load_tower", None)
        tower = load(self.checkpoint, weights) if load else None
        if tower and name:
            checkpoint_checks.warn_of_unread_tensors(self.checkpoint, name, weights, "tower")
        return tower


def packages() -> dict[str, str]:
    """Families' packages, by `model_type`. A shared one is followed by a slash, and the tower's type or the class."""
    built_in = {model_type: package.__name__ for package in _built_in() for model_type in package.MODEL_TYPES}
    return built_in | {point.name: point.module for point in entry_points(group="foveal.families")}


def _built_in() -> list[ModuleType]:
    return [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__) if module.ispkg]
