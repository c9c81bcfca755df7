"""Converts between the dataclasses of `foveal.records` and protobuf messages, by matching field names."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from google.protobuf.message import Message

from foveal.errors import InvalidRequest
from foveal.records import Options

R = TypeVar("R")
M = TypeVar("M", bound=Message)


def to_message(record: Any, kind: type[M]) -> M:
    return kind(**_plain(record))


def to_record(message: Message, kind: type[R]) -> R:
    """Fields that the message leaves unset take the record's defaults."""
    given = given_fields(message, kind)
    for name in _required(kind):  # type: ignore[arg-type]
        if name not in given:
            given[name] = _readers(kind)[name](getattr(message, name))  # type: ignore[arg-type]
    return kind(**given)


def given_fields(message: Message, kind: type) -> dict[str, Any]:
    """The fields that a message sets. A field that the record lacks is refused, so none is silently ignored."""
    readers = _readers(kind)
    given = {}
    for field, value in message.ListFields():
        if field.name not in readers:
            raise InvalidRequest(f"{field.full_name} is not supported.", param=field.name)
        given[field.name] = readers[field.name](value)
    return given


def _plain(record: Any) -> dict[str, Any]:
    """A record as nested dicts and lists, which a message's constructor accepts."""
    fields = ((name, write, getattr(record, name)) for name, write in _writers(type(record)))  # type: ignore[arg-type]
    return {name: write(value) if write else value for name, write, value in fields if value is not None}


@cache
def _writers(kind: type) -> list[tuple[str, Callable[[Any], Any] | None]]:
    return [(name, _writer(hint)) for name, hint in _hints(kind).items()]


def _writer(hint: Any) -> Callable[[Any], Any] | None:
    """The function that converts a value of the type `hint` for a message's constructor, if it needs one."""
    if hint == Options:
        return _to_json
    if get_origin(hint) is UnionType:
        (hint,) = set(get_args(hint)) - {NoneType, memoryview}
    if get_origin(hint) is dict and (write_value := _writer(get_args(hint)[1])):
        return lambda values: {key: write_value(value) for key, value in values.items()}
    if get_origin(hint) is tuple and (write := _writer(get_args(hint)[0])):
        return lambda values: list(map(write, values))
    return _plain if dataclasses.is_dataclass(hint) else bytes if hint is bytes else None


def _to_json(options: Options) -> str:
    return json.dumps(options) if options else ""


def _from_json(text: str) -> Options:
    with suppress(ValueError, RecursionError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise InvalidRequest("Options must be a JSON object.", param="options")


_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


@cache
def _required(kind: type) -> list[str]:
    return [f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is dataclasses.MISSING]


@cache
def _readers(kind: type) -> dict[str, Callable[[Any], Any]]:
    return {name: _reader(hint) for name, hint in _hints(kind).items()}


def _reader(hint: Any) -> Callable[[Any], Any]:
    """The function that converts a protobuf field's value to the type `hint`."""
    if hint == Options:
        return _from_json
    if get_origin(hint) is dict:
        read_value = _reader(get_args(hint)[1])
        return lambda values: {key: read_value(value) for key, value in values.items()}
    if get_origin(hint) is UnionType:
        (hint,) = set(get_args(hint)) - {NoneType, memoryview}
    if get_origin(hint) is tuple:
        read = _reader(get_args(hint)[0])
        return tuple if read in (int, float) else lambda values: tuple(map(read, values))
    if dataclasses.is_dataclass(hint):
        return partial(to_record, kind=hint)  # type: ignore[arg-type]
    return partial(_member, hint) if issubclass(hint, Enum) else hint


def _member(kind: type[Enum], number: int) -> Enum:
    try:
        return kind(number)
    except ValueError:
        raise InvalidRequest(f"{kind.__name__} must be one of {', '.join(m.name for m in kind)}.") from None
