"""Reads tensors by their offsets in safetensors files.

The `safetensors` library parses a file's whole header each time that it opens the file, and a quantized mixture of
experts has about 100,000 tensors. Keeping the files open instead would count their pages as resident memory.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foveal.checkpoint.safetensors_header import TensorEntry
from foveal.errors import StartupError
from foveal.layers.source import Source

DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_LENGTH_BYTES = 8  # A file starts with its header's length.


class TensorFiles:
    def __init__(self, sources: Mapping[str, Source], entries: Mapping[str, TensorEntry]) -> None:
        """Both are keyed by the names that `read` takes."""
        self._sources = sources
        self.entries = entries
        self._data_starts: dict[Path, int] = {}

    def read(self, name: str, index: int | None = None) -> Tensor:
        """A tensor or, with `index`, only that part of its first axis."""
        entry = self.entries[name]
        path = self._sources[name].path
        if entry["dtype"] not in DTYPES:
            raise StartupError(f"The checkpoint's {name} is in {entry['dtype']}, which is not supported.")
        start, end = entry["data_offsets"]
        size = end - start
        shape = entry["shape"]
        if index is not None:
            size //= shape[0]
            start += index * size
            shape = shape[1:]
        with path.open("rb") as file:
            if path not in self._data_starts:
                self._data_starts[path] = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
            file.seek(self._data_starts[path] + start)
            data = torch.empty(size, dtype=torch.uint8)
            if file.readinto(np.asarray(data).data) != size:
                raise StartupError(f"{path} is cut short. Download it again.")
        return data.view(DTYPES[entry["dtype"]]).view(shape)
