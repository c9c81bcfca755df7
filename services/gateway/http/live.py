"""The WebSocket of live sessions: its handshake, the pumping of its messages, and its end."""

import asyncio
import json
from contextlib import closing, suppress

from starlette.responses import JSONResponse, Response
from starlette.websockets import WebSocket, WebSocketDisconnect

from foveal.errors import DeadlineExceeded, FovealError, InvalidRequest, Unavailable
from foveal.services.gateway.admission import Admission
from foveal.services.gateway.auth import is_allowed_origin, with_subprotocol_key
from foveal.services.gateway.backend import GrpcBackend
from foveal.services.gateway.dialects import Body
from foveal.services.gateway.dialects.realtime.client_events import new_id
from foveal.services.gateway.dialects.realtime.jobs import SessionJobs
from foveal.services.gateway.dialects.realtime.metrics import SessionMetrics
from foveal.services.gateway.dialects.realtime.model import SessionModel
from foveal.services.gateway.dialects.realtime.server_events import Outbox
from foveal.services.gateway.dialects.realtime.session import Session
from foveal.services.gateway.http.connections import REALTIME_PATH
from foveal.services.gateway.http.streaming import error_response
from foveal.services.gateway.inputs.fetch import Fetcher
from foveal.services.gateway.model_kinds import check_task
from foveal.services.gateway.pipeline import Pipeline
from foveal.telemetry.monitor import Monitor
from foveal.telemetry.request_stats import REQUEST_ID

_SUBPROTOCOL = "realtime"
_NORMAL, _RESTARTING = 1000, 1012  # Close codes.
# Starlette and uvicorn raise RuntimeError for a message to a socket that has begun to close.
_CLOSED = (WebSocketDisconnect, RuntimeError)


class LiveSessions:
    def __init__(self, pipeline: Pipeline, backend: GrpcBackend, admission: Admission, monitor: Monitor) -> None:
        self._pipeline = pipeline
        self._backend = backend
        self._admission = admission
        self._monitor = monitor
        self._settings = pipeline.settings
        self._fetcher = Fetcher(pipeline.settings)
        self._metrics = SessionMetrics(monitor.registry)
        self._draining = asyncio.Event()

    async def drain(self) -> None:
        """Have each session close after its response in progress. The HTTP server waits for their connections."""
        self._draining.set()

    async def serve(self, socket: WebSocket) -> None:
        with suppress(WebSocketDisconnect):
            if not is_allowed_origin(socket.headers, self._settings.allowed_origins):
                error = InvalidRequest("A page of this origin may not open a session. Add it to --allowed-origins.")
                return await self._refuse(socket, JSONResponse(Body.refusal(error)[1], 403), error)
            try:
                await self._open(socket)
            except FovealError as refusal:
                await self._refuse(socket, error_response(refusal), refusal)

    async def _open(self, socket: WebSocket) -> None:
        host = socket.client.host if socket.client else ""
        offered = socket.scope["subprotocols"]
        with closing(self._admission.admit_session(with_subprotocol_key(socket.headers, offered), host)) as ticket:
            if self._draining.is_set():
                raise Unavailable("The gateway is shutting down. Connect again.")
            check_task(self._pipeline.pooling, "generate")
            name = new_id("sess")
            model = SessionModel(self._pipeline, self._backend, self._fetcher, ticket)
            model_name = await model.name(socket.query_params.get("model", ""))
            await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in offered else None)
            jobs = SessionJobs(self._settings, self._monitor, ticket, {**socket.headers, REQUEST_ID: name}, host)
            session = Session(name, model_name, model, jobs, self._metrics, self._settings.max_json_depth)
            with self._metrics.open.track_inprogress(), closing(session):
                await self._run(socket, session)

    async def _refuse(self, socket: WebSocket, response: Response, error: FovealError) -> None:
        with self._monitor.watch(REALTIME_PATH, socket.headers) as stats:
            stats.client = socket.client.host if socket.client else ""
            stats.status = str(response.status_code)
            stats.fail(InvalidRequest(error.message) if response.status_code == 401 else error)
        await socket.send_denial_response(response)

    async def _run(self, socket: WebSocket, session: Session) -> None:
        """Each task returns the code to close with, or None if the client has gone."""
        ends = [self._read(socket, session), self._write(socket, session.outbox), self._end_on_drain(session)]
        tasks = [asyncio.create_task(each) for each in ends]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if code := done.pop().result():
            with suppress(TimeoutError, *_CLOSED):
                async with asyncio.timeout(self._settings.client_timeout):
                    await socket.close(code)

    async def _read(self, socket: WebSocket, session: Session) -> int | None:
        seconds = self._settings.request_timeout
        while True:
            await session.outbox.join()  # A client that does not read cannot make events pile up.
            try:
                async with asyncio.timeout(seconds):
                    message = await socket.receive()
            except TimeoutError:
                error = DeadlineExceeded(f"The session sent no event for {seconds:g} s (--request-timeout).")
                session.outbox.refuse(error, None, "session_expired")
                await session.outbox.join()
                return _NORMAL
            if message["type"] == "websocket.disconnect":
                return None
            await session.receive(message.pop("bytes", None) or (message.pop("text", None) or "").encode())

    async def _write(self, socket: WebSocket, outbox: Outbox) -> int | None:
        with suppress(TimeoutError, *_CLOSED):
            while True:
                text = json.dumps(await outbox.get())
                async with asyncio.timeout(self._settings.client_timeout):
                    await socket.send_text(text)
                outbox.task_done()
        return None

    async def _end_on_drain(self, session: Session) -> int | None:
        await self._draining.wait()
        await session.drain()
        await session.outbox.join()
        return _RESTARTING
