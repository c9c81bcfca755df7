"""Serving one POST request: reading its body within limits, sending its reply, and cancelling it on a disconnect."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing, nullcontext
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from foveal.errors import Crashed, FovealError, InvalidRequest
from foveal.rpc.status import limit_time
from foveal.rpc.threads import begin_request
from foveal.services.gateway.admission import Admission, AdmissionTicket
from foveal.services.gateway.concurrency.pacing import starting, take_turn
from foveal.services.gateway.dialects import Body, Json, Reply
from foveal.services.gateway.http.json_pieces import PIECE_BYTES, encode, regrouped
from foveal.services.gateway.http.parsing import LimitsOf, ParsedBody, parse_body
from foveal.services.gateway.request import check_size
from foveal.services.gateway.telemetry.request_stats import current_request_stats
from foveal.settings import Settings

log = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# Bytes a second. Without a minimum, a trickling upload could hold its admission ticket for ever.
_SLOWEST_UPLOAD = 8192
_SMALLEST_CHUNK = 4096
_RETRY_LATER = {"retry-after": "1"}
_REFUSAL_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY_LATER, 503: _RETRY_LATER}
_NO_RETRY = {"x-should-retry": "false"}  # OpenAI's and Anthropic's clients do not retry when they see this.


# A route's handler. It yields either a `Reply`, which is streamed, or JSON, which is sent whole.
Handler = Callable[[ParsedBody[Any], AdmissionTicket], AbstractAsyncContextManager[Reply | Json]]


def error_response(error: FovealError, kind: type[Body] = Body) -> Response:
    status, body = kind.refusal(error)
    return JSONResponse(body, status, _NO_RETRY if isinstance(error, Crashed) else _REFUSAL_HEADERS.get(status))


async def handle_post(
    http: HttpRequest, kind: type[Body], handler: Handler, limits_of: LimitsOf, admission: Admission, settings: Settings
) -> Response:
    """Admit the request and read its body. The rest of the work happens when the returned response is sent."""
    with ExitStack() as cleanup:
        try:
            host = http.client.host if http.client else ""
            ticket = cleanup.enter_context(closing(admission.admit(http.headers, host)))
            chunks = await _read_body(http, ticket, settings)
        except FovealError as error:
            return error_response(error, kind)
        limit_time(settings.request_timeout)
        begin_request(ticket.client)
        reply = _parse_and_handle(kind, chunks, handler, limits_of, ticket, settings)
        return _CancellableResponse(kind, reply, cleanup.pop_all())


@asynccontextmanager
async def _parse_and_handle(
    kind: type[Body],
    chunks: list[bytes],
    handler: Handler,
    limits_of: LimitsOf,
    ticket: AdmissionTicket,
    settings: Settings,
) -> AsyncIterator[Reply | Json]:
    """Parse the body and run the handler. Parsing is done here so that a disconnect cancels it too."""
    async with starting(ticket.client, ticket.group) if kind.runs_model else nullcontext():
        await take_turn(ticket.client, ticket.group)  # A client's burst of requests must not fill the loop's queue.
        parsed = await parse_body(kind, chunks, settings.max_json_depth, limits_of)
        chunks.clear()
        ticket.take_bytes(parsed.extra_bytes)
        async with handler(parsed, ticket) as reply:
            yield reply


async def _read_body(http: HttpRequest, ticket: AdmissionTicket, settings: Settings) -> list[bytes]:
    """Bytes count against the limits as they arrive, so a large Content-Length alone takes no room from others."""
    check_size(int(http.headers.get("content-length", 0)), settings.max_request_mb)
    chunks: list[bytes] = []
    size = 0
    clock = asyncio.get_running_loop().time
    began = clock()
    try:
        async with asyncio.timeout(settings.client_timeout) as timeout:
            async for chunk in http.stream():
                # Merge tiny chunks, since each has an overhead in memory.
                if chunks and len(chunks[-1]) < _SMALLEST_CHUNK:
                    chunks[-1] += chunk
                else:
                    chunks.append(chunk)
                size += len(chunk)
                check_size(size, settings.max_request_mb)
                ticket.take_bytes(len(chunk))
                timeout.reschedule(min(clock(), began + size / _SLOWEST_UPLOAD) + settings.client_timeout)
    except ClientDisconnect:
        raise InvalidRequest("The body was cut short.") from None
    except TimeoutError:
        raise InvalidRequest(
            f"The body stalled or crawled for {settings.client_timeout:g} s (--client-timeout)."
        ) from None
    return chunks


async def _send_whole(reply: Json, send: Send) -> None:
    body = encode(reply)
    left = body.size
    headers = [(b"content-length", b"%d" % left), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for piece in regrouped(body.pieces()):
        left -= len(piece)
        await _send_piece(piece, left > 0, send)


async def _send_piece(piece: bytes, more: bool, send: Send) -> None:
    await send({"type": "http.response.body", "body": piece, "more_body": more})
    if more and len(piece) >= PIECE_BYTES:  # `send` lets other tasks run only if the client is slow to read.
        await asyncio.sleep(0)


class _CancellableResponse(Response):
    """Runs a handler and cancels it if the client disconnects, which Starlette notices only once a stream has begun."""

    def __init__(
        self, kind: type[Body], handler: AbstractAsyncContextManager[Reply | Json], cleanup: ExitStack
    ) -> None:
        super().__init__()
        self.kind = kind
        self.handler = handler
        self.cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so `receive` returns only when the client disconnects.
        tasks = [asyncio.ensure_future(self._respond(scope, receive, send)), asyncio.ensure_future(receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self.cleanup.close()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_reply: Reply | None = None
        try:
            async with self.handler as reply:
                if isinstance(reply, dict):
                    return await _send_whole(reply, send)
                async for data in reply.events():
                    if not started_reply:  # The status waits for the first token, so that any refusal can still set it.
                        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
                        started_reply = reply
                    await _send_piece(data, True, send)
            await send({"type": "http.response.body"})
        except Exception as failure:
            if not isinstance(failure, FovealError):
                log.exception("A request failed")
            error = failure if isinstance(failure, FovealError) else FovealError("The gateway failed. See its log.")
            # Send an error event, because clients take a stream that just stops for a complete answer.
            if started_reply:
                if stats := current_request_stats.get(None):
                    stats.fail(error)
                await send({"type": "http.response.body", "body": started_reply.failure(error)})
            else:
                await error_response(error, self.kind)(scope, receive, send)
