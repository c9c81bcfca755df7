"""The order of a session's events, in which the tower may take the next item while the LLM prefills the last."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager
from typing import Any

Advance = Callable[[Coroutine[Any, Any, None]], Awaitable[None]]


class Turns:
    """Jobs pass through two stages in the order in which they ask, and each stage holds one job at a time."""

    def __init__(self) -> None:
        self._tower = asyncio.Lock()
        self._prefill = asyncio.Lock()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Hold both stages."""
        async with self._tower, self._prefill:
            yield

    async def prefill_ended(self) -> None:
        """For the job in the first stage: wait until the job before it has ended."""
        async with self._prefill:
            pass

    @asynccontextmanager
    async def pipelined(self) -> AsyncIterator[Advance]:
        """Hold the first stage, and give a function that starts the tower's work and waits for the second.

        The next job gets the first stage once this one has the second and that work has ended.
        """
        with ExitStack() as first, ExitStack() as rest:
            await self._tower.acquire()
            first.callback(self._tower.release)

            async def advance(encoding: Coroutine[Any, Any, None]) -> None:
                task = asyncio.create_task(encoding)
                rest.callback(task.cancel)
                await self._prefill.acquire()
                rest.callback(self._prefill.release)
                task.add_done_callback(lambda _: first.close())

            yield advance
