"""Accepting HTTP connections, and dropping those that hold a file descriptor and send nothing.

uvicorn sets no deadline before a request's headers are complete, and never sees a TLS handshake that does not end. So
the gateway accepts connections itself, and hands each to uvicorn's protocol.
"""

import asyncio
import errno
import logging
import math
import socket
import ssl
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode, Frame

from foveal.resources.descriptors import file_limit

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 2**16
REALTIME_PATH = "/v1/realtime"
_MAX_PIPELINED = 256  # Requests on one connection that have not been answered.
_MAX_FRAGMENTS = 2**16  # Of one WebSocket message. Each takes memory, even if it is empty.
_CROWDED_SHARE = 0.75  # The share of the file limit past which idle connections are dropped.
_GRACE_SECONDS = 0.25  # A connection is not dropped to make room until it has been idle for this long.
_UPLOAD_PROGRESS = 8192  # An upload's idle time is reset each time that this many bytes of its body arrive.
_PAUSE_SECONDS = 0.05
_LOG_SECONDS = 10
_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Acceptor:
    """Accepts connections, and keeps those that wait for their client in the order in which they became idle."""

    def __init__(self, listener: socket.socket, context: ssl.SSLContext | None, client_timeout: float) -> None:
        self.client_timeout = client_timeout
        self.idle = OrderedDict["HttpConnection", float]()
        self._listener = listener
        self._context = context
        self._handshakes: set[asyncio.Task[None]] = set()
        self._unlogged = Counter[str]()
        self._logged_at: dict[str, float] = {}

    async def run(self, connect: Callable[[socket.socket], "HttpConnection"]) -> None:
        """Accept connections until cancelled, and then close the listener."""
        self._listener.setblocking(False)
        try:
            while True:
                await self._readable()
                for _ in range(64):
                    if not await self._accept(connect):
                        break
        finally:
            self._listener.close()

    async def _readable(self) -> None:
        """Wait for a connection. Unlike `loop.sock_accept`, this loses none when it is cancelled."""
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(self._listener.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._listener.fileno())

    async def _accept(self, connect: Callable[[socket.socket], "HttpConnection"]) -> bool:
        """Accept one connection. Returns whether another may be accepted at once."""
        try:
            client, _ = self._listener.accept()
        except OSError as error:
            if error.errno in _OUT_OF_FILES:
                self.warn(f"Cannot accept a connection: {error.strerror} (ulimit -n is {file_limit()})")
                self._make_room()
                await asyncio.sleep(_PAUSE_SECONDS)
            return False
        task = asyncio.create_task(self._open(connect(client), client))
        self._handshakes.add(task)
        task.add_done_callback(self._handshakes.discard)
        # A new descriptor takes the lowest free number, so this also counts gRPC's connections and downloads.
        if client.fileno() < _CROWDED_SHARE * file_limit():
            return True
        if not self._make_room() and len(self.idle) > 8:
            await asyncio.sleep(_PAUSE_SECONDS)  # The idle connections are all too new to drop.
        return False

    async def _open(self, connection: "HttpConnection", client: socket.socket) -> None:
        tls: dict[str, Any] = {"ssl": self._context, "ssl_handshake_timeout": math.ceil(self.client_timeout) + 1}
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(lambda: connection, client, **(tls if self._context else {}))
        except OSError:  # The handshake failed, or the client has gone.
            connection.mark_active()
            if not self._context:  # Otherwise the transport owns the socket, and closes it.
                client.close()

    def _make_room(self) -> bool:
        """Drop the oldest quarter of the idle connections, and say whether any was dropped."""
        latest = time.monotonic() - _GRACE_SECONDS
        oldest = islice(self.idle.items(), len(self.idle) // 4 + 2)
        dropped = [connection for connection, since in oldest if since <= latest and not connection.is_writing]
        for connection in dropped:
            connection.drop(f"Dropped an idle connection near the limit of {file_limit()} open files (ulimit -n)")
        return bool(dropped)

    def warn(self, message: str) -> None:
        """Log each message at most once in `_LOG_SECONDS`."""
        self._unlogged[message] += 1
        if (now := time.monotonic()) >= self._logged_at.get(message, -math.inf) + _LOG_SECONDS:
            self._logged_at[message] = now
            count = self._unlogged.pop(message)
            log.warning("%s%s", message, f", {count} times since the last report" if count > 1 else "")


class HttpConnection(HttpToolsProtocol):
    """uvicorn's protocol, with a deadline and a size limit for a request's headers."""

    def __init__(self, acceptor: Acceptor, client: socket.socket, **options: Any) -> None:
        super().__init__(**options)
        self._acceptor = acceptor
        self._socket = client
        self._deadline: asyncio.TimerHandle | None = None
        self._header_bytes = 0
        self._body_bytes = 0
        self._unanswered: list[RequestResponseCycle] = []
        self._mark_idle(acceptor.client_timeout)

    @property
    def is_writing(self) -> bool:
        return bool(self.transport and self.transport.get_write_buffer_size())

    def drop(self, reason: str) -> None:
        self._acceptor.warn(reason)
        self.mark_active()
        if self.transport:
            self.transport.abort()
        else:  # There is no transport until the TLS handshake ends, and this makes the handshake fail.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def mark_active(self) -> None:
        """The connection no longer waits for its client."""
        self._acceptor.idle.pop(self, None)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _mark_idle(self, seconds: float | None) -> None:
        """The connection waits for its client. It is dropped after `seconds`, if they are given."""
        self.mark_active()
        self._acceptor.idle[self] = time.monotonic()
        if seconds is not None:
            reason = "Dropped a connection that did not send a request's headers in time (--client-timeout)"
            self._deadline = self.loop.call_later(seconds, self.drop, reason)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)  # The parser's callbacks reset the count, unless all of this is headers.
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are larger than the limit of {MAX_HEADER_BYTES} bytes.")

    def _should_upgrade(self) -> bool:
        """Any other request that asks for an upgrade is served as plain HTTP."""
        is_realtime = self.url.partition(b"?")[0] == REALTIME_PATH.encode()
        return is_realtime and not self._unanswered and super()._should_upgrade()

    def handle_websocket_upgrade(self) -> None:
        self.mark_active()  # The session sets its own deadlines.
        super().handle_websocket_upgrade()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self.cycle and not self._unanswered:  # The next request begins on a kept-alive connection.
            self._mark_idle(self._acceptor.client_timeout)

    def on_headers_complete(self) -> None:
        if len(self._unanswered) >= _MAX_PIPELINED:
            raise ValueError("There are too many pipelined requests.")  # uvicorn answers 400, and closes.
        super().on_headers_complete()
        self._header_bytes = 0
        if self.parser.should_upgrade() and self._should_upgrade():
            return
        self._unanswered.append(self.cycle)
        if len(self._unanswered) == 1:
            self._mark_idle(None)  # The route that reads the body sets its deadline.

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes >= _UPLOAD_PROGRESS and len(self._unanswered) == 1:
            self._body_bytes = 0
            self._mark_idle(None)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._header_bytes = 0
        if self._unanswered:
            self.mark_active()

    def on_response_complete(self) -> None:
        self._unanswered = [cycle for cycle in self._unanswered if not cycle.response_complete]
        super().on_response_complete()
        if not self._unanswered and self in self.connections:
            # uvicorn's own keep-alive timer is cancelled by any byte, even one that begins no request.
            self._mark_idle(self.timeout_keep_alive + self._acceptor.client_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self.mark_active()
        for cycle in self._unanswered:  # uvicorn reports a disconnect only to the last of several pipelined requests.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)


class WebSocketConnection(WebSocketsSansIOProtocol):
    """uvicorn's protocol, which here logs no handshake and leaves an open session to end itself at shutdown."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # A handshake's headers and URL may hold a key, and its frames hold the users' pictures.
        self.conn.debug = False
        self.logger = logging.getLogger(f"{__name__}.websocket")
        self.logger.setLevel(logging.WARNING)

    def handle_cont(self, event: Frame) -> None:
        if len(self.frames) < _MAX_FRAGMENTS:
            super().handle_cont(event)
        elif not self.close_sent:
            self.conn.fail(CloseCode.MESSAGE_TOO_BIG, f"The message has more than {_MAX_FRAGMENTS} fragments.")
            self.handle_parser_exception()

    def shutdown(self) -> None:
        if self.close_sent:
            super().shutdown()
