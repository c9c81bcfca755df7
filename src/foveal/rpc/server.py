"""The gRPC server that all four services run, with health, metrics, error handling and graceful shutdown."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from foveal.errors import DeviceBroken, FovealError, Overloaded, StartupError, Unavailable, WrongModel
from foveal.launcher.heartbeat import beat
from foveal.resources.heap import return_memory
from foveal.resources.ports import address
from foveal.rpc import status
from foveal.rpc.health import Health
from foveal.rpc.isolation import ALONE, BEGUN, Isolation
from foveal.rpc.methods import method_attributes, method_name
from foveal.rpc.pool import ReplicaPool
from foveal.rpc.tls import server_credentials
from foveal.rpc.watchdog import ReportsProgress, Watchdog
from foveal.settings import MIB, Settings
from foveal.settings.declarations import GRPC_PORTS
from foveal.telemetry.counters import pool_metrics
from foveal.telemetry.monitor import Monitor
from foveal.telemetry.request_stats import REQUEST_ID, RequestStats
from foveal.v1 import info_pb2, info_pb2_grpc

log = logging.getLogger(__name__)

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share a port that is in use.
    ("grpc.http2.max_ping_strikes", 0),  # Otherwise callers' keepalive pings would end a quiet stream.
    ("grpc.keepalive_time_ms", 30_000),  # Ping callers, so that work stops if a caller's machine vanishes.
]
_ERROR_KINDS = {
    "OK": "",
    "CANCELLED": "",
    "UNAVAILABLE": "unavailable",
    "FAILED_PRECONDITION": "unavailable",
    "DEADLINE_EXCEEDED": "timeout",
    "INTERNAL": "internal",
    "ABORTED": "internal",
}


class GrpcServer:
    """A gRPC server with Info, health and reflection. It is healthy while each of its pools has a healthy replica."""

    def __init__(
        self,
        role: str,
        settings: Settings,
        fingerprint: str,
        pools: Sequence[ReplicaPool] = (),
        stats_class: type[RequestStats] = RequestStats,
    ) -> None:
        self.role = role
        self.model = settings.name
        self.fingerprint = fingerprint
        self.pools = pools
        self.describe: Callable[[], Mapping[str, Any]] = dict  # Returns extra fields for InfoResponse.
        # Called at shutdown to drain work outside gRPC, such as HTTP requests.
        self.drains: list[Callable[[], Awaitable[None]]] = []
        # The progress of the model's thread. If it is set, a stall makes the watchdog end the process.
        self.progress: ReportsProgress | None = None
        self.shutting_down = False
        self.monitor = Monitor(role, stats_class)
        self.monitor.readers.append(lambda: pool_metrics({pool.role: pool.counters() for pool in pools}))
        self._settings = settings
        self._version = version("foveal")
        self._credentials = server_credentials(role, settings)
        # Internal requests carry whole files, whose size the gateway has already limited. The gateway accepts 1 MiB
        # more than its limit, so that a request just over the limit gets Foveal's error and not gRPC's.
        max_message_bytes = (settings.max_request_mb + 1) * MIB if role == "gateway" else 2**31 - 1
        public = _public_options(settings) if role == "gateway" else []
        self._server = grpc.aio.server(
            options=[*_OPTIONS, *public, ("grpc.max_receive_message_length", max_message_bytes)]
        )
        # A second server for health checks only. It has no TLS, because Kubernetes' gRPC probes do not support it.
        self._health_server = grpc.aio.server(options=_OPTIONS)
        self.names = [health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._health = Health(self.names, self.check)
        self._isolation = Isolation()
        self._failed = asyncio.Event()
        self._watchdog = Watchdog(role, partial(_set_from_any_thread, asyncio.get_running_loop(), self._failed))
        for server in (self._server, self._health_server):
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self.add("InfoService", info_pb2_grpc.add_InfoServiceServicer_to_server, self)

    def add(self, name: str, register: Callable[[Any, Any], None], servicer: Any) -> None:
        register(servicer, self._server)
        self.names.append(f"foveal.v1.{name}")

    @asynccontextmanager
    async def track_call(self, request: Any, context: Any) -> AsyncIterator[None]:
        """Wrap a handler in `call`, and record its metrics and trace.

        Every call but Info and health polls uses this. `request` is the call's message, or its class.
        """
        name = method_name(request.DESCRIPTOR)
        with self.monitor.watch(name, dict(context.invocation_metadata())) as stats:
            default_status = "OK"
            stats.client = _host(context.peer())
            try:
                if stats.id:
                    await context.send_initial_metadata(((REQUEST_ID, stats.id),))
                async with self.call(context):
                    try:
                        yield
                    # Record this here, because its gRPC status is the same as that of a request that is too large.
                    except Overloaded as error:
                        stats.fail(error)
                        raise
            except asyncio.CancelledError:
                default_status = "DEADLINE_EXCEEDED" if context.time_remaining() == 0 else "CANCELLED"
                raise
            finally:
                stats.status = context.code().name if context.code() else default_status
                stats.error = stats.error or _ERROR_KINDS.get(stats.status, "refused")
                stats.span.note({**method_attributes(name), "rpc.status_code": stats.status})

    @asynccontextmanager
    async def work(self, request: Any, context: Any) -> AsyncIterator[Callable[[Any], Awaitable[None]]]:
        """Wrap a handler that a `ReplicaPool` calls: `track_call`, plus isolation if the call is a last try.

        It yields the function with which a streaming handler must write its responses.
        """
        async with self.track_call(request, context):
            alone = ALONE in dict(context.invocation_metadata())
            with ExitStack() as until_response:
                if await self._isolation.enter(alone, until_response):
                    await context.send_initial_metadata(((BEGUN, "1"),))

                async def write(response: Any) -> None:
                    until_response.close()
                    await context.write(response)

                yield write

    @asynccontextmanager
    async def call(self, context: Any) -> AsyncIterator[None]:
        """Wraps each handler: checks the caller's model, passes on its deadline, and turns errors into statuses."""
        try:
            self._check_fingerprint(dict(context.invocation_metadata()).get(status.MODEL_KEY))
            status.limit_time(context.time_remaining())
            yield
        except DeviceBroken as error:
            self._watchdog.fail(error.message)
            await status.abort(context, error)
        except FovealError as error:
            await status.abort(context, error)
        except Exception:
            if self._watchdog.failure:
                await status.abort(context, DeviceBroken(self._watchdog.failure))
            log.exception("A call failed")
            await status.abort(context, FovealError(f"The {self.role} failed. Its log has the reason."))

    def _check_fingerprint(self, fingerprint: str | None) -> None:
        if fingerprint and fingerprint != self.fingerprint:
            raise WrongModel(f"The {self.role} serves another model, {self.model}. Give every service the same one.")

    async def Info(self, request: info_pb2.InfoRequest, context: Any) -> info_pb2.InfoResponse:
        async with self.call(context):
            self._check_fingerprint(request.fingerprint)
            return info_pb2.InfoResponse(
                role=f"ROLE_{self.role.upper()}",
                version=self._version,
                model=self.model,
                fingerprint=self.fingerprint,
                **self.describe(),
            )

    async def check(self) -> None:
        """Raise unless a request would work now."""
        if self.shutting_down:
            raise Unavailable("The server is shutting down.")
        await asyncio.gather(*(pool.check() for pool in self.pools))

    async def run(self, *jobs: Coroutine[Any, Any, None]) -> None:
        """Serve until a job fails or a signal arrives. SIGTERM lets calls in progress finish, and SIGINT does not."""
        gc.collect()
        # Otherwise each full collection would scan every imported object, and pause every stream meanwhile.
        gc.freeze()
        return_memory()  # Parsing a tokenizer leaves tens of megabytes free.
        loop = asyncio.get_running_loop()
        terminated = asyncio.Event()
        interrupted = asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, terminated.set)
        loop.add_signal_handler(signal.SIGINT, interrupted.set)
        own_jobs = interrupted.wait(), self._serve(terminated), self._health.follow(), *(p.follow() for p in self.pools)
        tasks = [asyncio.create_task(job) for job in (*own_jobs, self._stop_on_failure(), *map(self._run_job, jobs))]
        if self.progress and self._settings.stall_timeout:
            self._watchdog.watch(self.progress, self._settings.stall_timeout)
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            await asyncio.gather(self._server.stop(grace=1), self._health_server.stop(grace=None))
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, *(pool.close() for pool in self.pools), return_exceptions=True)
            self.monitor.tracer.close()
            # A busy model thread may hang and block the exit, so the watchdog keeps running in that case.
            if not (self.progress and self.progress.busy):
                self._watchdog.close()

    async def _run_job(self, job: Coroutine[Any, Any, None]) -> None:
        """Run a background job. If it breaks the device, wait for the watchdog to end the process."""
        try:
            await job
        except DeviceBroken as error:
            self._watchdog.fail(error.message)
            await asyncio.Future()

    async def _stop_on_failure(self) -> None:
        """After a fatal failure, abort every call so that callers fail over, and fail health checks until the exit."""
        await self._failed.wait()
        await self._health.fail()
        await self._server.stop(grace=None)
        await asyncio.Future()

    async def _serve(self, terminated: asyncio.Event) -> None:
        settings = self._settings
        if settings.metrics_port is not None:
            port = self.monitor.listen(settings.host, settings.metrics_port)
            log.info("Serving metrics on %s", address(settings.host, port))
        reflection.enable_server_reflection(self.names, self._server)
        given = settings.grpc_port if self.role == "gateway" else settings.port
        await self._start(self._server, "gRPC", GRPC_PORTS[self.role] if given is None else given, self._credentials)
        if settings.health_port is not None:
            await self._start(self._health_server, "health", settings.health_port)
        heartbeat = asyncio.create_task(beat())
        try:
            await terminated.wait()
            await self._shut_down_gracefully()
        finally:
            heartbeat.cancel()

    async def _start(self, server: grpc.aio.Server, what: str, port: int, credentials: Any = None) -> None:
        where = address(self._settings.host, port)
        try:
            port = server.add_secure_port(where, credentials) if credentials else server.add_insecure_port(where)
        except RuntimeError:
            raise StartupError(f"Cannot listen on {where}. Choose another port or host.") from None
        await server.start()
        log.info("Serving %s on %s", what, address(self._settings.host, port))

    async def _shut_down_gracefully(self) -> None:
        """Drain the server.

        Stopping it tells callers to send new calls elsewhere. Calls that outlast --shutdown-timeout are cut off, and
        their callers resume them on another replica.
        """
        log.info("Finishing the requests in progress")
        self.shutting_down = True
        await self._health.refresh()
        await asyncio.sleep(self._settings.shutdown_delay)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds := self._settings.shutdown_timeout):
                await asyncio.gather(asyncio.shield(self._server.stop(grace=seconds)), *(job() for job in self.drains))


def _public_options(settings: Settings) -> list[tuple[str, int]]:
    """Anyone can connect to the gateway, so connections that send nothing must not use up its file descriptors."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return [
        ("grpc.server_handshake_timeout_ms", round(min(settings.client_timeout, 10) * 1000)),
        # A client whose channel had no call for this long reconnects by itself for the next.
        ("grpc.max_connection_idle_ms", round(settings.client_timeout * 1000)),
        # The remaining descriptors are for HTTP and media downloads.
        ("grpc.max_allowed_incoming_connections", min(descriptors // 8, 2**20)),
    ]


def _set_from_any_thread(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(event.set)


def _host(peer: str) -> str:
    """The host in a gRPC peer string, such as `ipv6:%5B::1%5D:4000`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
