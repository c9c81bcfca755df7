"""Calling a compiled library: each operation at once, or a whole recorded pass in one call."""

import ctypes
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from foveal.kernels.cpu.guard import RecordingGuard
from foveal.kernels.cpu.memory import empty_activation
from foveal.kernels.layout import AttentionMetadata

_CALL = struct.Struct("16q")  # An operation's address and its arguments, as in export.h.
# A replay of more than _PACED_ROWS rows is slow enough that CPU cores may be worth reassigning during it, so it calls
# `pace` after every _PACED_CALLS kernel calls.
_PACED_ROWS = 32
_PACED_CALLS = 16


def double(value: float) -> int:
    """The bits of a float64 as an integer, since every argument is passed as 64 bits."""
    return struct.unpack("q", struct.pack("d", value))[0]


def describe(metadata: AttentionMetadata) -> "ctypes.Array[ctypes.c_int64]":
    """Pack the metadata as the C++ struct AttentionMetadata in attention.h."""
    tensors = (metadata.query_starts, metadata.context_lengths, metadata.block_tables, metadata.slots)
    horizons, run_starts = (0 if x is None else x.data_ptr() for x in (metadata.horizons, metadata.run_starts))
    sizes = metadata.block_tables.shape[0], metadata.block_tables.stride(0)
    return (ctypes.c_int64 * 8)(*(tensor.data_ptr() for tensor in tensors), horizons, *sizes, run_starts)


class Library:
    """One compiled library, with its operations for one activation dtype."""

    def __init__(self, path: str, dtype_name: str) -> None:
        library = ctypes.CDLL(path)
        self.run = library.run
        self.run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64]
        self.run.restype = None
        self._address = cache(lambda name: ctypes.cast(library[f"{name}_{dtype_name}"], ctypes.c_void_p).value)

    def encode(self, operation: str, arguments: tuple[int, ...]) -> bytes:
        return _CALL.pack(self._address(operation), *arguments, *[0] * (15 - len(arguments)))


class EagerCalls:
    """Runs each call as it is made."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self._metadata: Any = None

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return empty_activation(dtype, *shape)

    def metadata(self, metadata: AttentionMetadata) -> int:
        """The address of the metadata's C++ struct. It is valid until this method is called again."""
        self._metadata = describe(metadata)
        return ctypes.addressof(self._metadata)

    def call(self, operation: str, rows: int, *arguments: int) -> None:
        if rows:
            self.library.run(self.library.encode(operation, arguments), 1, rows)


class Tape:
    """Records kernel calls, as a CUDA graph does. A replay may use fewer rows than were recorded."""

    def __init__(self, library: Library, placeholders: Sequence[AttentionMetadata]) -> None:
        """While calls are recorded, each of `placeholders` stands for the metadata of one cache group."""
        self.library = library
        self.guard = RecordingGuard()
        self._calls = b""
        self._metadata = {id(placeholder): describe(placeholder) for placeholder in placeholders}
        self._buffers: list[Tensor] = []
        self._spare: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """A buffer is reused once its tensor is dropped, so all layers share a few, which stay in the CPU's cache."""
        with self.guard.paused():
            spare = self._spare[dtype, shape]
            if not spare:
                spare.append(torch.empty(shape, dtype=dtype))
                self._buffers.append(spare[0])
            buffer = spare.pop()
            borrowed = buffer.view(torch.uint8).numpy()
            weakref.finalize(borrowed, spare.append, buffer)
            return torch.from_numpy(borrowed).view(dtype)

    def metadata(self, metadata: AttentionMetadata) -> int:
        return ctypes.addressof(self._metadata[id(metadata)])

    def call(self, operation: str, rows: int, *arguments: int) -> None:
        self._calls += self.library.encode(operation, arguments)

    def replay(self, rows: int, attention: Sequence[AttentionMetadata], pace: Callable[[], None]) -> None:
        for recorded, metadata in zip(self._metadata.values(), attention, strict=True):
            ctypes.memmove(recorded, describe(metadata), ctypes.sizeof(recorded))
        size = len(self._calls) if rows <= _PACED_ROWS else _PACED_CALLS * _CALL.size
        for start in range(0, len(self._calls), size):
            if start:
                pace()
            calls = self._calls[start : start + size]
            self.library.run(calls, len(calls) // _CALL.size, rows)
