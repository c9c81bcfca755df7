"""Reading Sentence Transformers' files: modules.json, its modules' folders, and the configs beside it."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from foveal.errors import StartupError

if TYPE_CHECKING:
    from foveal.checkpoint.folder import Checkpoint

Position = Literal["last", "first", "mean", "all"]

MODULES_FILE = "modules.json"
# What a hub model with that file needs from its subfolders. A module's folder starts with its index.
SUBFOLDER_FILES = ("[0-9]*_*/config.json", "[0-9]*_*/model.safetensors", "additional_chat_templates/*.jinja")

_MODES: dict[str, Position] = {
    "lasttoken": "last",
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
}
_SCORE_FOLDER = "1_LogitScore"  # Qwen3-VL-Reranker-8B has this folder, and names another in modules.json.


@dataclass(frozen=True, slots=True)
class Projection:
    """A linear layer on the pooled hidden states, with a bias if the checkpoint has one."""

    name: str  # Its tensors' prefix.
    outputs: int
    file: str | None = None  # Relative to the checkpoint's folder. None if it is among the model's own weights.
    tanh: bool = False


@dataclass(frozen=True, slots=True)
class Modules:
    """What the modules after the transformer do. The defaults describe a checkpoint that has none."""

    position: Position | None = None
    projections: tuple[Projection, ...] = ()
    score_tokens: tuple[int | str, ...] = ()
    normalizes: bool | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    template: str | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: "Checkpoint") -> "Modules":
        if not (path := checkpoint.folder / MODULES_FILE).exists():
            return cls()
        try:
            entries = json.loads(path.read_bytes())
            modules = cls(normalizes=False if len(entries) > 1 else None)._with_prompts(checkpoint)
            for entry in entries:  # A class's package has changed between versions, and its name has not.
                modules = modules._then(entry["type"].rpartition(".")[2], _inside(entry["path"]), checkpoint)
        except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
            raise StartupError(
                f"The Sentence Transformers files in {checkpoint.folder} cannot be read ({error!r}). "
                "Download the model again, with its subfolders."
            ) from None
        return modules

    def _then(self, kind: str, folder: str, checkpoint: "Checkpoint") -> "Modules":
        config = checkpoint.json(f"{folder}/config.json") if folder else {}
        if kind in ("Pooling", "Dense") and not config:
            raise StartupError(
                f"{checkpoint.folder} lacks {folder}/config.json. Download the model again, with its subfolders."
            )
        if kind == "Transformer" and not folder:
            return self
        if kind == "Pooling" and not (self.position or self.projections or self.normalizes):
            return replace(self, position=_position(config))
        if kind == "Dense" and not self.normalizes:
            return replace(self, projections=(*self.projections, _projection(folder, config)))
        if kind == "Normalize":
            return replace(self, normalizes=True)
        if kind in ("LogitScore", "CausalScoreHead"):
            config = config or checkpoint.json(f"{_SCORE_FOLDER}/config.json")
            ids = tuple(config[key] for key in ("true_token_id", "false_token_id") if config.get(key) is not None)
            return replace(self, score_tokens=ids or ("yes", "no"))
        if kind == "MultiVectorMask":
            if config.get("skiplist_words") or config.get("keep_only_token_ids"):
                raise _unsupported("a mask that drops some tokens' vectors")
            return self
        raise _unsupported(f"a {kind} module at {folder!r}")

    def _with_prompts(self, checkpoint: "Checkpoint") -> "Modules":
        config = checkpoint.json("config_sentence_transformers.json")
        processing = checkpoint.json("sentence_bert_config.json").get("processing_kwargs") or {}
        arguments = dict(processing.get("chat_template") or {})
        name = arguments.pop("chat_template", "default")
        path = checkpoint.folder / "additional_chat_templates" / f"{name}.jinja"
        return replace(
            self,
            prompts={key: text or "" for key, text in (config.get("prompts") or {}).items()},
            default_prompt=config.get("default_prompt_name"),
            template=None if name == "default" else name if "{" in name else _template(path, name),
            template_arguments=arguments,
        )


def _template(path: Path, name: str) -> str:
    _inside(name)
    return path.read_text("utf-8-sig")


def _inside(path: str) -> str:
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise ValueError(f"{path} is outside the model's folder")
    return path


def _position(config: dict[str, Any]) -> Position:
    """Older versions save a switch for each mode, and newer ones a name or a list of names."""
    switched = [key.removeprefix("pooling_mode_") for key, on in config.items() if "_mode_" in key and on]
    named = config.get("pooling_mode") or switched
    modes = [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in _MODES:
        raise _unsupported(f"the pooling mode {' and '.join(modes)!r}")
    if config.get("include_prompt") is False and _MODES[modes[0]] != "last":
        raise _unsupported("pooling that leaves out the prompt")
    return _MODES[modes[0]]


def _projection(folder: str, config: dict[str, Any]) -> Projection:
    activation = (config.get("activation_function", "Tanh") or "Identity").rpartition(".")[2]
    if activation not in ("Identity", "Tanh") or config.get("use_residual"):
        raise _unsupported(f"a Dense module with {'a residual' if config.get('use_residual') else activation}")
    return Projection("linear", int(config["out_features"]), f"{folder}/model.safetensors", activation == "Tanh")


def _unsupported(what: str) -> StartupError:
    return StartupError(f"The model's {MODULES_FILE} asks for {what}, which is not supported.")
