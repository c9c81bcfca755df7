"""The results of `generate` and `chat`, with vLLM's fields."""

from collections.abc import Collection
from dataclasses import dataclass

from foveal.records import Logprob, Logprobs
from foveal.services.gateway.request import Delta


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """What vLLM calls `Logprob`."""

    logprob: float
    rank: int  # 1 for the likeliest token.
    decoded_token: str | None  # None without a tokenizer.


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length" or "repetition"
    stop_reason: int | str | None = None  # The stop string or the stop token id that ended the answer.
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, TokenLogprob]] | None = None  # For each token, by token id, with the chosen one first.
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


@dataclass(frozen=True, slots=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]  # With media placeholders expanded.
    outputs: list[CompletionOutput]
    num_cached_tokens: int


def to_completion(answer: Delta, stop_token_ids: Collection[int]) -> CompletionOutput:
    """`answer` is one whole choice. `stop_token_ids` are the tokens that count as a `stop_reason`."""
    assert answer.finish_reason
    last_token = answer.token_ids[-1]
    return CompletionOutput(
        index=answer.choice,
        text=answer.text,
        token_ids=list(answer.token_ids),
        finish_reason=answer.finish_reason.name.lower(),
        stop_reason=answer.stop_reason or (last_token if last_token in stop_token_ids else None),
        cumulative_logprob=sum(position.chosen.logprob for position in answer.logprobs) if answer.logprobs else None,
        logprobs=[_by_token_id(position) for position in answer.logprobs] or None,
        accepted_prediction_tokens=answer.usage.accepted_prediction_tokens,
        rejected_prediction_tokens=answer.usage.rejected_prediction_tokens,
    )


def _by_token_id(position: Logprobs) -> dict[int, TokenLogprob]:
    ranked = [(position.rank, position.chosen), *enumerate(position.top, 1)]
    return {token.token_id: TokenLogprob(token.logprob, rank, _decoded(token)) for rank, token in ranked}


def _decoded(token: Logprob) -> str | None:
    """Bytes that are only part of a character are spelled out, as they are over HTTP."""
    return token.piece.decode(errors="backslashreplace") or None
