"""The client side of gRPC: a channel to one replica of another service."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from foveal.errors import DeadlineExceeded, FovealError, Lost, Unavailable, WrongModel
from foveal.rpc import status, tls, uploads
from foveal.rpc.isolation import ALONE
from foveal.rpc.methods import method_attributes, method_name
from foveal.rpc.outliers import OutlierDetector
from foveal.rpc.threads import off_loop
from foveal.settings import Settings
from foveal.telemetry.spans import span
from foveal.v1 import encoder_pb2_grpc, info_pb2, info_pb2_grpc, llm_pb2_grpc, renderer_pb2_grpc, upload_pb2_grpc

log = logging.getLogger(__name__)

_POLL_UP = 1  # Seconds between Info polls while the replica answers.
_POLL_DOWN = 0.1  # Seconds between Info polls while it does not.
_PROBE_TIMEOUT_SECONDS = 3
_DIAGNOSE_EVERY = 10  # Check for a TLS mismatch once in this many failed polls.
_STUBS = {
    "renderer": renderer_pb2_grpc.RendererServiceStub,
    "encoder": encoder_pb2_grpc.EncoderServiceStub,
    "llm": llm_pb2_grpc.LlmServiceStub,
}
_UPLOAD_STUBS = {"encoder": upload_pb2_grpc.EncoderUploadServiceStub, "llm": upload_pb2_grpc.LlmUploadServiceStub}


def _options(silence_timeout: float) -> list[tuple[str, Any]]:
    half_ms = round(silence_timeout * 500)
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", 0),
        # By default gRPC's reconnect backoff grows to two minutes, long after a restarted replica is back.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 100),
        # Keepalive pings are answered by gRPC's own threads, so a busy replica passes and a frozen or unreachable one
        # fails.
        ("grpc.keepalive_time_ms", half_ms),
        ("grpc.keepalive_timeout_ms", half_ms),
        ("grpc.http2.ping_timeout_ms", half_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


async def _upload(call: Any, request: Any, payloads: uploads.Payloads) -> None:
    try:
        # Either error means that the call has ended, and reading it gives the reason.
        with suppress(asyncio.InvalidStateError, grpc.aio.InternalError):
            for piece in uploads.pieces(request, payloads):
                await call.write(piece)
            await call.done_writing()
    except grpc.aio.AioRpcError:
        # gRPC reports a write that the deadline interrupts as INTERNAL, which would count as a lost replica.
        if status.time_left() == 0:
            raise DeadlineExceeded("Time ran out while the media were being sent (--request-timeout).") from None
        raise


class Replica:
    """One process of another service.

    Every call carries our model's fingerprint, so a process that restarts with another model refuses the call.
    """

    def __init__(self, role: str, address: str, fingerprint: str, settings: Settings) -> None:
        self.role = role
        self.address = address
        self._fingerprint = fingerprint
        self.channel = tls.open_channel(address, _options(settings.silence_timeout), settings)
        self._settings = settings
        self.load = 0  # The number of our calls in progress.
        self.info: info_pb2.InfoResponse | None = None  # None while the replica does not answer.
        self.refusal = ""  # Why the replica cannot be used (wrong model, role or TLS setup), or empty.
        self.outlier = OutlierDetector()
        self._metadata = ((status.MODEL_KEY, fingerprint),)
        self._stub = _STUBS[role](self.channel)
        self._upload_stub = _UPLOAD_STUBS[role](self.channel) if role in _UPLOAD_STUBS else None
        self._info = info_pb2_grpc.InfoServiceStub(self.channel).Info
        self._health = health_pb2_grpc.HealthStub(self.channel).Check

    @property
    def ready(self) -> bool:
        return self.info is not None and self.channel.get_state() is grpc.ChannelConnectivity.READY

    @property
    def variant(self) -> str:
        """The replica's role fingerprint. It is empty for an older release, which reports none."""
        return self.info.role_fingerprint if self.info else ""

    async def follow(self, on_info: Callable[[info_pb2.InfoResponse], None]) -> None:
        """Poll the replica to keep `info` current, because the process may die or restart with other settings."""
        failures = 0
        while True:
            try:
                info = await self._probe(self._info, info_pb2.InfoRequest(fingerprint=self._fingerprint))
                if (role := info_pb2.Role.Name(info.role).removeprefix("ROLE_").lower()) != self.role:
                    raise WrongModel(f"The service given as the {self.role} is the {role}.")
                self.info = info
                self.refusal = ""
                failures = 0
                on_info(info)
            except WrongModel as error:
                self.info = None
                self.refusal = f"Refusing the {self.role} at {self.address}. {error}"
            except FovealError:
                self.info = None
                failures = failures + 1
                self.outlier = OutlierDetector()  # The process that answers next may be a new one.
                if failures % _DIAGNOSE_EVERY == 2:
                    await self._diagnose()
            await asyncio.sleep(_POLL_UP if self.info else _POLL_DOWN)

    async def _diagnose(self) -> None:
        """Set `refusal` if a TLS mismatch is why the channel cannot connect.

        The check runs twice, because a process that dies during a handshake looks like one that rejects it.
        """
        find_mismatch = partial(asyncio.to_thread, tls.mismatch, self.address, self._settings)
        if self.channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            cause = await find_mismatch()
            if cause and cause == await find_mismatch():
                self.refusal = f"Cannot call the {self.role} at {self.address}. {cause}"

    async def check(self) -> None:
        """Raise unless the replica could serve a request now."""
        answer = await self._probe(self._health, health_pb2.HealthCheckRequest())
        if answer.status != health_pb2.HealthCheckResponse.SERVING:
            raise Unavailable(f"The {self.role}, or a service that it needs, is not ready.")

    async def send(self, request: Any, alone: bool, payloads: uploads.Payloads = ()) -> AsyncGenerator[Any, None]:
        """Call the method that takes this type of request, and yield its responses, whether unary or streamed.

        `alone` marks a last try: see `foveal.rpc.isolation`.
        """
        name = method_name(request.DESCRIPTOR)
        self.load += 1
        try:
            with span(name, method_attributes(name), client=True) as traced, self._errors():
                if payloads and not (self.info and self.info.takes_uploads):
                    request = await off_loop(sum(map(len, payloads)), uploads.whole, request, payloads)
                    payloads = ()
                method = getattr(self._upload_stub if payloads else self._stub, name.partition("/")[2])
                metadata = (*self._metadata, *traced.headers(), *[(ALONE, "1")] * alone)
                call = method(None if payloads else request, timeout=status.time_left(), metadata=metadata)
                try:
                    if payloads:
                        await _upload(call, request, payloads)
                    if isinstance(call, grpc.aio.UnaryUnaryCall | grpc.aio.StreamUnaryCall):
                        yield await call
                    else:
                        async for response in call:
                            yield response
                finally:
                    call.cancel()  # Leaving `async for` early does not cancel the call.
        except Lost:
            if self.info:
                log.warning("Lost the %s at %s", self.role, self.address)
            self.info = None
            raise
        finally:
            self.load -= 1

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as failure:
            raise status.to_error(failure, self.role) from None
        except (asyncio.CancelledError, grpc.aio.UsageError):  # A call raises these when its channel is closed.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise Unavailable("The server is shutting down.") from None

    async def _probe(self, method: Any, request: Any) -> Any:
        try:
            with self._errors():
                return await method(request, timeout=_PROBE_TIMEOUT_SECONDS, metadata=self._metadata)
        except DeadlineExceeded:
            raise Unavailable(f"The {self.role} does not answer.") from None
