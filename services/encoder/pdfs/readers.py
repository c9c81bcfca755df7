"""The child processes in which PDFium runs.

Nothing tells beforehand that a PDF will hang PDFium. So every job begins in a quick lane. One that is still there after
`QUICK_SECONDS`, while others wait, is stopped and begins again in a slow lane, where it holds up only other slow jobs.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

from foveal.media.pdf import Pdf, PdfReader
from foveal.resources.cancellation import raise_if_cancelled
from foveal.rpc.threads import FairThreadPool
from foveal.services.encoder.fair_queue import FairSemaphore, Priority

T = TypeVar("T")

QUICK_SECONDS = 2.0

_began = ContextVar[float]("began")  # The time at which this thread's job began.


class _Overtaken(Exception):
    """Stops a slow job in the quick lane."""


class _Lane:
    def __init__(self, readers: int, timeout: float, patience: float) -> None:
        self._patience = patience
        self._slots = FairSemaphore(readers)
        self._threads = FairThreadPool({math.inf: readers})
        self.readers = [PdfReader(timeout, self._check) for _ in range(readers)]
        self._idle = self.readers.copy()

    async def run(self, pdf: Pdf, work: Callable[[PdfReader, Pdf], T], priority: Priority) -> T:
        def job() -> T:
            _began.set(time.monotonic())
            return work(reader, pdf)

        async with self._slots.held(priority):
            # Failing one that has the PDF open, take the last to be used, so that few children are ever started.
            reader = next((each for each in self._idle if each.open_key == pdf.key), self._idle[-1])
            self._idle.remove(reader)
            try:
                return await self._threads.run(0, job)
            finally:
                self._idle.append(reader)

    def _check(self) -> None:
        raise_if_cancelled()
        if self._slots.has_waiters and time.monotonic() - _began.get() > self._patience:
            raise _Overtaken


class ReaderPool:
    def __init__(self, readers: int, timeout: float) -> None:
        """The quick lane has up to `readers` children, and the slow lane half as many. None starts before its use."""
        self._quick = _Lane(readers, timeout, QUICK_SECONDS)
        self._slow = _Lane(math.ceil(readers / 2), timeout, math.inf)

    async def run(self, pdf: Pdf, work: Callable[[PdfReader, Pdf], T], priority: Priority) -> T:
        """Run `work` on a thread, with a reader of its own. It may be stopped and run again."""
        with suppress(_Overtaken):
            return await self._quick.run(pdf, work, priority)
        return await self._slow.run(pdf, work, priority)

    def close(self) -> None:
        for reader in (*self._quick.readers, *self._slow.readers):
            reader.close()
