"""One entry of the weight cache: a packed layer in a file, from which its tensors are mapped.

A file has the tensors' bytes, a pickle of the value that refers to them by offset, the pickle's length, and a checksum.
Unlike torch.save's, this layout starts the weights on a huge page, and is verified when it is read.
"""

import io
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveal.kernels.cpu.memory import HUGE_PAGE, in_fastest_pages, map_file
from foveal.records import digest

_ALIGNMENT = 64  # A cache line, as for any tensor that PyTorch allocates.
_BLOCK = 4096  # A file is whole blocks, and the checksum hashes one sum for each.
_PIECE = 4 * HUGE_PAGE  # Linux gives a file's cache huge pages only where a single write fills them.
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 32


class DamagedFile(Exception):
    pass


def encode(value: Any, key: bytes) -> Iterator[bytes | memoryview]:
    """The pieces of a file. Each is valid until the next is taken. Raises `PicklingError` for an unsupported value."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.dump(value)
    structure = stream.getvalue()
    padding = bytes(-(pickler.size + len(structure) + _LENGTH_BYTES) % _BLOCK)

    def parts() -> Iterator[memoryview]:
        for span in pickler.spans:
            yield span.cpu().view(torch.uint8).numpy().data
            yield memoryview(bytes(-span.nbytes % _ALIGNMENT))
        yield memoryview(padding + structure + len(structure).to_bytes(_LENGTH_BYTES, "little"))

    def pieces() -> Iterator[bytes | memoryview]:
        sums = []
        for piece in _regroup(parts()):
            sums.append(_block_sums(piece))
            yield piece
        yield digest(key, b"".join(sums))

    return pieces()


def load(path: Path, key: bytes, device: torch.device, is_sparse: bool) -> Any:
    """The value in a file. Unless it `is_sparse`, its tensors are resident. Those from a GPU are copied to `device`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
        if size <= 0 or size % _BLOCK:
            raise DamagedFile
        data = map_file(file.fileno(), size, is_sparse)
        if is_sparse:  # Reading through the map would make the whole table resident.
            sums = b"".join(_block_sums(file.read(min(_PIECE, size - start))) for start in range(0, size, _PIECE))
        else:
            data = in_fastest_pages(data) if device.type == "cpu" else data
            sums = _block_sums(data.numpy().data)
        if os.pread(file.fileno(), _CHECKSUM_BYTES, size) != digest(key, sums):
            raise DamagedFile
    length = int.from_bytes(data[-_LENGTH_BYTES:].numpy().tobytes(), "little")
    return _Unpickler(data[-_LENGTH_BYTES - length : -_LENGTH_BYTES].numpy().tobytes(), data, device).load()


def _block_sums(data: bytes | memoryview) -> bytes:
    """The sum of each block's 64-bit words. That runs at the speed of memory, which is ten times SHA-256's."""
    return np.frombuffer(data, np.uint64).reshape(-1, _BLOCK // 8).sum(1).tobytes()


def _regroup(parts: Iterable[memoryview]) -> Iterator[memoryview]:
    """The same bytes, in pieces of `_PIECE`."""
    buffer = np.empty(_PIECE, np.uint8).data
    filled = 0
    for part in parts:
        while count := min(len(part), _PIECE - filled):
            buffer[filled : filled + count] = part[:count]
            part = part[count:]
            filled = (filled + count) % _PIECE
            if not filled:
                yield buffer
    yield buffer[:filled]


def _is_allowed(kind: Any) -> bool:
    return isinstance(kind, type) and is_dataclass(kind) and kind.__module__.startswith("foveal.kernels.")


class _Pickler(pickle.Pickler):
    """Writes each tensor as a reference to one of `spans`, the stretches of memory that the file must hold."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.spans: list[Tensor] = []
        self.size = 0
        self._offsets: dict[tuple[int, int], int] = {}  # By address and bytes, so that a shared span is stored once.

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return str(value).removeprefix("torch.")
        if not isinstance(value, Tensor):
            return None
        steps = zip(value.shape, value.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in steps) if value.numel() else 0
        span = value.as_strided((count,), (1,))
        if (place := (span.data_ptr(), span.nbytes)) not in self._offsets:
            self._offsets[place] = self.size
            self.spans.append(span)
            self.size += span.nbytes + -span.nbytes % _ALIGNMENT
        return self._offsets[place], span.nbytes, value.dtype, tuple(value.shape), value.stride(), value.is_cpu

    def reducer_override(self, value: Any) -> Any:
        """Python calls this for everything but tensors and the built-in types."""
        if not _is_allowed(value if isinstance(value, type) else type(value)):
            raise pickle.PicklingError(f"{type(value).__name__} is not a tensor, nor one of the kernels' dataclasses")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """Builds nothing but built-in types, tensors and the kernels' dataclasses."""

    def __init__(self, structure: bytes, data: Tensor, device: torch.device) -> None:
        super().__init__(io.BytesIO(structure))
        self._data = data
        self._device = device
        self._spans: dict[tuple[int, int], Tensor] = {}

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, str):
            if not isinstance(named := vars(torch).get(reference), torch.dtype):  # `getattr` may import a module.
                raise DamagedFile
            return named
        offset, size, dtype, shape, stride, is_cpu = reference
        if (offset, size) not in self._spans or not size:
            self._spans[offset, size] = self._data[offset : offset + size].to("cpu" if is_cpu else self._device)
        return self._spans[offset, size].view(dtype).as_strided(shape, stride)

    def find_class(self, module: str, name: str) -> Any:
        kind = None
        if module.startswith("foveal.kernels."):
            with suppress(ImportError, AttributeError):
                kind = super().find_class(module, name)
        if kind is None or not _is_allowed(kind):
            raise DamagedFile
        return kind
