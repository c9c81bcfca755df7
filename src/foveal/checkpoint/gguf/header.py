"""What Foveal keeps of a GGUF file's header. It is stored as JSON, and needs no library to read."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foveal.errors import StartupError

INDEX_FILE = "gguf.json"
DENSE_TYPES = ("F32", "F16", "BF16")
BLOCK_TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor in a GGUF file, or some consecutive rows of one."""

    path: str
    type: str  # ggml's name for it, such as "Q4_K".
    shape: tuple[int, ...]  # In PyTorch's order, which is the reverse of the file's.
    offset: int  # From the start of the file.
    size: int  # In bytes.

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def rows(self, start: int, count: int) -> "StoredTensor":
        row = self.size // self.shape[0]
        return replace(self, shape=(count, *self.shape[1:]), offset=self.offset + start * row, size=count * row)


@dataclass(frozen=True, slots=True)
class GgufHeader:
    path: str
    size: int  # Of the whole file.
    metadata: dict[str, Any]  # Without the tokenizer's long lists.
    tensors: dict[str, StoredTensor]
    sampled_tokens: dict[str, int]  # Some tokens from all over the vocabulary, and their ids.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "GgufHeader":
        tensors = {name: StoredTensor(**x | {"shape": tuple(x["shape"])}) for name, x in fields["tensors"].items()}
        return replace(cls(**fields), tensors=tensors)

    @property
    def name(self) -> str:
        return Path(self.path).name

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def check_size(self) -> None:
        """The offsets were read earlier, and hold only for the same file."""
        if os.path.getsize(self.path) != self.size:
            raise StartupError(f"{self.path} has changed since its header was read. Start Foveal again.")

    def prefixes(self, length: int) -> list[bytes]:
        """The first bytes of each tensor, in the order of their names."""
        with open(self.path, "rb") as file:
            return [os.pread(file.fileno(), min(x.size, length), x.offset) for _, x in sorted(self.tensors.items())]


def tensors_of(headers: list[GgufHeader]) -> dict[str, StoredTensor]:
    return {name: tensor for header in headers for name, tensor in header.tensors.items()}
