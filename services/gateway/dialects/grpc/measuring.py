"""Measuring a large request in its wire format. Parsing it holds the GIL, and so does reading each of its texts."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from foveal.checkpoint.context import check_context
from foveal.resources.cancellation import raise_if_cancelled
from foveal.services.gateway.inputs.bounds import check_message_values, message_values_of
from foveal.services.gateway.inputs.screening import PromptLimits
from foveal.settings import MIB
from foveal.v1 import chat_pb2, prompt_pb2

_TEXT = prompt_pb2.Part.DESCRIPTOR.fields_by_name["text"]
_MOST_FIELDS = 10**6  # Measuring stops after this many.
_LONGEST_VARINT = 10
_VARINT, _DELIMITED = 0, 2  # Wire types.
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type.


def screen_request(data: bytes, limits: PromptLimits | None, kind: type[Message] = chat_pb2.ChatRequest) -> None:
    """Refuse a request with too many values, or more text than any `limits`. Malformed bytes are left to the parser."""
    values = 0
    characters = 0
    fields = _fields(memoryview(data), kind.DESCRIPTOR)
    with suppress(_Malformed):
        for field, content, is_last in islice(fields, _MOST_FIELDS):
            raise_if_cancelled()
            if field and field.is_repeated:
                values += message_values_of(field, len(content) // _LONGEST_VARINT if field.is_packed else 1)
                check_message_values(values)
            elif limits and field is _TEXT and is_last:  # A later field of the part would replace the text.
                characters += _characters(content)
                check_context(characters // limits.longest_token, None, limits.tokens, exact=False)


class _Malformed(Exception):
    pass


def _fields(data: memoryview, kind: Any) -> Iterator[tuple[FieldDescriptor | None, memoryview, bool]]:
    """Each field of a message and of those in it, its content, and whether it is its message's last.

    The descriptor is None unless the field is known and has a length, as messages, texts and packed lists do.
    """
    at = 0
    while at < len(data):
        tag, start = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        field = None
        if wire_type == _DELIMITED:
            size, start = _varint(data, start)
            at = start + size
            field = kind.fields_by_number.get(number) if number < 2**29 else None
        elif wire_type == _VARINT:
            _, at = _varint(data, start)
        elif wire_type in _FIXED_SIZES:
            at = start + _FIXED_SIZES[wire_type]
        else:
            raise _Malformed
        if at > len(data):
            raise _Malformed
        yield field, data[start:at], at == len(data)
        if field and field.message_type:
            yield from _fields(data[start:at], field.message_type)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : at + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise _Malformed


def _characters(text: memoryview) -> int:
    """Count the bytes of UTF-8 that begin a character. The others are below -64, as signed bytes."""
    signed = np.frombuffer(text, np.int8)
    return sum(int(np.count_nonzero(signed[start : start + MIB] >= -64)) for start in range(0, len(text), MIB))
