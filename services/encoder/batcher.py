"""Runs the tower (the vision or audio encoder) on its own thread, over batches of tiles from any requests.

Layers call `Kernels.pace` between large operations, which leads to `Batcher.pace`. At those points a forward pass is
abandoned if all its requests were cancelled, and a pass over one very large tile pauses to let passes over much smaller
tiles run.
"""

import asyncio
import time
import traceback
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from foveal.errors import DeviceBroken
from foveal.layers.tower import Tile, Tower
from foveal.resources.heap import return_memory
from foveal.resources.liveness import Progress, check_device
from foveal.services.encoder.cache.entries import pack_tile
from foveal.services.encoder.fair_queue import FairQueue, Priority
from foveal.telemetry.spans import span

# A forward pass may interrupt only a pass with at least this many times its tokens. However deeply interruptions nest,
# together they then take at most 1.5 times the memory of the largest pass.
_SIZE_RATIO = 3
# After an interruption, a pass runs for as long as it was paused, up to this limit, before it yields again.
_MAX_RESUME_SECONDS = 0.5


class _Abandoned(BaseException):
    """Unwinds the running forward pass, because every request that waited for it was cancelled."""


@dataclass(slots=True)
class _TileJob:
    tile: Tile
    priority: Priority
    result: asyncio.Future[bytes]


@dataclass
class _ForwardPass:
    """One run of the tower over a batch, shared between the event loop and the tower's thread."""

    jobs: list[_TileJob]
    is_long: bool  # The batch is a single tile above the token budget, so smaller passes may interrupt it.
    values: Future[list[bytes]] = field(default_factory=Future)  # Empty if the pass was abandoned.
    # A smaller pass to run in the middle of this one. The event loop sets it, and the tower's thread runs it.
    interruption: "_ForwardPass | None" = None
    yields_at: float = 0.0  # The earliest `time.monotonic()` at which this pass may be interrupted again.

    @property
    def has_waiters(self) -> bool:
        return not all(job.result.done() for job in self.jobs)


