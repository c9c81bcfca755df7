"""What a checkpoint's config says of its quantization."""

from typing import Any

from foveal.errors import StartupError


def check(config: dict[str, Any]) -> None:
    """Refuse a scheme that Foveal cannot read. `config` is config.json as written."""
    if any(part.get("quantization_config") for part in (config, config.get("text_config") or {})):
        raise StartupError("This checkpoint is quantized. Serve the model's unquantized weights.")
