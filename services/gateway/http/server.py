"""The gateway's HTTP server: uvicorn with our own acceptor, and its graceful shutdown."""

import asyncio
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from foveal.resources.ports import address, listen
from foveal.services.gateway.http.connections import Acceptor, HttpConnection, WebSocketConnection
from foveal.settings import MIB, Settings
from foveal.settings.declarations import HTTP_PORT, LISTENER

log = logging.getLogger(__name__)

_DRAIN_GRACE_SECONDS = 0.25  # When draining begins, a client that has just connected has this long to send its request.


def open_listener(settings: Settings) -> socket.socket:
    if inherited := os.environ.get(LISTENER):
        listener = socket.socket(fileno=int(inherited))
    else:
        listener = listen(settings.host, HTTP_PORT if settings.port is None else settings.port)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading, or has vanished.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(settings.client_timeout * 1000))
    return listener


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket, settings: Settings) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws=WebSocketConnection,
            ws_max_size=min(settings.max_request_mb, settings.max_session_mb) * MIB,
            ws_ping_timeout=settings.client_timeout,
            ws_per_message_deflate=False,  # Images hardly compress, and inflating them would hold up the event loop.
            log_config=None,
            access_log=False,
            # Longer than the idle timeouts of clients and proxies, so the server never closes a connection that they
            # are about to use.
            timeout_keep_alive=75,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
        )
        super().__init__(config)
        self._listener = listener
        self._client_timeout = settings.client_timeout
        self._ended = asyncio.Event()
        self._accepting: asyncio.Task[None] | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        acceptor = Acceptor(self._listener, self.config.ssl, self._client_timeout)
        options = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        self._accepting = asyncio.create_task(acceptor.run(lambda client: HttpConnection(acceptor, client, **options)))

    def _stop_accepting(self) -> None:
        if self._accepting:
            self._accepting.cancel()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The gRPC server handles the signals, so uvicorn must not.

    async def run_until_cancelled(self) -> None:
        log.info("Serving HTTP on %s", address(*self._listener.getsockname()[:2]))
        serving = asyncio.create_task(self.serve())
        try:
            await asyncio.shield(serving)
            self._ended.set()
            await asyncio.Future()
        finally:
            self._stop_accepting()
            self.should_exit = True
            await asyncio.wait([serving], timeout=1)  # Give streams a moment to send their error event.
            serving.cancel()

    async def drain(self) -> None:
        """Take no more connections, and wait for the requests in progress."""
        self._stop_accepting()
        await asyncio.sleep(0)  # A connection that was just accepted is counted only on the loop's next turn.
        await asyncio.sleep(_DRAIN_GRACE_SECONDS if self.server_state.connections else 0)
        self.should_exit = True
        while not self._ended.is_set():
            self._finish_tls_shutdowns()
            await asyncio.sleep(0.05)

    def _finish_tls_shutdowns(self) -> None:
        """Stop reading from TLS connections that are closing. What was written to them is still delivered.

        Closing a TLS connection waits for the client's close_notify, which an idle client never sends.
        """
        for transport in [connection.transport for connection in self.server_state.connections]:
            if self.config.is_ssl and transport.is_closing() and (own := transport.get_extra_info("socket")):
                with suppress(OSError), socket.fromfd(own.fileno(), own.family, own.type) as copy:
                    copy.shutdown(socket.SHUT_RD)
