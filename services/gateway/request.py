"""The request that every wire format is translated to, and the deltas in which its answer is streamed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from foveal.errors import InvalidRequest, TooLarge
from foveal.records import (
    MAX_PREDICTION_CHARACTERS,
    CallPiece,
    Chat,
    FinishReason,
    Layout,
    Logprobs,
    Media,
    Modality,
    Options,
    Size,
    TileSources,
    Timings,
    ToolChoice,
)
from foveal.settings import MIB

# Stop strings are limited because they are searched for at every token, on the event loop.
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_PARTS = 10_000  # Messages and their parts together.
MAX_INPUTS = 2048  # Inputs to embed or pairs to score, as in OpenAI's API.

# Where an item's data is: one URL, a URL for each frame of a video, or URLs of arrays by name. Among the arrays, the
# embeddings have the name "".
Source = str | tuple[str, ...] | dict[str, str]


def check_size(size: int, limit_mb: int) -> None:
    if size > limit_mb * MIB:
        raise TooLarge(f"The request is larger than the limit of {limit_mb} MiB (--max-request-mb).")


def check_inputs(count: int, param: str) -> None:
    if count > MAX_INPUTS:
        raise InvalidRequest(f"There are more than {MAX_INPUTS} inputs. Send them in several requests.", param)


def check_parts(messages: int, parts: Iterable[int]) -> None:
    """Enforce `MAX_PARTS`. `parts` has each message's count, and is not read if the messages alone are too many."""
    if messages > MAX_PARTS or messages + sum(parts) > MAX_PARTS:
        raise InvalidRequest(f"There are more than {MAX_PARTS} messages and parts.", param="messages")


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt with its media and options, independent of the wire format that it came in."""

    prompt: Chat | str | tuple[int, ...]
    media: tuple[Media, ...] = ()  # With payloads, and not yet with hashes or headers.
    sampling: Mapping[str, Any] = field(default_factory=dict)  # The fields of Sampling that the client set.
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = ""
    adapter: str = ""
    processor_options: Options = field(default_factory=dict)
    # None turns off the parsing of tool calls and reasoning, which then stay in the text.
    tool_choice: ToolChoice | None = ToolChoice()
    add_special_tokens: bool = True
    fit_max_tokens: bool = False  # Lower a `max_tokens` that does not fit in the context, instead of refusing it.
    grammar_field: str = "grammar"  # Where the client gave `sampling["grammar"]`, for errors to name.
    tenant: bytes = b""  # A hash of the API key. Tenants share no cache entry.
    client: bytes = b""  # Identifies the client for fair queuing.
    group: bytes = b""  # The same for all the prompts of one API request.
    prediction: str = field(default="", repr=False)  # Text that the answer is expected to resemble.
    keeps_stop: bool = False  # Whether the stop string that ends the answer stays in its text.
    taken: bool = False  # Whether `media` came from `Pipeline.take`, and so need no hashing.
    seen_media: int = 0  # So many first items have been prefilled, and their files are sent only if the LLM asks.

    def __post_init__(self) -> None:
        if len(self.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stop):
            raise InvalidRequest(f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters.", "stop")
        # A prediction changes no token, so one that is too long is cut, and not refused.
        object.__setattr__(self, "prediction", self.prediction[:MAX_PREDICTION_CHARACTERS])


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


@dataclass(frozen=True, slots=True)
class ItemDetails:
    """What a reply can report about one media item: its size, its tokens and its tiles."""

    origin: str
    modality: Modality
    tokens: int
    size: Size
    layout: Layout
    tiles: TileSources
    page: int = 0  # Counted from 1, if the item is a page of a PDF.
    frame_times: tuple[float, ...] = ()  # Of the frames that were sampled from a video, in seconds.


@dataclass(frozen=True, slots=True)
class Delta:
    """The next piece of one choice's answer. It mirrors ChatResponse in chat.proto, which explains the fields."""

    text: str
    token_ids: tuple[int, ...]
    finish_reason: FinishReason | None
    usage: Usage
    choice: int = 0
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()
    logprobs: tuple[Logprobs, ...] = ()
    stop_string: str = ""
    timings: Timings | None = None
    media: tuple[ItemDetails, ...] = ()

    @property
    def stop_reason(self) -> str:
        """As in vLLM: the stop string that ended the answer, or a fixed text for a loop."""
        return "repetition_detected" if self.finish_reason is FinishReason.REPETITION else self.stop_string


def joined(deltas: Sequence[Delta]) -> Delta:
    """Merge one choice's deltas into one, in which each tool call is whole."""
    pieces = groupby((piece for delta in deltas for piece in delta.calls), lambda piece: piece.index)
    calls = [list(group) for _, group in pieces]
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        token_ids=tuple(token for delta in deltas for token in delta.token_ids),
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=tuple(replace(call[0], arguments="".join(piece.arguments for piece in call)) for call in calls),
        logprobs=tuple(position for delta in deltas for position in delta.logprobs),
    )
