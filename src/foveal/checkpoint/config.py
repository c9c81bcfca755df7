"""Filling in the defaults that config.json leaves out, which only transformers knows."""

from pathlib import Path
from typing import Any


def with_defaults(folder: Path, declared: dict[str, Any]) -> dict[str, Any]:
    """`declared` is the folder's config.json. It comes back unchanged if transformers does not know its model type."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if declared.get("model_type", "") not in CONFIG_MAPPING:
        return declared
    return AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
