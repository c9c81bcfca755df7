"""Finds a model's folder and reads its configs and tokenizer. No code from a checkpoint is ever run."""

import glob
import json
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from foveal.checkpoint import adapter as lora
from foveal.checkpoint import consolidated, hub, quantization, safetensors_header
from foveal.checkpoint.adapter import Adapter
from foveal.checkpoint.config import unwrapped, with_defaults
from foveal.checkpoint.gguf import layout as gguf_layout
from foveal.checkpoint.gguf.header import INDEX_FILE, GgufHeader
from foveal.checkpoint.gguf.recipe import Recipe
from foveal.checkpoint.gguf.store import GgufStore, is_stored
from foveal.checkpoint.pooling import Kind, Pooling, PoolingFlags, why_only_chat
from foveal.errors import StartupError
from foveal.records import digest

log = logging.getLogger(__name__)

_SINGLE_FILE = "model.safetensors"
# The files that go into the fingerprint besides the weights. Other files may differ between copies of one model.
_IDENTIFYING_FILES = ["config.json", "preprocessor_config.json", "processor_config.json", "tokenizer.json"]
# A model that also speaks (Qwen2.5-Omni) has several parts. Only the one that writes text is served.
_MAIN_MODEL = "thinker"
_SPEECH_MODELS = ("talker.", "token2wav.")
_DRAFT_MODEL = "mtp."  # The layers for multi-token prediction, which Qwen3.5's checkpoints include.
_FINGERPRINT_BYTES = 4096  # Hashed from the start of each tensor.


def import_transformers_without_torch() -> None:
    """Let this process use transformers' configs and tokenizers without loading torch (2 s and 600 MB).

    transformers looks for torch once, on import, and works without it if it is not found.
    """
    if "torch" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers  # noqa: F401
    finally:
        del sys.modules["torch"]


