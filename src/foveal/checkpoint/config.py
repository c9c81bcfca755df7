"""Filling in the defaults that config.json leaves out, which only transformers knows."""

from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from foveal.records import digest
from foveal.resources import startup_cache


def with_defaults(folder: Path, declared: dict[str, Any]) -> dict[str, Any]:
    """`declared` is the folder's config.json. It comes back unchanged if transformers does not know its model type."""
    if not startup_cache.is_enabled():
        return _ask_transformers(folder, declared)
    return startup_cache.get(config_key(folder, declared), partial(_ask_transformers, folder, declared))


def unwrapped(config: dict[str, Any]) -> dict[str, Any]:
    """transformers' ColQwen2 nests the config of a model that has a family. Any other config comes back unchanged."""
    if config.get("model_type") != "colqwen2" or not isinstance(inner := config.get("vlm_config"), dict):
        return config
    return inner | {name: config[name] for name in ("quantization_config", "dtype", "torch_dtype") if config.get(name)}


def config_key(folder: Path, declared: dict[str, Any]) -> bytes:
    """The key of `with_defaults` in the start-up cache."""
    return digest(f"config {version('transformers')} {folder} {declared!r}".encode(errors="backslashreplace"))


def _ask_transformers(folder: Path, declared: dict[str, Any]) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING, AutoConfig

    if declared.get("model_type", "") not in CONFIG_MAPPING:
        return declared
    return unwrapped(AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict())
