"""Running a session's events in order, with a bound on those that wait."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

from foveal.errors import FovealError, Overloaded
from foveal.rpc.status import limit_time
from foveal.rpc.threads import begin_request
from foveal.services.gateway.admission import AdmissionTicket
from foveal.services.gateway.concurrency.pacing import take_turn
from foveal.services.gateway.dialects import Body
from foveal.services.gateway.telemetry.request_stats import current_request_stats
from foveal.settings import MIB, Settings
from foveal.telemetry.monitor import Monitor

log = logging.getLogger(__name__)

_MAX_WAITING = 1024


class SessionJobs:
    """A task for each event. Tasks ask for their turns in the order of their starts, and cancelling one skips it."""

    def __init__(
        self, settings: Settings, monitor: Monitor, ticket: AdmissionTicket, headers: Mapping[str, str], host: str
    ) -> None:
        self._settings = settings
        self._monitor = monitor
        self._ticket = ticket
        self._headers = headers
        self._host = host
        self._sizes: dict[asyncio.Task[None], int] = {}

    async def start(self, job: Coroutine[Any, Any, None], size: int) -> asyncio.Task[None]:
        """Start the job of an event of `size` bytes, or raise `Overloaded`. It has begun to run when this returns."""
        limit = self._settings.max_session_mb
        try:
            if len(self._sizes) >= _MAX_WAITING or sum(self._sizes.values()) + size > limit * MIB:
                raise Overloaded(
                    f"The session's waiting events would pass {_MAX_WAITING}, or {limit} MiB (--max-session-mb). "
                    "Wait for conversation.item.done before sending more."
                )
            self._ticket.take_bytes(size)
        except Overloaded:
            job.close()
            raise
        task = asyncio.create_task(job)
        self._sizes[task] = size
        task.add_done_callback(lambda _: self._ticket.take_bytes(-self._sizes.pop(task)))
        await asyncio.sleep(0)
        return task

    def cancel_all(self) -> None:
        for task in self._sizes:
            task.cancel()

    @asynccontextmanager
    async def as_request(
        self, route: str, make_room: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncIterator[AdmissionTicket]:
        """Admit, limit, count and trace the current task's work as one request.

        A full gateway refuses it, unless there is room once `make_room` has waited for the session's other work.
        """
        with self._monitor.watch(route, self._headers):
            stats = current_request_stats.get()
            stats.client = self._host
            stats.status = "499"  # As for an HTTP request that its client gave up.
            try:
                with closing(await self._admit(make_room)) as ticket:
                    limit_time(self._settings.request_timeout)
                    begin_request(ticket.client)
                    await take_turn(ticket.client, ticket.group)
                    yield ticket
                stats.status = "200"
            except Exception as failure:
                error = failure if isinstance(failure, FovealError) else FovealError("The gateway failed. See its log.")
                if error is not failure:
                    log.exception("A session's event failed")
                stats.fail(error)
                stats.status = str(Body.refusal(error)[0])
                raise error from None

    async def _admit(self, make_room: Callable[[], Awaitable[None]] | None) -> AdmissionTicket:
        if make_room:
            with suppress(Overloaded):
                return self._ticket.for_request()
            await make_room()
        return self._ticket.for_request()
