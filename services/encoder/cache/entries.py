"""The cache's keys and values. Embeddings are stored once, by tile, and an item's entry lists its tiles."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

import torch
from torch import Tensor

from foveal.formats.arrays import view_as_array
from foveal.layers.tower import Tile
from foveal.records import (
    Array,
    EncodeRequest,
    ExpandRequest,
    Expansion,
    Header,
    Media,
    PageSize,
    PdfPage,
    Plan,
    Size,
    digest,
    item_id,
)

# The version in every key. Increase it when a value's format changes, or the same input gives other embeddings.
FORMAT = 1


@dataclass(frozen=True, slots=True)
class TileRef:
    """One tile in an item's cache entry: the key of its embeddings, and their length."""

    key: bytes
    tokens: int


class CacheKeys:
    """Builds the keys of every kind of entry. Each covers the model, its precision and the cache scope."""

    def __init__(self, fingerprint: str, dtype: torch.dtype, quantization: str | None = None) -> None:
        self._model = f"{FORMAT} {fingerprint} {dtype} {quantization}".encode()

    def header(self, media: Media, cache_scope: bytes) -> bytes:
        return digest(b"header", self._model, cache_scope, media.modality.word.encode(), media.content_hash)

    def pages(self, media: Media, cache_scope: bytes) -> bytes:
        return digest(b"pages", self._model, cache_scope, media.content_hash)

    def expansion(self, request: ExpandRequest) -> bytes:
        header = request.media.header
        image = f"{header.width} {header.height} {request.media.low_detail} {request.among_others}"
        return digest(b"expansion", self._model, request.cache_scope, image.encode())

    def item(self, request: EncodeRequest) -> bytes:
        return digest(b"item", self._model, request.cache_scope, item_id(request.media, request.plan))

    def tile(self, request: EncodeRequest, tile: Tile) -> bytes:
        parts: list[bytes | memoryview] = [f"{tile.tokens} {tile.parameters}".encode()]
        for name, tensor in (("", tile.data), *sorted(tile.extras.items())):
            parts.append(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            parts.append(view_as_array(tensor).data)
        return digest(b"tile", self._model, request.cache_scope, *parts)


def pack_header(header: Header) -> bytes:
    return json.dumps([getattr(header, field.name) for field in fields(header)]).encode()


def unpack_header(value: bytes) -> Header:
    width, height, times, *rest = json.loads(value)
    return Header(width, height, tuple(times), *rest)


def pack_pages(pages: Sequence[PdfPage]) -> bytes:
    return json.dumps([[page.size.width, page.size.height, page.text] for page in pages]).encode()


def unpack_pages(value: bytes) -> tuple[PdfPage, ...]:
    return tuple(PdfPage(PageSize(width, height), text) for width, height, text in json.loads(value))


def pack_expansion(expansion: Expansion) -> bytes:
    return json.dumps([asdict(expansion.plan), expansion.text, expansion.slots]).encode()


def unpack_expansion(value: bytes) -> Expansion:
    plan, text, slots = json.loads(value)
    sequences = {"sizes": tuple(Size(**size) for size in plan["sizes"]), "frames": tuple(plan["frames"])}
    return Expansion(Plan(**plan | sequences), text, tuple(slots))


def pack_item(refs: Sequence[TileRef]) -> bytes:
    return json.dumps([[ref.key.hex(), ref.tokens] for ref in refs]).encode()


def unpack_item(value: bytes) -> list[TileRef]:
    return [TileRef(bytes.fromhex(key), tokens) for key, tokens in json.loads(value)]


def pack_tile(embeddings: Tensor) -> bytes:
    array = view_as_array(embeddings)
    return json.dumps([array.dtype, array.shape]).encode() + b"\n" + array.data


def unpack_tile(value: bytes) -> Array:
    end = value.index(b"\n")
    dtype, shape = json.loads(value[:end])
    return Array(dtype, tuple(shape), memoryview(value)[end + 1 :])
