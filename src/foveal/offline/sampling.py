"""Sampling parameters, with vLLM's names and defaults."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from typing import Any

from foveal.errors import InvalidRequest
from foveal.formats.surrogates import well_formed
from foveal.offline.structured import StructuredOutputsParams, to_grammar
from foveal.records import Sampling
from foveal.services.gateway.dialects.loops import ExtraArgs, RepetitionOptions
from foveal.services.gateway.dialects.objects import Object, parse

_INTEGER_FIELDS = ("top_k", "seed", "max_tokens", "n", "min_tokens", "logprobs")


@dataclass(slots=True)
class RepetitionDetectionParams:
    """Ends an answer whose last tokens are one pattern, `min_count` times over."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        _loop_fields(self, None)


class _LoopBody(Object):
    repetition_detection: RepetitionOptions | None = None
    extra_args: ExtraArgs = ExtraArgs()


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16  # None runs to the end of the context.
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    min_tokens: int = 0
    logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    include_stop_str_in_output: bool = False
    repetition_detection: RepetitionDetectionParams | Mapping[str, int] | None = None
    extra_args: Mapping[str, Any] | None = None  # The n-gram ban's ngram_size, window_size and whitelist_token_ids.
    prediction: str | None = None  # Text that the answer is expected to resemble.
    # Accepted for compatibility with vLLM, but only at values that have no effect.
    best_of: int | None = None
    use_beam_search: bool = False

    def __post_init__(self) -> None:
        sampling_fields(self)
        stop_strings(self)
        prediction_text(self)


def sampling_fields(params: SamplingParams) -> dict[str, Any]:
    """Validate `params`, and return the fields of `Sampling` that it sets.

    This runs at each use, because callers may change `params` in place.
    """
    for name, neutral in {"best_of": (None, 1, params.n), "use_beam_search": (False,)}.items():
        if getattr(params, name) not in neutral:
            raise InvalidRequest(f"{name} is not supported. Leave it out.", param=name)
    given = _loop_fields(params.repetition_detection, params.extra_args)
    for name in (field.name for field in fields(Sampling)):
        if name in given or (value := getattr(params, name, None)) is None:
            continue
        if name == "stop_token_ids":
            given[name] = token_ids(value, name)
        elif name == "logit_bias":
            given[name] = _logit_bias(value)
        elif isinstance(value, Integral if name in _INTEGER_FIELDS else Real):
            given[name] = int(value) if isinstance(value, Integral) else float(value)
        else:
            raise InvalidRequest(
                f"{name} must be {'a whole' if name in _INTEGER_FIELDS else 'a'} number, not {value!r}.", name
            )
    if params.structured_outputs is not None:
        given["grammar"] = to_grammar(params.structured_outputs)
    Sampling(**given)
    return given


def _loop_fields(detection: Any, extra_args: Any) -> dict[str, Any]:
    """The server's own parser reads these, so that offline and HTTP requests behave the same."""
    if detection is None and extra_args is None:
        return {}
    try:
        body = json.dumps({"repetition_detection": detection, "extra_args": extra_args}, default=_plain)
    except (TypeError, ValueError, RecursionError):
        param = "repetition_detection" if extra_args is None else "extra_args"
        raise InvalidRequest("repetition_detection and extra_args take only whole numbers, by name.", param) from None
    given = parse(_LoopBody, body.encode())
    options = given.repetition_detection
    return {"repetition_detection": options and options.detection(), "ngram_ban": given.extra_args.ban()}


def _plain(value: Any) -> Any:
    """A value that `json` does not know, such as a set of token ids or NumPy's integer, as one that it does."""
    if isinstance(value, RepetitionDetectionParams):
        return asdict(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else list(value)


def prediction_text(params: SamplingParams) -> str:
    if not isinstance(params.prediction, str | None):
        raise InvalidRequest("prediction must be a string.", "prediction")
    return well_formed(params.prediction or "")


def _logit_bias(given: Any) -> dict[int, float]:
    """Validate `logit_bias`. A token id may be a string of digits, as it is in JSON."""
    if not isinstance(given, Mapping) or not all(
        (isinstance(token, Integral) or (isinstance(token, str) and token.isdecimal())) and isinstance(bias, Real)
        for token, bias in given.items()
    ):
        raise InvalidRequest("logit_bias must be a dict from token ids to numbers.", "logit_bias")
    return {int(token): float(bias) for token, bias in given.items()}


def stop_strings(params: SamplingParams) -> tuple[str, ...]:
    stops = params.stop if isinstance(params.stop, Sequence) and not isinstance(params.stop, str) else [params.stop]
    if params.stop is not None and not all(isinstance(stop, str) for stop in stops):
        raise InvalidRequest("stop must be a string or a list of them. Token ids go in stop_token_ids.", "stop")
    return tuple(well_formed(stop) for stop in stops if stop)


def token_ids(given: Any, param: str) -> tuple[int, ...]:
    """Convert a list, an array or a tensor of token ids to a tuple."""
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, list | tuple | set | range) or not all(isinstance(token, Integral) for token in ids):
        raise InvalidRequest(f"{param} must be a flat list of whole numbers.", param)
    return tuple(map(int, ids))
