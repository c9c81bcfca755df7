"""vLLM's `PoolingParams` and `tokenization_kwargs`, and their conversion to the gateway's options."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from foveal import records
from foveal.errors import InvalidRequest
from foveal.formats.surrogates import well_formed
from foveal.services.gateway.pooling_request import PoolingRequest

_TOKENIZATION = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens", "truncation", "max_length")
_EXTRA = ("chat_template_kwargs", "max_tokens_per_query", "max_tokens_per_doc")


@dataclass(slots=True, kw_only=True)
class PoolingParams:
    """A field that is None keeps the model's own setting."""

    dimensions: int | None = None
    use_activation: bool | None = None  # Whether a vector gets unit length, or a reranker's score a sigmoid.
    extra_kwargs: Mapping[str, Any] | None = None


def to_options(params: Any, tokenization: Any, instruction: Any, every_token: bool = False) -> PoolingRequest:
    if not isinstance(params := PoolingParams() if params is None else params, PoolingParams):
        raise InvalidRequest(f"pooling_params must be a PoolingParams, not {type(params).__name__}.", "pooling_params")
    tokenization = _dict(tokenization, "tokenization_kwargs", _TOKENIZATION)
    extra = _dict(params.extra_kwargs, "extra_kwargs", _EXTRA)
    variables = _dict(extra.get("chat_template_kwargs"), "chat_template_kwargs", ("instruction",))
    if not isinstance(instruction := variables.get("instruction", instruction), str | None):
        raise InvalidRequest("instruction must be a string.", "instruction")
    if (side := tokenization.get("truncation_side", "right")) not in ("left", "right"):
        raise InvalidRequest("truncation_side must be 'left' or 'right'.", "truncation_side")
    # `truncation` with `max_length` is how transformers' tokenizers are asked to truncate.
    length = tokenization.get("max_length", -1) if _switch(tokenization.get("truncation"), "truncation") else 0
    retrieval = records.Retrieval(
        instruction=instruction and well_formed(instruction),
        add_special_tokens=_switch(tokenization.get("add_special_tokens"), "add_special_tokens"),
        truncate_prompt_tokens=_whole(tokenization.get("truncate_prompt_tokens", length), "truncate_prompt_tokens", -1),
        truncate_left=side == "left",
        max_query_tokens=_whole(extra.get("max_tokens_per_query", 0), "max_tokens_per_query", 0),
        max_document_tokens=_whole(extra.get("max_tokens_per_doc", 0), "max_tokens_per_doc", 0),
    )
    dimensions = None if params.dimensions is None else _whole(params.dimensions, "dimensions", 1)
    activation = _switch(params.use_activation, "use_activation")
    return PoolingRequest(records.PoolingParams(dimensions, activation, every_token), retrieval)


def _dict(given: Any, name: str, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(given := given or {}, Mapping) or given.keys() - {*keys}:
        raise InvalidRequest(f"{name} must be a dict whose keys are among: {', '.join(keys)}.", name)
    return {key: value for key, value in given.items() if value is not None}


def _whole(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InvalidRequest(f"{name} must be a whole number of at least {least}, not {value!r}.", name)
    return int(value)


def _switch(value: Any, name: str) -> bool | None:
    if not isinstance(value, bool | None):
        raise InvalidRequest(f"{name} must be True or False, not {value!r}.", name)
    return value