@dataclass(frozen=True)
class Checkpoint:
    """A model's local folder, in transformers' layout or Mistral's. Files are read when they are first needed.

    For a GGUF model or a retriever's adapter, `find` makes such a folder in the cache. The weights stay where they are.
    """

    folder: Path
    tokenizer_mode: str = "auto"  # As --tokenizer-mode. A family's plans may depend on it too.
    # Forces a layout during a download, before the weight files that normally decide it exist.
    mistral_layout: bool | None = None
    model_impl: str = "auto"  # As --model-impl.
    # Tensors' dtypes and shapes that stand in for the weight files, so that `foveal check` can load a model with none.
    outline: dict[str, safetensors_header.TensorEntry] | None = field(default=None, compare=False, repr=False)
    pooling_flags: PoolingFlags = field(default_factory=PoolingFlags)

    @classmethod
    def find(
        cls,
        model: str,
        revision: str | None = None,
        *,
        needs_tokenizer: bool = True,
        check_family: bool = True,
        model_impl: str = "auto",
        fetch_weights: bool = True,
        tokenizer: str | None = None,
        cache_dir: str | None = None,
        pooling_flags: PoolingFlags | None = None,
    ) -> "Checkpoint":
        """Open a local folder, or a hub id after downloading what the cache lacks. A folder ignores `revision`.

        A hub model that cannot be served is refused before its weights are downloaded. `needs_tokenizer=False` lets
        one without a tokenizer pass. `check_family=False` is for the gateway, which knows no families or plugins.
        `model` may also name a GGUF model, whose base model is then `tokenizer`, if that is given.
        """
        from foveal.checkpoint.gguf.locate import GgufModel  # It imports this module.

        flags = pooling_flags or PoolingFlags()

        def check(checkpoint: Checkpoint) -> None:
            checkpoint = replace(checkpoint, pooling_flags=flags)
            checkpoint.check_quantization()
            _ = checkpoint.pooling
            if check_family:  # Imported by name, because the gateway imports this module and must load no family.
                import_module("foveal.families").Family.of(replace(checkpoint, model_impl=model_impl)).check()
            if needs_tokenizer:
                checkpoint.check_tokenizer_files()

        gguf = GgufModel.named(model, revision)
        folder = Path(model)
        if is_on_hub := not (gguf or folder.is_dir()):
            folder = hub.download(model, revision)
            gguf = GgufModel.in_snapshot(model, folder)
        if gguf and model_impl == "transformers":
            raise StartupError("--model-impl transformers cannot read a GGUF model. Leave it out.")
        if gguf:
            found = gguf.open(GgufStore(cache_dir), tokenizer, needs_tokenizer, check, fetch_weights)
        elif tokenizer not in (None, model) and not cls(folder).is_gguf:
            raise StartupError(f"--tokenizer is supported only with a GGUF model, and {model} is none. Leave it out.")
        else:
            found = _download(model, folder, check, fetch_weights) if is_on_hub else cls(folder)
            if found._is_retriever_adapter(flags):
                found = _on_base(model, found, check, fetch_weights, cache_dir)
        checkpoint = replace(found, model_impl=model_impl, pooling_flags=flags)
        if not (checkpoint.declared and checkpoint.has_weights):
            checkpoint._refuse_adapter(model)
        if not checkpoint.declared:
            raise StartupError(
                f"{model} has no config.json. Give a model in the transformers format, "
                "in Mistral's (params.json and consolidated*.safetensors), or in GGUF."
            )
        checkpoint.check_quantization()
        if not checkpoint.pooling and checkpoint.adapter:
            raise StartupError(
                f"{model} holds a LoRA adapter, and neither its files nor its base model's say how to pool. "
                "Give --runner pooling, and --pooler-config if the last token's vector is not the right one."
            )
        if not checkpoint.pooling and (reason := why_only_chat(checkpoint)):
            log.warning("%s is served for chat only, and gives no vectors or scores. %s", model, reason)
        if checkpoint.pooling and checkpoint.pooling.kind is Kind.TOKENS and _is_untrained(model):
            log.warning("%s is the base of a retriever, and its vectors mean nothing. Serve the adapter.", model)
        return checkpoint

    def _is_retriever_adapter(self, flags: PoolingFlags) -> bool:
        if flags.runner == "generate" or not (self.folder / lora.CONFIG_FILE).exists() or self.has_weights:
            return False
        return flags.asks_for_pooling or lora.is_retriever(self.folder, self.json(lora.CONFIG_FILE))

    @cached_property
    def adapter(self) -> Adapter | None:
        """The LoRA adapter that is part of this model, and is merged as the weights load."""
        return Adapter.in_folder(self.folder)

    @property
    def weights_folder(self) -> Path:
        return Path(self.adapter.base_folder) if self.adapter else self.folder

    def _refuse_adapter(self, name: str) -> None:
        """Raise if the folder, which lacks a model's files, holds a PEFT adapter."""
        if (self.folder / "adapter_config.json").exists():
            base = self.json("adapter_config.json").get("base_model_name_or_path") or "BASE_MODEL"
            raise StartupError(
                f"{name} holds only a LoRA adapter. Serve its base model, and give the adapter's folder in "
                f"--lora-modules: foveal serve {base} --lora-modules NAME=FOLDER"
            )

    def check_quantization(self) -> None:
        quantization.check(self.declared)

    def check_tokenizer_files(self) -> None:
        """Name a missing file. transformers would raise a long error, or build a tokenizer with no vocabulary."""
        if (self.folder / "tokenizer.json").exists() or self.has_only_mistral_tokenizer:
            return
        if not self._has_remote_code:
            if any(self.folder.glob("*.model")) or (self.folder / "vocab.txt").exists():
                return
            if (self.folder / "vocab.json").exists() and (self.folder / "merges.txt").exists():
                return
        missing = "tekken.json" if self.is_consolidated else "tokenizer.json"
        raise StartupError(
            f"{self.folder} has no {missing}. Copy the tokenizer's files from the base model, "
            "or use --skip-tokenizer-init to serve token ids only."
        )

    def in_mode(self, tokenizer_mode: str) -> "Checkpoint":
        """This checkpoint under another --tokenizer-mode."""
        return self if tokenizer_mode == self.tokenizer_mode else replace(self, tokenizer_mode=tokenizer_mode)

    def json(self, name: str) -> dict[str, Any]:
        """The contents of one of the checkpoint's JSON files, or an empty dict if the file does not exist."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON: {error}") from None

    @cached_property
    def is_consolidated(self) -> bool:
        """Whether the checkpoint is read in Mistral's layout. A folder that has both is read in transformers'."""
        if self.mistral_layout is not None:
            return self.mistral_layout
        mistral = (self.folder / "params.json").exists() and any(self.folder.glob("consolidated*.safetensors"))
        return mistral and not _has_transformers_weights(self.folder)

    @property
    def is_gguf(self) -> bool:
        return bool(self.gguf_headers)

    @cached_property
    def gguf_headers(self) -> list[GgufHeader]:
        """The headers of a GGUF model's files, with any mmproj file last. Empty for other models."""
        if not is_stored(self.folder):
            return []
        return [GgufHeader.from_json(fields) for fields in self.json(INDEX_FILE).get("files", ())]

    @cached_property
    def gguf_recipes(self) -> dict[str, Recipe]:
        """How each of transformers' tensors is read from a GGUF model's files."""
        return gguf_layout.recipes(self.gguf_headers, self.config)

    @property
    def declared(self) -> dict[str, Any]:
        """config.json as written, with no defaults added. In Mistral's layout, params.json translated to that form."""
        if self.is_consolidated:
            return consolidated.config_of(self.json("params.json"))
        return unwrapped(self.json("config.json"))

    @property
    def model_type(self) -> str:
        return self.declared.get("model_type", "")

    @property
    def tower_type(self) -> str:
        return (self.declared.get("vision_config") or {}).get("model_type", "")

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, with transformers' defaults filled in if transformers knows the model type."""
        declared = self.declared
        if self.is_consolidated:
            return declared
        try:
            return with_defaults(self.folder, declared)
        except Exception as error:  # Its validators raise errors of many classes.
            raise StartupError(f"transformers cannot read {self.folder / 'config.json'}: {_one_line(error)}.") from None

    @property
    def main_config(self) -> dict[str, Any]:
        """Where a checkpoint holds several models, the config of the one that writes text. Otherwise, `config`."""
        return self.config.get(f"{_MAIN_MODEL}_config", self.config)

    @property
    def text_config(self) -> dict[str, Any]:
        return self.main_config.get("text_config", self.main_config)

    @property
    def has_untied_head(self) -> bool:
        """Whether the config says `tie_word_embeddings: false`. Older ones say it in `text_config` only."""
        name = "tie_word_embeddings"
        declared = self.declared.get(f"{_MAIN_MODEL}_config", self.declared)
        if name not in declared and name in (text := declared.get("text_config") or {}):
            return text[name] is False
        return self.main_config.get(name, self.text_config.get(name)) is False

    @cached_property
    def pooling(self) -> Pooling | None:
        """What the model returns in place of text, or None for a chat model."""
        return Pooling.of(self)

    @property
    def generates(self) -> bool:
        """Whether the model gives text, perhaps as well as vectors or scores."""
        return not self.pooling or self.pooling.generates

    def is_served(self, tensor: str) -> bool:
        """Whether any service may load this tensor. Those for speech output and multi-token prediction are not."""
        return not tensor.startswith((*_SPEECH_MODELS, _DRAFT_MODEL))

    @property
    def generation(self) -> dict[str, Any]:
        return self.json("generation_config.json")

    def processor(self, name: str = "image_processor", older_file: str = "preprocessor_config.json") -> dict[str, Any]:
        """A processor's settings, which newer checkpoints nest in processor_config.json."""
        return self.json("processor_config.json").get(name) or self.json(older_file)

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' tokenizer. tokenizer.json alone will not do, because some tokenizer classes depart from it."""
        self.check_tokenizer_files()
        try:
            return self._load_tokenizer()
        except StartupError:
            raise
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            if not (self.folder / "tokenizer_config.json").exists() and not self.has_only_mistral_tokenizer:
                raise StartupError(f"{self.folder} has no tokenizer_config.json. Copy the base model's.") from None
            raise StartupError(f"The tokenizer in {self.folder} cannot be read: {_one_line(error)}.") from None

    def _load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        tekken = self.folder / "tekken.json"
        if self.has_only_mistral_tokenizer:
            from transformers.integrations.mistral import convert_tekken_tokenizer

            if not tekken.exists():
                raise StartupError(f"{self.folder} has no tokenizer.json. Use --tokenizer-mode mistral.")
            return convert_tekken_tokenizer(str(tekken))
        if tekken.exists():  # AutoTokenizer would wrap mistral_common. Some tokenizer.json files have a wrong pattern.
            return PreTrainedTokenizerFast.from_pretrained(self.folder, fix_mistral_regex=True)
        if self._has_remote_code:
            # The tokenizer's own class is remote code, so use the generic one. Its pad token may be ordinary text, such
            # as "!", which must not be stripped from answers as a special token.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(self.folder, pad_token=None)
            pad = self.json("tokenizer_config.json").get("pad_token")
            if isinstance(pad, str) and pad not in tokenizer.get_added_vocab():
                tokenizer.add_tokens(pad)
            return tokenizer
        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    @property
    def _has_remote_code(self) -> bool:
        return "auto_map" in self.json("tokenizer_config.json") or "auto_map" in self.json("config.json")

    @property
    def has_tokenizer(self) -> bool:
        names = ("tokenizer.json", "tokenizer.model*", "vocab.json", "tekken.json")
        return any(any(self.folder.glob(name)) for name in names)

    @property
    def mistral_tokenizer_file(self) -> Path | None:
        """tekken.json, or else the latest SentencePiece file. A name with no version suffix counts as version 1."""
        files = [*sorted(self.folder.glob("tokenizer.model*")), *self.folder.glob("tekken.json")]
        return files[-1] if files else None

    @property
    def has_only_mistral_tokenizer(self) -> bool:
        mistral = [*self.folder.glob("tekken.json"), *self.folder.glob("tokenizer.model.v*")]
        return bool(mistral) and not (self.folder / "tokenizer.json").exists()

    @property
    def uses_mistral_tokenizer(self) -> bool:
        return self.has_only_mistral_tokenizer if self.tokenizer_mode == "auto" else self.tokenizer_mode == "mistral"

    @property
    def chat_template(self) -> str | None:
        if (path := self.folder / "chat_template.jinja").exists():
            return path.read_text("utf-8")
        template = self.json("chat_template.json").get("chat_template") or self.tokenizer.chat_template
        return template.get("default") if isinstance(template, dict) else template

    @property
    def _weight_map(self) -> dict[str, str]:
        """The file that holds each tensor, according to the safetensors index. Empty if there is no index."""
        stem = "consolidated" if self.is_consolidated else "model"
        return self.json(f"{stem}.safetensors.index.json").get("weight_map", {})

    @property
    def weight_names(self) -> list[str]:
        """The files that should hold the weights. As in transformers, model.safetensors wins over an index."""
        if self.is_gguf:
            return [header.path for header in self.gguf_headers]
        if not self.is_consolidated and (self.weights_folder / _SINGLE_FILE).exists():
            return [_SINGLE_FILE]
        names = set(self._weight_map.values())
        if outside := sorted(name for name in names if Path(name).is_absolute() or ".." in Path(name).parts):
            raise StartupError(
                f"The safetensors index in {self.folder} names {outside[0]}, which is outside that folder. "
                "Put the file in the folder, or a link to it, and correct the index."
            )
        if self.is_consolidated:  # Mistral's shards need no index.
            names = names or {path.name for path in self.folder.glob("consolidated*.safetensors")}
        return sorted(names) or ["consolidated.safetensors" if self.is_consolidated else _SINGLE_FILE]

    @property
    def has_weights(self) -> bool:
        return all((self.weights_folder / name).exists() for name in self.weight_names)

    @cached_property
    def weight_files(self) -> list[Path]:
        paths = [self.weights_folder / name for name in self.weight_names]
        if missing := [path.name for path in paths if not path.exists()]:
            if self.is_gguf:
                raise StartupError(f"{missing[0]} has been moved or removed since its header was read.")
            folder = self.weights_folder
            raise StartupError(f"{folder} lacks {missing[0]}. Foveal reads weights in the safetensors format.")
        return paths

    @cached_property
    def tensors(self) -> dict[str, safetensors_header.TensorEntry]:
        """Each tensor's dtype and shape, from the weight files' headers. Raises ValueError if a file is damaged."""
        if self.outline is not None:
            return self.outline
        if self.is_gguf:
            return {name: recipe.entry for name, recipe in self.gguf_recipes.items()}
        tensors: dict[str, safetensors_header.TensorEntry] = {}
        for path in self.weight_files:
            with path.open("rb") as file:
                tensors |= safetensors_header.read(file)[0]
        return tensors

    def tensors_in(self, path: Path) -> dict[str, safetensors_header.TensorEntry]:
        """As `tensors`, for a file that is not among the model's own weights: an adapter's or a projection's."""
        try:
            with path.open("rb") as file:
                tensors, data_start = safetensors_header.read(file)
            end = max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
            if data_start + end != path.stat().st_size:
                raise ValueError
        except FileNotFoundError:
            raise StartupError(f"{path} is missing. Foveal reads weights in the safetensors format.") from None
        except ValueError:
            raise StartupError(f"{path} is damaged, or is not a safetensors file. Download it again.") from None
        return tensors

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the configs, the tokenizer and each tensor's first 4 KiB, by which services detect a mismatch.

        Replicas of different releases compare it during an upgrade, so its value for a model must never change.
        """
        names = ["params.json", "tokenizer.json"] if self.is_consolidated else _IDENTIFYING_FILES
        parts = [path.read_bytes() for name in names if (path := self.folder / name).exists()]
        if self.has_only_mistral_tokenizer and self.mistral_tokenizer_file:
            parts.append(self.mistral_tokenizer_file.read_bytes())
        if self.model_impl == "transformers":  # A family's plans mean nothing to transformers' processor.
            parts.append(b"transformers")
        for index, path in enumerate(self.weight_files):
            if self.is_gguf:
                parts += self.gguf_headers[index].prefixes(_FINGERPRINT_BYTES)
                continue
            prefixes = _tensor_prefixes(path)
            # If a single file has an index that lists the same tensors, hash them in the order of the index's shards.
            # The single-file and the sharded copy of a model then have the same fingerprint.
            shards = self._weight_map if path.name == _SINGLE_FILE else {}
            order = sorted(prefixes, key=shards.__getitem__) if shards.keys() == prefixes.keys() else list(prefixes)
            parts += [prefixes[name] for name in order]
        return digest(*parts, *self._pooling_parts()).hex()[:32]

    def _pooling_parts(self) -> list[bytes]:
        """What else decides a vector or a score. A chat model has none."""
        if not self.pooling:
            return []
        parts = [self.pooling.identity()]
        files = [self.folder / each.file for each in self.pooling.projections if each.file]
        if self.adapter:
            parts.append(json.dumps([self.adapter.config.get(key) for key in lora.SCALE_KEYS]).encode())
            files.append(Path(self.adapter.weights_file))
        for path in files:
            self.tensors_in(path)  # Explains a missing or damaged file.
            parts += _tensor_prefixes(path).values()
        return parts


def _tensor_prefixes(path: Path) -> dict[str, bytes]:
    """The first bytes of each tensor in a safetensors file, in the order of their names."""
    prefixes = {}
    try:
        with path.open("rb") as file:
            tensors, data_start = safetensors_header.read(file)
            for name in sorted(tensors):
                start, end = tensors[name]["data_offsets"]
                prefixes[name] = os.pread(file.fileno(), min(end - start, _FINGERPRINT_BYTES), data_start + start)
    except ValueError:
        raise StartupError(f"{path} is not a safetensors file. Download it again.") from None
    return prefixes


def _is_untrained(model: str) -> bool:
    """Only its name tells the base of one of vidore's adapters, with a random projection, from a merged model."""
    return model.startswith("vidore/") and model.endswith("-base")