class Batcher:
    """Queues tiles fairly among clients, and runs them through the tower in batches of up to `batch_tokens`."""

    def __init__(
        self, tower: Tower, batch_tokens: int, thread: ThreadPoolExecutor, device: torch.device = torch.device("cpu")
    ) -> None:
        self._tower = tower
        self._batch_tokens = batch_tokens
        self._thread = thread
        self._device = device
        self._queue = FairQueue[_TileJob]()
        self._worker: asyncio.Task[None] | None = None
        self._arrival = asyncio.Event()
        self._tile_finished = asyncio.Event()
        # The stack of passes in progress, each interrupting the one before it. Only the tower's thread uses it.
        self._running: list[_ForwardPass] = []
        self._broken: DeviceBroken | None = None
        self.progress = Progress()
        self.queued_bytes = 0  # The input bytes of all tiles that are queued or running.
        self.tiles = 0
        self.batches = 0

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def encode(self, tile: Tile, priority: Priority) -> bytes:
        """Return the tile's embeddings, packed as a cache value.

        Cancelling drops the tile from the queue, and stops its forward pass if no other request waits for that pass.
        """
        job = _TileJob(tile, priority, asyncio.get_running_loop().create_future())
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        self._arrival.set()
        self.queued_bytes += tile.data.nbytes
        try:
            with self._queue.holding(job, priority), span("tile", {"foveal.tokens": tile.tokens}):
                return await job.result
        finally:
            self.queued_bytes -= tile.data.nbytes
            self._tile_finished.set()
            self._tile_finished = asyncio.Event()

    def has_backlog(self, priority: Priority, tokens: int, budget: int) -> bool:
        """Whether the client's tiles that would run before an item of `tokens` exceed its share of `budget` bytes.

        Tiles that the item could interrupt or overtake are not counted.
        """
        remaining = budget // max(self._queue.clients, 1)
        for job in self._queue.before(priority):
            if job.tile.tokens >= _SIZE_RATIO * tokens or job.priority.yields_to(tokens):
                continue
            if (remaining := remaining - job.tile.data.nbytes) < 0:
                return True
        return False

    def next_tile_finished(self) -> asyncio.Event:
        """An event that is set when a tile is next computed or dropped."""
        return self._tile_finished

    def pace(self) -> None:
        """Between the operations of a pass, on the tower's thread: report progress, run an interruption, or abandon."""
        self.progress.tick()
        if not self._running:
            return
        current = self._running[-1]
        # CUDA launches are asynchronous. Without a sync, the whole pass would be queued before it could be interrupted.
        if current.is_long and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        other = current.interruption
        if other and not other.values.done() and (start := time.monotonic()) >= current.yields_at:
            self._execute(other)
            end = time.monotonic()
            current.yields_at = end + min(end - start, _MAX_RESUME_SECONDS)
        if not current.has_waiters:
            raise _Abandoned

    # On the event loop.

    async def _drain(self) -> None:
        while batch := self._next_batch():
            await self._run(batch)
        self._thread.submit(return_memory)

    def _next_batch(self, max_tokens: int | None = None) -> list[_TileJob]:
        """Dequeue the next batch in priority order. `max_tokens` caps the batch, and larger tiles stay queued."""

        def is_eligible(job: _TileJob) -> bool:
            return max_tokens is None or job.tile.tokens <= max_tokens

        batch: list[_TileJob] = []
        remaining = self._batch_tokens if max_tokens is None else min(self._batch_tokens, max_tokens)
        while (job := self._queue.find(is_eligible)) and (not batch or job.tile.tokens <= remaining):
            self._queue.take(job.priority)
            if not job.result.done():
                batch.append(job)
                remaining -= job.tile.tokens
        return batch

    async def _run(self, batch: list[_TileJob], outer: _ForwardPass | None = None) -> list[_TileJob]:
        """Run a forward pass, as an interruption of `outer` if given. Returns the jobs to retry after `outer` ends."""
        current = _ForwardPass(batch, batch[0].tile.tokens > self._batch_tokens)
        if outer:
            outer.interruption = current
        # An interruption is also submitted to the thread, because the outer pass may end before it runs it.
        self._thread.submit(self._execute_top_level, weakref.ref(current))
        done = asyncio.wrap_future(current.values)
        done.add_done_callback(lambda _: self._deliver(current, done))
        postponed: list[_TileJob] = []
        while current.is_long and not done.done():
            self._arrival.clear()
            if smaller := self._next_batch(batch[0].tile.tokens // _SIZE_RATIO):
                postponed += await self._run(smaller, current)
            else:
                await self._arrival.wait()
        await asyncio.wait([done])
        if outer:
            outer.interruption = None
        if error := done.exception():
            if isinstance(error, DeviceBroken) or (len(batch) == 1 and not outer):
                for job in batch:
                    if not job.result.done():
                        job.result.set_exception(error)
            else:  # Retry each tile alone: one tile may be at fault, or the outer pass may have left too little memory.
                postponed += batch
        if outer:
            return postponed
        for job in postponed:
            await self._run([job])
        return []

    def _deliver(self, current: _ForwardPass, done: asyncio.Future[list[bytes]]) -> None:
        self._arrival.set()  # Wakes `_run`, which waits on this event for either a new tile or the end of its pass.
        if done.cancelled() or done.exception() or not done.result():
            return
        self.tiles += len(current.jobs)
        self.batches += 1
        for job, value in zip(current.jobs, done.result(), strict=True):
            if not job.result.done():
                job.result.set_result(value)

    # On the tower's thread.

    def _execute_top_level(self, reference: "weakref.ref[_ForwardPass]") -> None:
        """Run a pass from the thread's queue, unless it has already run as an interruption.

        The reference is weak, because the queue would otherwise keep the tiles of finished interruptions in memory
        until the outer pass ends.
        """
        if current := reference():
            with self.progress.working():
                self._execute(current)

    def _execute(self, current: _ForwardPass) -> None:
        if current.values.done() or not current.values.set_running_or_notify_cancel():
            return
        self._running.append(current)
        try:
            if self._broken:
                raise DeviceBroken(str(self._broken))
            current.values.set_result(self._forward([job.tile for job in current.jobs]) if current.has_waiters else [])
        except _Abandoned:
            current.values.set_result([])
        except Exception as error:
            # The traceback's frames keep the pass's tensors alive, and the error may be an out-of-memory error.
            traceback.clear_frames(error.__traceback__)
            try:
                check_device(self._device)
            except DeviceBroken as broken:
                self._broken = broken
            current.values.set_exception(self._broken or error)
        finally:
            self._running.pop()

    @torch.inference_mode()
    def _forward(self, tiles: list[Tile]) -> list[bytes]:
        embeddings = self._tower.forward(tiles)
        # A non-blocking copy lands in pinned memory, which a GPU writes directly.
        on_host = embeddings.to("cpu", non_blocking=True)
        if embeddings.is_cuda:
            torch.cuda.current_stream(embeddings.device).synchronize()
        return [pack_tile(part) for part in on_host.split([tile.tokens for tile in tiles])]
