"""From the Search service's messages to the gateway's inputs and options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from foveal.errors import InvalidRequest
from foveal.records import Media, Options, Part, PoolingParams, Retrieval
from foveal.rpc import wire
from foveal.services.gateway.dialects.grpc.messages import with_origins
from foveal.services.gateway.http.parsing import footprint
from foveal.services.gateway.pooling_request import Input, PoolingRequest, Role
from foveal.v1 import search_pb2


class InputRole(IntEnum):
    UNSPECIFIED = 0
    QUERY = 1
    DOCUMENT = 2


_ROLES: dict[InputRole, Role] = {
    InputRole.UNSPECIFIED: "input",
    InputRole.QUERY: "query",
    InputRole.DOCUMENT: "document",
}


@dataclass(frozen=True, slots=True)
class SearchInput:
    """This and the next three mirror the messages of search.proto."""

    parts: tuple[Part, ...] = ()
    token_ids: tuple[int, ...] = ()
    page: int = 0


@dataclass(frozen=True, slots=True)
class SearchOptions:
    instruction: str | None = None
    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int = 0
    truncate_left: bool = False
    max_query_tokens: int = 0
    max_document_tokens: int = 0
    cache_salt: str = ""
    processor_options: Options = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class EmbedRequest:
    model: str = ""
    inputs: tuple[SearchInput, ...] = ()
    media: tuple[Media, ...] = ()
    role: InputRole = InputRole.UNSPECIFIED
    options: SearchOptions = SearchOptions()
    every_token: bool = False


@dataclass(frozen=True, slots=True)
class ScoreRequest:
    model: str = ""
    queries: tuple[SearchInput, ...] = ()
    documents: tuple[SearchInput, ...] = ()
    media: tuple[Media, ...] = ()
    options: SearchOptions = SearchOptions()


def to_embedding(message: search_pb2.EmbedRequest) -> tuple[tuple[PoolingRequest, list[Input], Role], int]:
    """The options, the inputs and their role, and about how many bytes of memory they take."""
    given = wire.to_record(message, EmbedRequest)
    (inputs,) = _inputs({"inputs": given.inputs}, given.media)
    return (_request(given.options, given.every_token), inputs, _ROLES[given.role]), footprint(given)


def to_scoring(message: search_pb2.ScoreRequest) -> tuple[tuple[PoolingRequest, list[Input], list[Input]], int]:
    """The options, the queries and the documents, and about how many bytes of memory they take."""
    given = wire.to_record(message, ScoreRequest)
    queries, documents = _inputs({"queries": given.queries, "documents": given.documents}, given.media)
    return (_request(given.options), queries, documents), footprint(given)


def _request(options: SearchOptions, every_token: bool = False) -> PoolingRequest:
    if options.truncate_prompt_tokens < -1:
        raise InvalidRequest("truncate_prompt_tokens must be -1 or more.", "truncate_prompt_tokens")
    retrieval = Retrieval(
        instruction=options.instruction,
        truncate_prompt_tokens=options.truncate_prompt_tokens,
        truncate_left=options.truncate_left,
        max_query_tokens=options.max_query_tokens,
        max_document_tokens=options.max_document_tokens,
    )
    params = PoolingParams(options.dimensions, options.use_activation, every_token)
    return PoolingRequest(params, retrieval, options.processor_options, options.cache_salt)


def _inputs(lists: Mapping[str, Sequence[SearchInput]], media: Sequence[Media]) -> list[list[Input]]:
    """Convert each field's list of inputs."""
    media = with_origins(media)
    converted = [[_input(each, media, f"{name}[{i}]") for i, each in enumerate(lists[name])] for name in lists]
    used = {part.media_index for inputs in lists.values() for each in inputs for part in each.parts}
    if unused := [item for index, item in enumerate(media) if index not in used]:
        raise unused[0].refuse("is in no input. Give it a part with its media_index, or leave it out.")
    return converted


def _input(given: SearchInput, media: Sequence[Media], origin: str) -> Input:
    """A part's index is among the request's media in the message, and among the input's own in the result."""
    if bool(given.parts) == bool(given.token_ids):
        raise InvalidRequest(f"{origin} needs either parts or token_ids.", origin)
    parts = []
    items: list[Media] = []
    for part in given.parts:
        if part.media_index is None:
            parts.append(part)
        elif part.media_index < len(media):
            parts.append(Part(media_index=len(items)))
            items.append(media[part.media_index])
        else:
            raise InvalidRequest(f"{origin} refers to media[{part.media_index}], which the request lacks.", origin)
    if given.page:
        if len(items) != 1:
            raise InvalidRequest(f"{origin} has a page, so it needs exactly one item, which is a PDF.", origin)
        items = [replace(items[0], page=given.page)]
    return Input(tuple(parts), tuple(items), given.token_ids or None, origin)
