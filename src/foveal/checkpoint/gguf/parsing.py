"""Parses a GGUF file's header with the `gguf` package."""

import math
import struct
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from foveal.checkpoint.gguf.header import GgufHeader, StoredTensor

_LONG_LIST = 1024  # Only the tokenizer's lists are longer.
_SAMPLED_TOKENS = 64
_TOKENS = "tokenizer.ggml.tokens"
_LIST_START = struct.Struct("<IQ")  # The items' type, and their number.
_LENGTH = struct.Struct("<Q")


class _HeaderReader(GGUFReader):
    """Reads no tensor's data, so the start of a file is enough, and steps over long lists.

    `GGUFReader` makes NumPy arrays for each item of a list, which takes 12 s and 700 MB for Qwen3.5's tokenizer.
    """

    def __init__(self, path: Path) -> None:
        self.tensor_fields: list[ReaderField] = []
        self.sampled_tokens: dict[str, int] = {}
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if offset > len(self.data) - int(count) * dtype().itemsize:
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type == GGUFValueType.ARRAY:
            item_type, count = _LIST_START.unpack_from(self.data.data, orig_offs)
            if count > _LONG_LIST or self._is_vocabulary(orig_offs):
                return self._skip_list(orig_offs, GGUFValueType(item_type), count) - orig_offs, [], [], []
        return super()._get_field_parts(orig_offs, raw_type)

    def _is_vocabulary(self, offset: int) -> bool:
        """Whether the list at `offset` is the vocabulary. Its key and a 4-byte type come just before it."""
        return bytes(self.data[offset - 4 - len(_TOKENS) : offset - 4]) == _TOKENS.encode()

    def _skip_list(self, start: int, item_type: GGUFValueType, count: int) -> int:
        """The offset of the list's end."""
        offset = start + _LIST_START.size
        if item_type != GGUFValueType.STRING:
            return offset + count * self.gguf_scalar_to_np[item_type]().itemsize
        data = self.data.data
        step = max(count // _SAMPLED_TOKENS, 1) if self._is_vocabulary(start) else 0
        for index in range(count):
            (length,) = _LENGTH.unpack_from(data, offset)
            offset += _LENGTH.size + length
            if step and index % step == 0:
                self.sampled_tokens[str(data[offset - length : offset], "utf-8", "replace")] = index
        return offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.tensor_fields = fields


def parse(start: Path, path: Path, size: int) -> GgufHeader:
    """The header of the file of `size` bytes that is, or will be, at `path`. `start` holds its first bytes.

    Raises EOFError if those end inside the header, and ValueError if they are no GGUF header.
    """
    try:
        reader = _HeaderReader(start)
    except struct.error:
        raise EOFError from None
    except (KeyError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError("its header is damaged") from error
    tensors = {}
    for field in reader.tensor_fields:
        *_, dimensions, (number,), (offset,) = field.parts
        shape = tuple(reversed(dimensions.tolist()))
        if not all(shape):
            raise ValueError(f"{field.name} is empty")
        kind, length = f"type {number}", 0  # A type that is newer than the package.
        if number in list(GGMLQuantizationType):
            block, block_bytes = GGML_QUANT_SIZES[known := GGMLQuantizationType(number)]
            if shape and shape[-1] % block:
                raise ValueError(f"the rows of {field.name} are not whole blocks")
            kind, length = known.name, math.prod(shape) // block * block_bytes
        tensors[field.name] = StoredTensor(str(path), kind, shape, int(reader.data_offset) + int(offset), length)
    if any(tensor.offset + tensor.size > size for tensor in tensors.values()):
        raise ValueError("it is cut short")
    metadata = {name: field.contents() for name, field in reader.fields.items() if field.types}
    return GgufHeader(str(path), size, metadata, tensors, reader.sampled_tokens)
