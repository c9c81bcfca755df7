"""Dividing one machine's cores among its encoders and LLMs.

Each process uses every core while the others are idle, and an equal share while several work. With more threads than
cores, all of them would spend their time spinning at barriers.

The processes coordinate through locks on one file, in which each owns two bytes. It locks the first for as long as it
lives and the second while it works, and the kernel releases both if it dies. Within one process, as under
`foveal.LLM`, no file is needed.
"""

import ctypes
import fcntl
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal
from weakref import WeakSet

import torch

from foveal.errors import StartupError

_TORCH = ctypes.CDLL(torch._C.__file__)  # Symbols are also looked for in the libraries that this one links to.
_MAX_PROCESSES = 1024
# The shares in this process that have work. Used when there is no lock file.
_WORKING: WeakSet["CoreShare"] = WeakSet()


def use_threads(count: int) -> None:
    """Set the calling thread's intra-op thread count. `torch.set_num_threads` would also affect all later threads."""
    # get_num_threads makes torch initialize this thread now. A later initialization would overwrite our count.
    if count == torch.get_num_threads():
        return
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if hasattr(_TORCH, name):
            getattr(_TORCH, name)(count)
    if count != torch.get_num_threads():  # A build of torch without OpenMP.
        torch.set_num_threads(count)


def compute_thread(name: str) -> ThreadPoolExecutor:
    """The one thread on which to load and run a model. It inherits the calling thread's intra-op thread count.

    Each thread that computes gets OpenMP workers of its own. Once there are more of those than cores, even idle
    ones, all of them sleep between operations instead of spinning, which slows a decode step by a third.
    """
    return ThreadPoolExecutor(1, name, use_threads, (torch.get_num_threads(),))


class CoreShare:
    """One encoder's or LLM's share of the cores. `folder` is --share-cores, and `shards` the tensor-parallel size."""

    def __init__(self, folder: str | None, role: Literal["encoder", "llm"], shards: int = 1) -> None:
        self._all_threads = torch.get_num_threads() // shards
        self._rounds_up = role == "encoder"  # Of two that split an odd count, the encoder gets the extra thread.
        self._claimed = False
        try:
            self._file = os.open(Path(folder, "cores"), os.O_RDWR | os.O_CREAT, 0o600) if folder else None
            self._byte = 0 if self._file is None else _reserve_slot(self._file)
        except OSError as error:
            raise StartupError(f"--share-cores needs a folder that can be written to: {error}") from None

    def claim(self, working: bool) -> None:
        """Tell the other encoders and LLMs whether this one has work."""
        if working != self._claimed:
            if self._file is None:
                (_WORKING.add if working else _WORKING.discard)(self)
            else:
                fcntl.lockf(self._file, fcntl.LOCK_EX if working else fcntl.LOCK_UN, 1, self._byte)
            self._claimed = working

    def pace(self) -> None:
        """Set the thread count to the current fair share. Call it on the compute thread, before each piece of work."""
        others = self._others_at_work()
        use_threads(max(1, (self._all_threads + (others > 0 and self._rounds_up)) // (others + 1)))

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Count as working while weights load. The thread count, which `pace` may lower, is restored afterwards."""
        threads = torch.get_num_threads()
        self.claim(True)
        try:
            yield
        finally:
            self.claim(False)
            use_threads(threads)

    def _others_at_work(self) -> int:
        if self._file is None:
            return len(_WORKING) - (self in _WORKING)
        working = 0
        for byte in range(1, os.lseek(self._file, 0, os.SEEK_END), 2):
            os.lseek(self._file, byte, os.SEEK_SET)
            try:
                os.lockf(self._file, os.F_TEST, 1)  # Our own lock does not count.
            except OSError:
                working += 1
        return working


def _reserve_slot(file: int) -> int:
    """Take the first unowned pair of bytes in the lock file, and return the offset of the one to lock while working."""
    for first in range(0, 2 * _MAX_PROCESSES, 2):
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first)
            os.pwrite(file, b"\0\0", first)
            return first + 1
    raise OSError(f"more than {_MAX_PROCESSES} processes share it")
