"""Checking a request to embed or score, as far as that needs no tokenizer."""

from collections.abc import Sequence

from foveal.errors import InvalidRequest
from foveal.records import Media, Part, Retrieval


def check_retrieval(request: Retrieval, media: Sequence[Media], context: int) -> None:
    given = [request.input, request.query or request.document, request.chat, request.token_ids]
    if sum(map(bool, given)) != 1:
        raise InvalidRequest(
            "Give one of an input, a query, a document, a query with a document, a chat and token ids."
        )
    if any(part.media_index is not None and part.media_index >= len(media) for part in parts_of(request)):
        raise InvalidRequest(f"A part refers to an item past the request's {len(media)}.")
    if not -1 <= request.truncate_prompt_tokens <= context:
        raise InvalidRequest(
            f"truncate_prompt_tokens must be at most the maximum context length, {context} (--max-model-len), or -1 "
            "for that length.",
            "truncate_prompt_tokens",
        )
    if min(request.max_query_tokens, request.max_document_tokens) < 0:
        raise InvalidRequest("A limit on a query's or a document's tokens cannot be negative.")


def token_limit(request: Retrieval, context: int) -> int:
    """The length to which the prompt is cut, or zero if it is not."""
    return context if request.truncate_prompt_tokens == -1 else request.truncate_prompt_tokens


def parts_of(request: Retrieval) -> list[Part]:
    messages = request.chat.messages if request.chat else ()
    return [*request.input, *request.query, *request.document, *(part for each in messages for part in each.parts)]


def field_of(request: Retrieval) -> str:
    """The field of an API request that an error about the prompt names."""
    return "messages" if request.chat else "documents" if request.document else "query" if request.query else "input"
