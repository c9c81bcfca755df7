"""The threads that probe, decode and resize media.

A job runs in one of three lanes (size classes, each with its own threads), chosen by its estimated memory and time, so
that a small item never waits behind a large one. Estimates come from headers and can be wrong, so a job that exceeds
its estimate is stopped and queued again with a higher one.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from foveal.media.interrupt import Interrupted, interruptible, interruption_point
from foveal.resources.cores import use_threads
from foveal.resources.heap import return_memory
from foveal.resources.liveness import Progress
from foveal.services.encoder.decoding.costs import DecodeCost
from foveal.services.encoder.fair_queue import FairSemaphore, Priority
from foveal.settings import MIB

T = TypeVar("T")

SMALL = DecodeCost(32 * MIB, 0.25)  # Up to 1920x1080 pixels.
MEDIUM = DecodeCost(256 * MIB, 2.0)  # Up to 16 megapixels, or a short video.
LARGE = DecodeCost(math.inf, math.inf)


class DecodeLane:
    """One size class of jobs, each costing at most `limit`.

    The lane's memory is divided equally into one slot for each thread, and a job takes as many slots as its memory
    needs.
    """

    def __init__(self, limit: DecodeCost, threads: int, memory: float) -> None:
        self.limit = limit
        self.slots = FairSemaphore(threads)
        self._threads = threads
        self._slot_memory = memory / threads

    def reserve(self, memory: float) -> tuple[int, float]:
        """The number of slots that a job needs, and the bytes that it may then use.

        A job with every slot runs alone.
        """
        slots = max(math.ceil(memory / self._slot_memory), 1)
        if slots >= self._threads:
            return self._threads, self.limit.memory
        return slots, min(slots * self._slot_memory, self.limit.memory)


class _LaneExceeded(Interrupted):
    """Stops a job that needs more memory or time than it was given. `cost` is the new estimate."""

    def __init__(self, cost: DecodeCost) -> None:
        self.cost = cost


class _InterruptibleTorch(TorchFunctionMode):
    """Makes each torch call an interruption point, so that any model family's `Tower.tiles` can be stopped."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        interruption_point()
        return func(*args, **kwargs or {})


@dataclass(slots=True)
class _Attempt:
    """One run of a piece of work in one lane."""

    lane: DecodeLane
    cost: DecodeCost
    allowed_memory: float
    progress: Progress = field(default_factory=Progress)
    is_cancelled: bool = False
    started: float = 0.0  # In the thread's CPU time.

    def run(self, work: Callable[[], T]) -> T | DecodeCost:
        """The work's result, or a new estimate if it was interrupted."""
        self.started = time.thread_time()
        try:
            with self.progress.working(), interruptible(self._check), _InterruptibleTorch():
                interruption_point()
                return work()
        except _LaneExceeded as error:
            return error.cost
        except Interrupted:
            return self.cost
        finally:
            if self.lane.limit is LARGE:
                return_memory()

    def _check(self, memory: int) -> None:
        self.progress.tick()
        if self.is_cancelled:
            raise Interrupted
        if memory > self.allowed_memory:
            raise _LaneExceeded(DecodeCost(memory, self.cost.seconds))
        # A slow job is stopped only if another waits for its lane, because restarting it wastes the work done so far.
        if self.lane.slots.has_waiters and (seconds := time.thread_time() - self.started) > self.lane.limit.seconds:
            raise _LaneExceeded(DecodeCost(self.cost.memory, seconds))


class DecodePool:
    def __init__(self, threads: int, memory: int, running: set[Progress]) -> None:
        """Each lane has up to `threads` threads, and `memory` is the machine's total in bytes.

        While a job runs, its `Progress` is kept in `running` for the watchdog.
        """
        self.lanes = (
            DecodeLane(SMALL, threads, threads * SMALL.memory),
            DecodeLane(MEDIUM, threads, memory / 8),
            DecodeLane(LARGE, threads, memory / 4),
        )
        # Each thread runs torch single-threaded, which leaves the other cores to the tower.
        self._threads = ThreadPoolExecutor(threads * len(self.lanes), "decode", use_threads, (1,))
        self._running = running

    def shutdown(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def run(
        self,
        work: Callable[[], T],
        cost: DecodeCost,
        priority: Priority,
        blocker: Callable[[], Awaitable[object] | None] = lambda: None,
    ) -> T:
        """Run `work`, which may be stopped and restarted. Cancelling stops it at its next interruption point.

        `blocker` applies backpressure. It is called once the job has its slots. If it returns an awaitable, the job
        releases the slots, awaits it and queues again.
        """
        while True:
            lane = next(lane for lane in self.lanes if cost.fits(lane.limit))
            slots, memory = lane.reserve(cost.memory)
            async with lane.slots.held(priority, slots):
                if (blocked := blocker()) is None:
                    result = await self._attempt(_Attempt(lane, cost, memory), work)
                    if not isinstance(result, DecodeCost):
                        return result
                    cost = result
            if blocked is not None:
                await blocked

    async def _attempt(self, attempt: _Attempt, work: Callable[[], T]) -> T | DecodeCost:
        done = asyncio.get_running_loop().run_in_executor(self._threads, attempt.run, work)
        self._running.add(attempt.progress)
        done.add_done_callback(lambda _: self._running.discard(attempt.progress))
        try:
            return await asyncio.shield(done)
        except asyncio.CancelledError:
            attempt.is_cancelled = True
            with suppress(Exception):
                await done  # The slots stay taken for as long as the thread holds its memory.
            raise
