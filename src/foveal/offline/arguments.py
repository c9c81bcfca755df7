"""Converting the keyword arguments of `LLM` to `Settings`, with the same checks as the command line."""

import json
import os
from argparse import ArgumentTypeError
from dataclasses import fields
from typing import Any

from foveal.errors import StartupError
from foveal.settings import Settings, values
from foveal.settings.vllm_flags import IGNORED

_SERVER_ONLY = (
    *("host", "port", "grpc_port", "log_level", "request_timeout", "encoders", "llms", "silence_timeout"),
    *("replica_wait", "shutdown_delay", "shutdown_timeout", "ssl_certfile", "ssl_keyfile", "peer_tls"),
    *("share_across_tenants", "max_concurrent_requests", "max_buffered_mb", "client_timeout", "max_json_depth"),
    *("allowed_origins", "max_reply_mb"),
)
_PARSERS = {
    field.name: field.metadata["type"]
    for field in fields(Settings)
    if "serve" in field.metadata.get("users", ()) and field.name not in _SERVER_ONLY
}


def to_settings(model: str, arguments: dict[str, Any]) -> Settings:
    """Build the settings. An argument that is None keeps its default."""
    # Precomputed embeddings are allowed, because the caller is trusted here, unlike a server's clients.
    given: dict[str, Any] = {"one_process": True, "enable_mm_embeds": True}
    for name, value in arguments.items():
        if name not in (*_PARSERS, *IGNORED):
            raise TypeError(f"LLM has no argument {name!r}. It has: {', '.join(sorted([*_PARSERS, 'seed']))}.")
        if value is None:
            continue
        if name in _PARSERS:
            given[name] = _parsed(name, value)
        elif IGNORED[name].choices and str(value) not in IGNORED[name].choices:
            raise StartupError(f"{name}={value!r} is not supported. Leave it out.")
    return Settings(model, **given)


def _parsed(name: str, value: Any) -> Any:
    try:
        if isinstance(value, dict):
            text = json.dumps(value, default=os.fspath)
        elif isinstance(value, list | tuple):
            text = json.dumps(value) if _PARSERS[name] is values.strings else ",".join(value)
        else:
            text = str(value)
        return _PARSERS[name](text.removeprefix("torch.") if name == "dtype" else text)
    except ArgumentTypeError as error:
        raise StartupError(f"{name} {error}, not {value!r}.") from None
    except (TypeError, ValueError):
        raise StartupError(f"{name} cannot be {value!r}.") from None
