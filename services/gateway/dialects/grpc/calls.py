"""What the gateway's gRPC calls share: the API key, admission, and reading a request within the limits."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError, Message

from foveal.errors import DeadlineExceeded, InvalidRequest
from foveal.rpc import status
from foveal.rpc.server import GrpcServer
from foveal.rpc.threads import begin_request, off_loop, off_loop_if_large
from foveal.services.gateway.admission import Admission, AdmissionTicket
from foveal.services.gateway.auth import tenant_of
from foveal.services.gateway.backend import GrpcBackend
from foveal.services.gateway.concurrency.pacing import rest_after_copy, starting
from foveal.services.gateway.concurrency.subprocesses import in_subprocess
from foveal.services.gateway.dialects.grpc.measuring import screen_request
from foveal.services.gateway.dialects.grpc.receiving import read_request
from foveal.services.gateway.inputs.screening import PromptLimits
from foveal.services.gateway.pipeline import Pipeline
from foveal.services.gateway.request import check_size
from foveal.services.gateway.telemetry.request_stats import current_request_stats
from foveal.settings import Settings

R = TypeVar("R")

_LARGEST_UNSCREENED = 2**22  # Bytes. A smaller message is quick to parse, whatever it holds.


@dataclass(frozen=True, slots=True)
class RequestReader(Generic[R]):
    """How to read one method's request."""

    kind: type[Message]
    check: Callable[[Any, Settings], bool]  # Checks a message's limits, and returns whether it is slow to convert.
    convert: Callable[[Any], tuple[R, int]]  # Gives the request, and about how many bytes of memory it takes.
    is_one_prompt: bool = False  # Whether all its text must fit in the context together.

    def parse(self, data: bytes) -> Any:
        try:
            return self.kind.FromString(data)
        except DecodeError:
            name = self.kind.DESCRIPTOR.name
            raise InvalidRequest(f"The message is not {'an' if name[0] in 'AEIOU' else 'a'} {name}.") from None


class GatewayServicer:
    """Its handlers are registered without the generated function, so that they read and parse their own requests.

    On the wire, a unary request is the same as a stream of one.
    """

    def __init__(self, server: GrpcServer, pipeline: Pipeline, backend: GrpcBackend, admission: Admission) -> None:
        self.server = server
        self.pipeline = pipeline
        self.backend = backend
        self.admission = admission

    @asynccontextmanager
    async def admit(self, reader: RequestReader[R], context: Any) -> AsyncIterator[tuple[R, str, AdmissionTicket]]:
        """Wrap a handler. Yields the call's request, the adapter that it names, and its ticket."""
        async with self.server.track_call(reader.kind, context):
            metadata = dict(context.invocation_metadata())
            tenant_of(metadata, self.pipeline.settings.api_key)  # A call with no key cannot hold its connection.
            data = await read_request(context)
            status.limit_time(self.pipeline.settings.request_timeout)
            host = current_request_stats.get().client
            with closing(self.admission.admit(metadata, host)) as ticket:
                begin_request(ticket.client)
                check_size(len(data), self.pipeline.settings.max_request_mb)
                ticket.take_bytes(len(data))
                async with starting(ticket.client, ticket.group):
                    request, adapter = await self._read(reader, data, ticket)
                    del data
                    yield request, adapter, ticket

    async def write(self, context: Any, response: Message) -> None:
        try:
            async with asyncio.timeout(seconds := self.pipeline.settings.client_timeout):
                await context.write(response)
        except TimeoutError:
            raise DeadlineExceeded(f"The answer was not read for {seconds:g} s (--client-timeout).") from None

    async def _read(self, reader: RequestReader[R], data: bytes, ticket: AdmissionTicket) -> tuple[R, str]:
        size = len(data)
        if size > _LARGEST_UNSCREENED:
            limits = PromptLimits(await self.backend.max_model_len(), self.pipeline.longest_token)
            await off_loop(size, screen_request, data, limits if reader.is_one_prompt else None, reader.kind)
        message = await off_loop_if_large(size, reader.parse, data)
        await rest_after_copy(size)
        is_slow = await off_loop_if_large(size, reader.check, message, self.pipeline.settings)
        run = in_subprocess if is_slow else off_loop_if_large
        request, held = await run(size, reader.convert, message)
        ticket.take_bytes(max(held - size, 0))
        return request, await self.backend.adapter(message.model)
