"""Retrievers that are published as a LoRA adapter on a base model, as ColQwen2 and ColSmol are.

The services open a folder in the cache that has the adapter's small files over the base model's. The weights of both
stay where they are, and `layers/merging.py` adds them up as they load.
"""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from foveal.checkpoint import hub
from foveal.checkpoint.gguf.header import INDEX_FILE as GGUF_INDEX_FILE
from foveal.checkpoint.gguf.store import GgufStore, is_stored
from foveal.checkpoint.sentence_transformers import MODULES_FILE, SUBFOLDER_FILES

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
SCALE_KEYS = ("lora_alpha", "alpha_pattern", "use_rslora")  # All that `scale` reads.
_INDEX_FILE = "adapter.index.json"
_SHARDS_FILE = "model.safetensors.index.json"
# Variants that are more than a low-rank product added to unchanged weights.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "fan_in_fan_out",
)
# Values of `init_lora_weights` that leave the base weights alone. Others, such as PiSSA, change them.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")
# Files that say the same in several forms. If the adapter has one of a group, none of the base model's may outrank it.
_GROUPS = (r"(video_)?(pre)?processor_config\.json", r"chat_template\..*")


@dataclass(frozen=True, slots=True)
class Adapter:
    """Where the weights of an assembled folder are."""

    base_name: str  # A hub id or a folder.
    base_folder: str
    weights_file: str
    config: dict[str, Any]

    @classmethod
    def in_folder(cls, folder: Path) -> "Adapter | None":
        """None unless `assemble` made the folder. No other's index is believed, since an index can name any file."""
        index = folder / _INDEX_FILE
        return cls(**json.loads(index.read_bytes())) if index.exists() and is_stored(folder) else None

    def assemble(self, cache_dir: str | None) -> Path:
        base, own = _small_files(Path(self.base_folder)), _small_files(Path(self.weights_file).parent)
        own = {name: content for name, content in own.items() if name not in ("config.json", _SHARDS_FILE)}
        for group in _GROUPS:
            if any(re.fullmatch(group, name) for name in own):
                base = {name: content for name, content in base.items() if not re.fullmatch(group, name)}
        files = base | own | {_INDEX_FILE: json.dumps(asdict(self)).encode()}
        return GgufStore(cache_dir, "adapters").folder(files, lambda _: None)


def is_retriever(folder: Path, config: dict[str, Any]) -> bool:
    """Whether an adapter's own files show that it gives vectors or scores. A chat model's is for --lora-modules."""
    return (folder / MODULES_FILE).exists() or config.get("task_type") == "FEATURE_EXTRACTION"


def check_variant(config: dict[str, Any]) -> None:
    """Raises ValueError with the end of a sentence about the adapter."""
    start = str(config.get("init_lora_weights", True)).lower()
    if variant := next((key for key in _VARIANTS if config.get(key)), start not in _PLAIN_STARTS and start):
        raise ValueError(f"it uses {variant}, and only plain and rank-stabilised LoRA are supported.")


def scale(config: dict[str, Any], module: str, rank: int) -> float:
    """The factor of one module's low-rank product."""
    patterns = (config.get("alpha_pattern") or {}).items()
    module = module.removeprefix("base_model.model.")
    alpha = next((a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), config.get("lora_alpha", 8))
    return alpha / (rank**0.5 if config.get("use_rslora") else rank)


def _small_files(folder: Path) -> dict[str, bytes]:
    """Without the adapter's config, which would send transformers to the base model, or an index to be believed."""
    paths = (path for pattern in (*hub.SMALL_FILES, *SUBFOLDER_FILES) for path in folder.glob(pattern))
    wanted = (path for path in paths if path.is_file() and path.name not in (CONFIG_FILE, GGUF_INDEX_FILE))
    return {str(path.relative_to(folder)): path.read_bytes() for path in wanted}
