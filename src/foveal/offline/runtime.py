"""Running the four services in this process, without gRPC.

They have an event loop on a thread of their own, so it does not matter whether the caller is running a loop.
"""

import asyncio
import gc
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError
from contextlib import aclosing, closing, suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar
from weakref import WeakSet

import torch

from foveal.checkpoint import Checkpoint
from foveal.errors import FovealError, Unavailable
from foveal.records import (
    ExpandRequest,
    Expansion,
    GenerateRequest,
    GenerateResponse,
    Header,
    Media,
    PdfPage,
    RenderRequest,
    RenderResponse,
)
from foveal.resources.cores import use_threads
from foveal.resources.heap import return_memory
from foveal.services.encoder.encoder import Encoder
from foveal.services.gateway.inputs.fetch import Fetcher
from foveal.services.gateway.pipeline import Pipeline
from foveal.services.llm.async_engine import AsyncEngine
from foveal.services.renderer.renderer import Renderer
from foveal.settings import Settings

T = TypeVar("T")


class LocalServices:
    """The four services' objects. It is the gateway's `Backend`, with direct calls in place of gRPC."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.renderer = Renderer(checkpoint, settings)
        self.encoder = Encoder(checkpoint, settings)
        self.async_engine = AsyncEngine(checkpoint, settings, self.encoder.encode)
        self.fetcher = Fetcher(settings)
        self.pipeline = Pipeline(checkpoint, settings, self)

    async def max_model_len(self) -> int:
        return self.async_engine.engine.max_model_len

    async def probe(self, media: Media, cache_scope: bytes, client: bytes) -> Header:
        return await self.encoder.probe(media, cache_scope, client)

    async def read_pdf(self, media: Media, cache_scope: bytes, client: bytes) -> tuple[PdfPage, ...]:
        return await self.encoder.read_pdf(media, cache_scope, client)

    async def expand(self, request: ExpandRequest) -> Expansion:
        return await self.encoder.expand(request)

    async def render(self, request: RenderRequest) -> RenderResponse:
        return await asyncio.to_thread(self.renderer.render, request)

    def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse, None]:
        return self.async_engine.generate(request)

    async def aclose(self) -> None:
        """Wait for any engine step or encoder pass in progress, because its thread holds the weights."""
        await self.encoder.aclose()
        self.async_engine.engine.close()


class Runtime:
    """Owns the thread and the event loop on which the services run."""

    def __init__(self) -> None:
        self._services: LocalServices | None = None
        self._failure: BaseException | None = None
        self._stop = Future[None]()
        self._thread: threading.Thread | None = None

    def start(self, checkpoint: Checkpoint, settings: Settings) -> None:
        started = SimpleQueue[BaseException | None]()
        threads = torch.get_num_threads()

        def main() -> None:
            try:
                use_threads(threads)
                asyncio.run(self._serve(checkpoint, settings, started))
            except BaseException as error:
                self._failure = error
                started.put(error)
            gc.collect()  # The services refer to each other in cycles.
            torch.cuda.empty_cache()
            return_memory()

        self._thread = threading.Thread(target=main, name="foveal", daemon=True)
        self._thread.start()
        _RUNTIMES.add(self)
        if error := started.get():
            raise error

    async def _serve(self, checkpoint: Checkpoint, settings: Settings, started: SimpleQueue[Any]) -> None:
        self.loop = asyncio.get_running_loop()
        async with aclosing(LocalServices(checkpoint, settings)) as self._services:
            stepping = asyncio.create_task(self._services.async_engine.run())
            started.put(None)
            try:
                done, _ = await asyncio.wait([stepping, asyncio.wrap_future(self._stop)], return_when=FIRST_COMPLETED)
                done.pop().result()
            except Exception as error:
                self._failure = error
            finally:
                self._services = None
                tasks = asyncio.all_tasks() - {asyncio.current_task()}
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def services(self) -> LocalServices:
        if (services := self._services) is None:
            raise Unavailable("This LLM is closed.") from self._failure
        return services

    def call(self, work: Callable[[LocalServices], Awaitable[T]]) -> T:
        """Run `work` on the services' event loop, and wait for its result."""
        with closing(TaskSet[T](self)) as calls:
            calls.start(0, work)
            _, result = calls.next()
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        """Ask the services to stop.

        It does not wait, because the garbage collector may call it on one of their threads.
        """
        with suppress(InvalidStateError):
            self._stop.set_result(None)

    def close(self) -> None:
        self.stop()
        if self._thread:
            self._thread.join()


class TaskSet(Generic[T]):
    """The tasks that one caller has started on the services' event loop. `close` cancels those still running.

    Ctrl-C can interrupt the caller between any two lines. So the caller's thread holds no lock and touches no task: it
    only passes messages to and from the loop.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._ended = SimpleQueue[tuple[int, T | Exception]]()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def start(self, key: int, work: Callable[[LocalServices], Awaitable[T]]) -> None:
        self._send(lambda: self._tasks.update({key: asyncio.create_task(self._run(key, work))}))

    @property
    def any_ended(self) -> bool:
        return not self._ended.empty()

    def next(self) -> tuple[int, T | Exception]:
        """Wait for a task to end, and return its key with its result or exception.

        The wait wakes periodically, to notice that the LLM was closed or that a signal was delivered to another thread.
        """
        while True:
            self._runtime.services()  # Raises if the LLM is closed.
            with suppress(Empty):
                return self._ended.get(timeout=0.2)

    def close(self) -> None:
        self._send(lambda: [task.cancel() for task in self._tasks.values()])

    def _send(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has closed, which `next` reports.
            self._runtime.loop.call_soon_threadsafe(callback)

    async def _run(self, key: int, work: Callable[[LocalServices], Awaitable[T]]) -> None:
        try:
            self._ended.put((key, await work(self._runtime.services())))
        # Drop the traceback: a notebook keeps its last error, and the frames would keep the weights alive.
        except FovealError as error:
            error.__context__ = None
            self._ended.put((key, error.with_traceback(None)))
        except Exception as error:
            self._ended.put((key, error))
        finally:
            del self._tasks[key]


def _close_all() -> None:
    for runtime in list(_RUNTIMES):
        runtime.close()


_RUNTIMES = WeakSet[Runtime]()
# `atexit` would be too late. Before it runs, Python joins the threads of every thread pool, and the engine's thread
# runs until it is told to stop.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