def _has_transformers_weights(folder: Path) -> bool:
    return (folder / "config.json").exists() and any(folder.glob("model*.safetensors"))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def _on_base(
    model: str, own: Checkpoint, check: Callable[[Checkpoint], None], fetch_weights: bool, cache_dir: str | None
) -> Checkpoint:
    """The model that the adapter in `own` makes of its base model. Both are downloaded if they are hub ids."""
    config = own.json(lora.CONFIG_FILE)
    name = config.get("base_model_name_or_path")
    try:
        if config.get("peft_type") != "LORA" or not isinstance(name, str) or not name:
            raise ValueError(f"its {lora.CONFIG_FILE} must have the peft_type LORA, and a base_model_name_or_path.")
        lora.check_variant(config)
    except ValueError as error:
        raise StartupError(f"The adapter {model} cannot be used: {error}") from None
    try:
        base = Path(name) if Path(name).is_dir() else hub.download(name, config.get("revision"))
        if not (base / "config.json").exists():
            raise StartupError(f"{name} has no config.json.")
    except StartupError as error:
        raise StartupError(f"{model} is an adapter, whose base model cannot be opened: {error}") from None
    weights = own.folder.absolute() / lora.WEIGHTS_FILE
    checkpoint = Checkpoint(Adapter(name, str(base.absolute()), str(weights), config).assemble(cache_dir))
    if not Path(name).is_dir():
        _download(name, base, lambda _: check(checkpoint), fetch_weights)
    if fetch_weights and not Path(model).is_dir():
        hub.download(model, own.folder.name, [lora.WEIGHTS_FILE])
    return checkpoint


def _download(model: str, folder: Path, check: Callable[[Checkpoint], None], fetch_weights: bool) -> Checkpoint:
    """Run `check` on the small files, which are in `folder`, and then fetch only the weights that will be read.

    Mistral publishes some models in both layouts. Its own is fetched only if transformers' cannot be served.
    """
    refusals = []
    for mistral_layout, config_file in (False, "config.json"), (True, "params.json"):
        if not (folder / config_file).exists():
            continue
        checkpoint = Checkpoint(folder, mistral_layout=mistral_layout)
        try:
            if not checkpoint.has_weights:  # With the weights in the cache, the check would only slow the start.
                check(checkpoint)
        except StartupError as refusal:
            refusals.append(refusal)
            continue
        if not fetch_weights:
            return checkpoint
        hub.download(model, folder.name, ["consolidated*.safetensors" if mistral_layout else _SINGLE_FILE])
        if not mistral_layout and not checkpoint.has_weights:
            hub.download(model, folder.name, [glob.escape(name) for name in checkpoint.weight_names])
        if checkpoint.has_weights:
            return Checkpoint(folder)
    if refusals:
        raise refusals[0]
    return Checkpoint(folder)
