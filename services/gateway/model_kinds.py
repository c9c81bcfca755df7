"""What each kind of model can be asked for, and the refusal that tells a client what to ask for instead."""

from typing import Literal

from foveal.checkpoint.pooling import Kind, Pooling
from foveal.errors import InvalidRequest

# "embed" is one vector for each input, and "pool" is whatever the model gives for one.
Task = Literal["generate", "embed", "pool", "score"]

_ASKED = {
    "generate": "generates no text",
    "embed": "does not give one vector for an input",
    "pool": "gives no vectors",
    "score": "gives no scores",
}
# For each kind: its name in /v1/models, its tasks, what it is, and what to use.
_KINDS: dict[Kind | None, tuple[str, tuple[Task, ...], str, str]] = {
    None: (
        "chat",
        ("generate",),
        "a chat model",
        "/v1/chat/completions, /v1/completions, /v1/responses or /v1/messages (in Python, chat or generate). "
        "To search, serve an embedding model or a reranker, or this one with --runner pooling",
    ),
    Kind.VECTOR: (
        "embedding",
        ("embed", "pool", "score"),
        "an embedding model",
        "/v1/embeddings, /v1/rerank, /score or /pooling (in Python, embed or score)",
    ),
    Kind.SCORE: ("reranker", ("score",), "a reranker", "/v1/rerank or /score (in Python, score)"),
    Kind.TOKENS: (
        "late_interaction",
        ("pool", "score"),
        "a late-interaction model, with a vector for each token",
        "/pooling for those vectors, and /v1/rerank or /score for MaxSim (in Python, encode or score)",
    ),
}


def kind_name(pooling: Pooling | None) -> str:
    return _KINDS[pooling.kind if pooling else None][0]


def check_task(pooling: Pooling | None, task: Task) -> None:
    _, tasks, what, remedy = _KINDS[pooling.kind if pooling else None]
    if task not in tasks and not (task == "generate" and pooling and pooling.generates):
        raise InvalidRequest(f"This is {what}, so it {_ASKED[task]}. Use {remedy}.", "model")
