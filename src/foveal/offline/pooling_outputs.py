"""The results of `embed`, `encode` and `score`, with vLLM's fields."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(frozen=True, slots=True, eq=False)
class PoolingOutput:
    data: Tensor  # float32 [width], or [tokens, width].


@dataclass(frozen=True, slots=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class PooledResult(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]  # With media placeholders expanded.
    num_cached_tokens: int
    finished: bool = True


class EmbeddingRequestOutput(PooledResult[EmbeddingOutput]):
    """What `embed` gives for one input."""


class PoolingRequestOutput(PooledResult[PoolingOutput]):
    """What `encode` gives for one input."""


class ScoringRequestOutput(PooledResult[ScoringOutput]):
    """What `score` gives for one pair."""
