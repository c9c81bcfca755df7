"""Doing several things at once, so that the failure of one stops the rest."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import TypeVar

T = TypeVar("T")


async def gather(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the other jobs."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def merge(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[tuple[int, T], None]:
    """Each item as it comes, with its stream's index. An error in one stream, or closing this one, closes all."""
    inbox: asyncio.Queue[tuple[int, T] | Exception | None] = asyncio.Queue(len(streams))

    async def pump(index: int) -> None:
        try:
            async with aclosing(streams[index]) as stream:
                async for item in stream:
                    await inbox.put((index, item))
            await inbox.put(None)
        except Exception as error:
            await inbox.put(error)

    pumps = [asyncio.create_task(pump(index)) for index in range(len(streams))]
    try:
        for _ in pumps:
            while entry := await inbox.get():
                if isinstance(entry, Exception):
                    raise entry
                yield entry
    finally:
        for task in pumps:
            task.cancel()


async def for_each(count: int, at_once: int, job: Callable[[int], Awaitable[T]]) -> list[T]:
    """The results of `job(0)` to `job(count - 1)`, of which `at_once` run at a time. The first error stops them all."""
    indices = iter(range(count))
    results: dict[int, T] = {}

    async def work() -> None:
        for index in indices:
            results[index] = await job(index)

    await gather(work() for _ in range(min(count, at_once)))
    return [results[index] for index in range(count)]
