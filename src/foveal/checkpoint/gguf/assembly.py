"""The small files of the folder that stands for a GGUF model: its base model's, fitted to what the GGUF files hold."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from foveal.checkpoint import hub
from foveal.checkpoint.folder import Checkpoint, import_transformers_without_torch
from foveal.checkpoint.gguf import matching
from foveal.checkpoint.gguf.architectures import ARCHITECTURES
from foveal.checkpoint.gguf.base_model import BaseModel
from foveal.checkpoint.gguf.header import INDEX_FILE, GgufHeader
from foveal.checkpoint.gguf.store import GgufStore
from foveal.checkpoint.sentence_transformers import MODULES_FILE, SUBFOLDER_FILES
from foveal.errors import StartupError

_SHARED_FIELDS = ("tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype")  # The decoder alone needs them too.
_END_TOKENS = ("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id")


class MissingProjector(StartupError):
    """No other base model would help."""


@dataclass
class Assembly:
    """Raises `StartupError` if the base model does not fit, with a sentence in which "it" is the base model."""

    base: BaseModel
    headers: list[GgufHeader]  # Of the model's files. Any mmproj file's is added.
    warnings: list[str] = field(default_factory=list)

    def folder(self, store: GgufStore, find_projector: Callable[[], GgufHeader | None]) -> Path:
        source = Checkpoint(self.base.fetch(), mistral_layout=False)
        if not (declared := source.declared):
            raise StartupError("It has no config.json.")
        matching.check_model_type(source.model_type, self.headers[0])
        paths = (path for pattern in hub.SMALL_FILES for path in source.folder.glob(pattern) if path.is_file())
        files = {path.name: path.read_bytes() for path in paths if not path.name.endswith(".index.json")}
        if MODULES_FILE in files:
            paths = (path for pattern in SUBFOLDER_FILES for path in source.folder.glob(pattern))
            files |= {str(path.relative_to(source.folder)): path.read_bytes() for path in paths}
        config = {name: value for name, value in declared.items() if name != "quantization_config"}
        if scaling := matching.unmatched_rope_scaling(self.headers, config):
            self.warnings.append(
                f"{self.headers[0].name} has {scaling}, which is not applied, because the config of {self.base.name} "
                "lacks it. Give --tokenizer a folder whose config.json has that rope_scaling and the context length."
            )
        if ARCHITECTURES[source.model_type].projector:
            config = self._with_projector(config, find_projector())
        if "vision_config" in config and not source.processor():
            raise StartupError("It has no preprocessor_config.json.")
        if config != declared:
            files["config.json"] = json.dumps(config).encode()
        files |= self._chat_files(source)
        files[INDEX_FILE] = json.dumps({"files": [asdict(header) for header in self.headers]}).encode()
        return store.folder(files, _verify)

    def _with_projector(self, config: dict[str, Any], projector: GgufHeader | None) -> dict[str, Any]:
        """The config, without the towers that the files lack."""
        if projector:
            self.headers = [*self.headers, projector]
            if config.get("audio_config") and not any(name.startswith("mm.a.") for name in projector.tensors):
                self.warnings.append(f"{projector.name} has no audio tower, so the model takes no audio.")
                return config | {"audio_config": None}
            return config
        problem = f"{self.headers[0].name} has no mmproj file beside it, which would hold the vision tower."
        remedy = "Put the model's mmproj-*.gguf in the same folder."
        if not (text_type := ARCHITECTURES[config["model_type"]].text_type):
            raise MissingProjector(f"{problem} {remedy}")
        self.warnings.append(f"{problem} The model takes only text. {remedy}")
        shared = {name: config[name] for name in _SHARED_FIELDS if config.get(name) is not None}
        return config.get("text_config", {}) | shared | {"model_type": text_type}

    def _chat_files(self, source: Checkpoint) -> dict[str, bytes]:
        """The GGUF file's own chat template and end tokens, unless the base model's can be trusted."""
        metadata = self.headers[0].metadata
        if self.base.may_be_parent:
            self.warnings.append(
                f"{self.base.name} supplies the config and the tokenizer, but may be only an ancestor of "
                f"{self.headers[0].name}. If so, give the model that the file was made from in --tokenizer."
            )
        elif any(source.folder.glob("chat_template.*")) or source.json("tokenizer_config.json").get("chat_template"):
            return {}
        if not isinstance(template := metadata.get("tokenizer.chat_template"), str):
            return {}
        ends = source.generation.get("eos_token_id", source.declared.get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), *(metadata.get(key) for key in _END_TOKENS)]
        generation = source.generation | {"eos_token_id": [end for end in dict.fromkeys(ends) if end is not None]}
        return {"chat_template.jinja": template.encode(), "generation_config.json": json.dumps(generation).encode()}


def _verify(folder: Path) -> None:
    import_transformers_without_torch()  # This may be the gateway. No GGUF model runs transformers' modules.
    checkpoint = Checkpoint(folder)
    matching.check_config(checkpoint.gguf_headers, checkpoint.config)
    matching.check_tokenizer(checkpoint.gguf_headers[0], checkpoint.json("tokenizer.json"))
    _ = checkpoint.gguf_recipes  # Refuses a tensor that has no place in the model.
