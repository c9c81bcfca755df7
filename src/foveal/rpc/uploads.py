"""Sends a request's large media as a stream of small messages: see upload.proto.

gRPC and protobuf copy a message about five times at each end, on the event loop and holding the GIL. For 100 MiB that
would pause every stream of the gateway, and the LLM's engine too.
"""

import io
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from foveal.errors import InvalidRequest
from foveal.records import Array, EncodeRequest, GenerateRequest, Media, ProbeRequest
from foveal.rpc import wire
from foveal.rpc.threads import off_loop
from foveal.settings import MIB
from foveal.v1 import media_pb2
from foveal.v1.upload_pb2 import UploadPiece

R = TypeVar("R", GenerateRequest, EncodeRequest, ProbeRequest)
Upload = AsyncIterable[UploadPiece]
Payloads = Sequence[bytes | memoryview]

PIECE_BYTES = MIB
_LARGEST_WHOLE = 4 * MIB  # Media of up to this size stay in the request's own message.
_LARGEST_UPLOAD = 2**31 - 1  # As for one message.


def detach(request: R) -> tuple[R, Payloads]:
    """If the request's media are large, take their payloads out of it. Give both to a `ReplicaPool`.

    Of the pages of a PDF, only the first keeps the file.
    """
    if isinstance(request, GenerateRequest):
        request = replace(request, media=tuple(_each_pdf_once(request.media)))
    payloads: list[bytes | memoryview] = []

    def take(payload: bytes | memoryview) -> bytes:
        payloads.append(payload)
        return b""

    emptied = _map_request(request, take)
    return (emptied, payloads) if sum(map(len, payloads)) > _LARGEST_WHOLE else (request, ())


def pieces(request: Message, payloads: Payloads) -> Iterator[UploadPiece]:
    yield UploadPiece(request=request.SerializeToString(), sizes=map(len, payloads))
    pending: list[memoryview] = []
    room = PIECE_BYTES
    for payload in payloads:
        rest = memoryview(payload)
        while rest:
            pending.append(rest[:room])
            rest = rest[room:]
            if not (room := room - len(pending[-1])):
                yield UploadPiece(data=b"".join(pending))
                pending = []
                room = PIECE_BYTES
    if pending:
        yield UploadPiece(data=b"".join(pending))


def whole(request: Any, payloads: Payloads) -> Any:
    """The request as one message, for a replica of an older release."""
    request = copy(request)
    remaining = iter(payloads)
    for item in [request.media] if isinstance(request.media, Message) else request.media:
        filled = _map_item(wire.to_record(item, Media), lambda _: next(remaining))
        item.CopyFrom(wire.to_message(filled, media_pb2.Media))
    return request


async def receive(request: Message | Upload, message_kind: type[Message], kind: type[R]) -> R:
    """The record of a call's request, whether that came as one message or as an upload."""
    if isinstance(request, Message):
        record = wire.to_record(request, kind)
    else:
        record = await _receive_upload(request, message_kind, kind)
    if isinstance(record, GenerateRequest):
        return replace(record, media=tuple(_sharing_pdfs(record.media)))
    return record


def _each_pdf_once(media: Iterable[Media]) -> Iterator[Media]:
    sent = set[bytes]()
    for item in media:
        yield item.without_payload() if item.page and item.content_hash in sent else item
        if item.page:
            sent.add(item.content_hash)


def _sharing_pdfs(media: Iterable[Media]) -> Iterator[Media]:
    """Undo `_each_pdf_once`. The pages then refer to the same bytes."""
    files: dict[bytes, bytes | None] = {}
    for item in media:
        yield replace(item, file=files.setdefault(item.content_hash, item.file)) if item.page else item


async def _receive_upload(request: Upload, message_kind: type[Message], kind: type[R]) -> R:
    stream = aiter(request)
    first = await anext(stream, UploadPiece())
    if sum(first.sizes) > _LARGEST_UPLOAD:
        raise InvalidRequest(f"An upload may have at most {_LARGEST_UPLOAD} bytes.")
    payloads = []
    data = memoryview(b"")
    for size in first.sizes:
        payload = io.BytesIO()  # It grows in place, and `getvalue` does not copy it.
        while missing := size - payload.tell():
            if not data:
                if (piece := await anext(stream, None)) is None:
                    raise InvalidRequest("The upload ended before its last payload did.")
                data = memoryview(piece.data)
            data = data[payload.write(data[:missing]) :]
        payloads.append(payload.getvalue())
    if data.nbytes or await anext(stream, None) is not None:
        raise InvalidRequest("The upload goes on after its last payload.")
    return await off_loop(first.ByteSize(), _attach, first.request, payloads, message_kind, kind)


def _attach(serialized: bytes, payloads: Payloads, message_kind: type[Message], kind: type[R]) -> R:
    try:
        emptied = wire.to_record(message_kind.FromString(serialized), kind)
    except DecodeError:
        raise InvalidRequest(f"The upload does not begin with a {message_kind.__name__}.") from None
    remaining = iter([*payloads, end := object()])
    request = _map_request(emptied, lambda _: next(remaining, None))
    if next(remaining, None) is not end:
        raise InvalidRequest("The upload needs one size for each payload of its request.")
    return request


def _map_request(request: R, change: Callable[[Any], Any]) -> R:
    if isinstance(request, GenerateRequest):
        return replace(request, media=tuple(_map_item(item, change) for item in request.media))
    return replace(request, media=_map_item(request.media, change))


def _map_item(item: Media, change: Callable[[Any], Any]) -> Media:
    """Replace each of an item's payloads, in the order that upload.proto gives."""

    def changed(array: Array) -> Array:
        return replace(array, data=change(array.data))

    return replace(
        item,
        file=None if item.file is None else change(item.file),
        frames=tuple(map(change, item.frames)),
        raw=item.raw and changed(item.raw),
        embeddings=item.embeddings and changed(item.embeddings),
        extras={name: changed(item.extras[name]) for name in sorted(item.extras)},
    )
