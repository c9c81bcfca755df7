"""The request for embeddings or scores that every wire format is translated to, and its results."""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

import numpy as np

from foveal.records import Chat, Media, Options, Part, PoolingParams, Retrieval

T = TypeVar("T")
Role = Literal["input", "query", "document"]  # An "input" is one whose use the client did not give.


@dataclass(frozen=True, slots=True)
class Input:
    """One thing to embed or score: `parts`, which get the model's own prompt, or else a `prompt`."""

    parts: tuple[Part, ...] = ()
    # With payloads, and not yet with hashes or headers. A PDF with a `page` stands for that page alone.
    media: tuple[Media, ...] = ()
    prompt: Chat | str | tuple[int, ...] | None = None  # A string is a finished prompt, with its own placeholders.
    origin: str = ""  # Where the client gave it, for errors to name.


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    """What all the inputs of one request share."""

    params: PoolingParams = PoolingParams()
    retrieval: Retrieval = Retrieval()  # Only its options: the instruction, special tokens and truncation.
    processor_options: Options = field(default_factory=dict)
    cache_salt: str = ""
    adapter: str = ""
    tenant: bytes = b""
    client: bytes = b""
    group: bytes = b""


@dataclass(frozen=True, slots=True)
class Pooled:
    """What the model made of one prompt."""

    values: np.ndarray  # float32 and read-only: [1, width], [tokens, width], or [1, 1] for a reranker's score.
    token_ids: tuple[int, ...]
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Score:
    """A pair's score. If its two sides were embedded apart, the tokens are the query's and then the document's."""

    score: float
    token_ids: tuple[int, ...]
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Results(Generic[T]):
    items: list[T]  # In the order of the inputs.
    prompt_tokens: int  # Of the prompts that ran, so a query that was embedded once counts once.
    cached_tokens: int
