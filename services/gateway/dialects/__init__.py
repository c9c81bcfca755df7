"""The wire formats. Each translates its body to the gateway's requests, and their deltas to its reply."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Annotated, Any, ClassVar, Protocol, Self

from pydantic import Field

from foveal import errors
from foveal.errors import FovealError
from foveal.records import Media
from foveal.services.gateway.dialects.objects import Object
from foveal.services.gateway.http.json_pieces import encode, regrouped
from foveal.services.gateway.inputs.screening import PromptLimits
from foveal.services.gateway.request import Delta, Request, Source

Json = dict[str, Any]
Sources = list[tuple[Media, Source]]  # A request's items, with where to get each one's payload.
Deltas = AsyncIterator[tuple[int, Delta]]  # Each with the index of its request.
# A reply calls this with the bytes that it adds in memory. It raises if there is no room for them.
ReserveBytes = Callable[[int], None]
TokenId = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]

# The HTTP status, and OpenAI's type and code, for each error. The first row that matches is used.
_ERRORS: list[tuple[type[FovealError], int, str, str | None]] = [
    (errors.TooLarge, 413, "invalid_request_error", "request_too_large"),
    (errors.ContextTooLong, 400, "invalid_request_error", "context_length_exceeded"),
    (errors.BadMedia, 400, "invalid_request_error", "invalid_media"),
    (errors.InvalidRequest, 400, "invalid_request_error", None),
    (errors.Unauthorized, 401, "invalid_request_error", "invalid_api_key"),
    (errors.NotFound, 404, "invalid_request_error", "model_not_found"),
    (errors.Overloaded, 429, "rate_limit_error", "server_overloaded"),
    (errors.Crashed, 500, "server_error", "replicas_lost"),
    (errors.Unavailable, 503, "server_error", "service_unavailable"),
    (errors.DeadlineExceeded, 504, "server_error", "timeout"),
    (FovealError, 500, "server_error", None),
]


def reserve_unlimited(size: int) -> None:
    """A `ReserveBytes` with no limit."""


def event(payload: Json, name: str = "") -> bytes:
    """A server-sent event."""
    return b"".join(event_pieces(payload, name))


def event_pieces(payload: Json, name: str = "") -> Iterator[bytes]:
    """A server-sent event that may be large."""
    head = f"event: {name}\ndata: " if name else "data: "
    return regrouped([head.encode(), *encode(payload, ensure_ascii=True).pieces(), b"\n\n"])


class Reply(Protocol):
    """Writes a request's deltas in one wire format, either as one JSON object or as server-sent events."""

    async def whole(self) -> Json:
        """The reply when it is not streamed. Its large parts are `EncodedJson`."""

    def events(self) -> AsyncGenerator[bytes, None]:
        """The streamed reply. No event may come before the first delta, because sending one commits to status 200."""

    def failure(self, error: FovealError) -> bytes:
        """The error event that ends a stream which has already begun."""


class Body(Object):
    """The JSON body of a POST route."""

    reply_fields: ClassVar[tuple[str, ...]] = ("model",)  # The fields and cached properties that `for_reply` keeps.
    runs_model: ClassVar[bool] = False
    model: str = ""

    @staticmethod
    def screen(body: Json, limits: PromptLimits, /) -> None:
        """Refuse the plain JSON of a body whose prompt cannot fit. Each wire format's is in `inputs/screening.py`."""
        raise NotImplementedError

    def echoed(self) -> Json:
        """The fields that the reply repeats."""
        return {}

    def for_reply(self) -> Self:
        """A copy with only the fields that are read after `requests()`, so that the others can be freed."""
        kept = object.__new__(type(self))
        values = {name: getattr(self, name) for name in self.reply_fields}
        kept.__setstate__({"__dict__": values, "__pydantic_fields_set__": set(), "__pydantic_extra__": {}})
        return kept

    def requests(self) -> list[tuple[Request, Sources]]:
        raise NotImplementedError

    @staticmethod
    def refusal(error: FovealError) -> tuple[int, Json]:
        """The HTTP status and the JSON body that report `error` in this wire format."""
        status, kind, code = next(row[1:] for row in _ERRORS if isinstance(error, row[0]))
        return status, {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


class GeneratingBody(Body):
    """The body of a route that generates tokens."""

    reply_fields: ClassVar[tuple[str, ...]] = ("model", "stream")
    runs_model: ClassVar[bool] = True
    logprob_bytes: ClassVar[int] = 50  # A low estimate of the bytes that one logprob takes in a reply.
    stream: bool = False

    def reply(self, model: str, deltas: Deltas, reserve: ReserveBytes = reserve_unlimited) -> Reply:
        raise NotImplementedError
