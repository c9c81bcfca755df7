"""Sends many requests at once, and tells a request's own errors from a failing server's."""

import asyncio
import json
import socket
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from foveal.cli.errors import CommandError
from foveal.cli.server import EventSplitter, Refused, ServerClient, message_of
from foveal.resources.cancellation import job_cancelled
from foveal.settings import MIB

T = TypeVar("T")
Events = AsyncIterator[dict[str, Any]]

_BYTES_IN_FLIGHT = 256 * MIB
_CHUNK_BYTES = MIB
_MAX_TRIES = 3
_PAUSE = 0.5
_OVERLOADED = (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.GATEWAY_TIMEOUT)


class ServerFailure(CommandError):
    """A request ran out of tries, for a reason that may not be its own. A later run should send it again."""


@dataclass(frozen=True, slots=True)
class Job:
    """The work for one item or page. `run` makes its requests one after another, and records the outcome."""

    size: int  # The bytes that the job holds until it ends.
    run: Callable[[], Awaitable[None]]


class Sender:
    """Runs jobs concurrently, and retries the requests that they make when the server fails.

    The number of requests in flight adapts: it shrinks on a 429 or a 504, and grows back towards `concurrency`.
    """

    def __init__(self, server: ServerClient, concurrency: int, wait: float) -> None:
        self.server = server
        self.concurrency = concurrency
        self.wait = wait
        self._window = float(concurrency)  # The current limit on requests in flight.
        self._requests = 0
        self._request_ended = asyncio.Event()
        self._probe: asyncio.Task[None] | None = None
        self._client = httpx.AsyncClient(transport=_transport(), **server.options)

    async def run(self, jobs: Iterator[Job]) -> None:
        """Run every job. An exception from one cancels the rest.

        `jobs` is advanced in a thread, and only when there is room, so it may read files and draw pages.
        """
        running: dict[asyncio.Task[None], int] = {}
        ended = asyncio.Queue[asyncio.Task[None]]()
        held = 0
        job_cancelled.set(stopping := threading.Event())  # Or Ctrl-C would wait for a PDF that hangs in the thread.
        async with self._client:
            try:
                while True:
                    has_room = len(running) < int(self._window) and held < _BYTES_IN_FLIGHT
                    if has_room and ended.empty() and (job := await asyncio.to_thread(lambda: next(jobs, None))):
                        task = asyncio.ensure_future(job.run())
                        task.add_done_callback(ended.put_nowait)
                        running[task] = job.size
                        held += job.size
                    elif running:
                        held -= running.pop(task := await ended.get())
                        task.result()
                    else:
                        return
            finally:
                stopping.set()
                tasks = [*running, *([self._probe] if self._probe else [])]
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def post(self, route: str, content: bytes) -> httpx.Response:
        """The whole reply to a request. Raises `Refused` or `ServerFailure`."""

        async def whole(response: httpx.Response) -> httpx.Response:
            await response.aread()
            return response

        return await self._request(route, content, whole)

    async def stream(self, route: str, content: bytes, read: Callable[[Events], Awaitable[T]]) -> T:
        """What `read` makes of a streamed reply's events. Raises `Refused` or `ServerFailure`.

        If `read` returns early, the connection is closed, which cancels the request. If the stream breaks, the request
        is sent again, and `read` is called again with the new stream from its start.
        """

        async def streamed(response: httpx.Response) -> T:
            async with aclosing(_events(response)) as events:
                return await read(events)

        return await self._request(route, content, streamed)

    async def _request(self, route: str, content: bytes, read: Callable[[httpx.Response], Awaitable[T]]) -> T:
        failures: list[str] = []
        while len(failures) < _MAX_TRIES:
            async with self._slot():
                try:
                    async with self._open(route, content) as response:
                        if response.is_success:
                            result = await read(response)
                            self._widen()
                            return result
                        await response.aread()
                except ServerFailure as error:
                    failures.append(error.message)
                except httpx.HTTPError as error:
                    failures.append(f"The connection broke ({type(error).__name__}).")
                else:
                    self.server.check_key(response)
                    if response.status_code in _OVERLOADED:
                        self._window = max(min(self._window, self._requests) - 1, 1)
                    if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
                        after = response.headers.get("retry-after", "")
                        await asyncio.sleep(min(int(after), 60) if after.isdecimal() else _PAUSE)
                        continue
                    if not response.is_server_error:
                        self._widen()
                        raise Refused(response)
                    failures.append(message_of(response))
                    # Only a 500 that a healthy server gives at the last try belongs to the request.
                    if response.status_code == httpx.codes.INTERNAL_SERVER_ERROR and len(failures) == _MAX_TRIES:
                        await self._until_healthy()
                        raise Refused(response)
                await self._until_healthy()
        raise ServerFailure(failures[-1])

    def _widen(self) -> None:
        self._window = min(self._window + 1 / self._window, self.concurrency)

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """Hold a place in the window, which may have shrunk since the job began."""
        while self._requests >= int(self._window):
            self._request_ended.clear()
            await self._request_ended.wait()
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._request_ended.set()

    @asynccontextmanager
    async def _open(self, route: str, content: bytes) -> AsyncIterator[httpx.Response]:
        async def chunks() -> AsyncIterator[bytes]:
            """Stream the body, since httpx holds a whole one in a reference cycle until the garbage collector runs."""
            for start in range(0, len(content), _CHUNK_BYTES):
                yield content[start : start + _CHUNK_BYTES]

        length = {"content-length": str(len(content))}
        async with self._client.stream("POST", self.server.root + route, content=chunks(), headers=length) as response:
            yield response

    async def _until_healthy(self) -> None:
        """Wait until the server's /health answers. Requests that failed together share one probe."""
        if not self._probe or self._probe.done():
            self._probe = asyncio.create_task(self._poll())
        await asyncio.shield(self._probe)

    async def _poll(self) -> None:
        deadline = time.monotonic() + self.wait
        while True:
            await asyncio.sleep(_PAUSE)
            with suppress(httpx.HTTPError):
                if not (await self._client.get(f"{self.server.root}/health", timeout=10)).is_server_error:
                    return
            if time.monotonic() > deadline or (self.server.process and self.server.process.poll() is not None):
                raise CommandError(f"The server at {self.server} has gone away.")


def _transport() -> httpx.AsyncHTTPTransport:
    """Idle connections are not kept, since httpx's work for each request grows with the square of their number."""
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]  # TCP keepalive detects a host that has vanished.
    if hasattr(socket, "TCP_KEEPIDLE"):
        options += [(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60), (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)]
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncHTTPTransport(limits=limits, socket_options=options)


async def _events(response: httpx.Response) -> AsyncGenerator[dict[str, Any], None]:
    """The events of a stream in OpenAI's form. An error event, or an end before `[DONE]`, is a `ServerFailure`."""
    splitter = EventSplitter()
    async for chunk in response.aiter_bytes():
        for data in splitter.feed(chunk):
            if data == b"[DONE]":
                return
            try:
                if error := (event := json.loads(data)).get("error"):
                    raise ServerFailure(str(error["message"]))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise ServerFailure("The server sent an event that is not in OpenAI's form.") from None
            yield event
    raise ServerFailure("The server stopped before the answer was complete.")
