from foveal.v1 import media_pb2 as _media_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EncodeRequest(_message.Message):
    __slots__ = ("media", "plan", "cache_scope", "start", "end", "client", "place", "buffer", "cache_only")
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    CACHE_SCOPE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    CACHE_ONLY_FIELD_NUMBER: _ClassVar[int]
    media: _media_pb2.Media
    plan: _media_pb2.Plan
    cache_scope: bytes
    start: int
    end: int
    client: bytes
    place: int
    buffer: SharedBuffer
    cache_only: bool
    def __init__(self, media: _Optional[_Union[_media_pb2.Media, _Mapping]] = ..., plan: _Optional[_Union[_media_pb2.Plan, _Mapping]] = ..., cache_scope: _Optional[bytes] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., client: _Optional[bytes] = ..., place: _Optional[int] = ..., buffer: _Optional[_Union[SharedBuffer, _Mapping]] = ..., cache_only: _Optional[bool] = ...) -> None: ...

class SharedBuffer(_message.Message):
    __slots__ = ("process", "descriptor", "secret")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    process: int
    descriptor: int
    secret: bytes
    def __init__(self, process: _Optional[int] = ..., descriptor: _Optional[int] = ..., secret: _Optional[bytes] = ...) -> None: ...

class EncodeResponse(_message.Message):
    __slots__ = ("embeddings", "tile", "cached", "bytes_in_buffer")
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    TILE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    BYTES_IN_BUFFER_FIELD_NUMBER: _ClassVar[int]
    embeddings: _media_pb2.Array
    tile: int
    cached: bool
    bytes_in_buffer: int
    def __init__(self, embeddings: _Optional[_Union[_media_pb2.Array, _Mapping]] = ..., tile: _Optional[int] = ..., cached: _Optional[bool] = ..., bytes_in_buffer: _Optional[int] = ...) -> None: ...

class ProbeRequest(_message.Message):
    __slots__ = ("media", "cache_scope", "client", "thumbnail")
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    CACHE_SCOPE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    THUMBNAIL_FIELD_NUMBER: _ClassVar[int]
    media: _media_pb2.Media
    cache_scope: bytes
    client: bytes
    thumbnail: bool
    def __init__(self, media: _Optional[_Union[_media_pb2.Media, _Mapping]] = ..., cache_scope: _Optional[bytes] = ..., client: _Optional[bytes] = ..., thumbnail: _Optional[bool] = ...) -> None: ...

class ProbeResponse(_message.Message):
    __slots__ = ("header", "pages", "thumbnail")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    THUMBNAIL_FIELD_NUMBER: _ClassVar[int]
    header: _media_pb2.Header
    pages: _containers.RepeatedCompositeFieldContainer[_media_pb2.PdfPage]
    thumbnail: bytes
    def __init__(self, header: _Optional[_Union[_media_pb2.Header, _Mapping]] = ..., pages: _Optional[_Iterable[_Union[_media_pb2.PdfPage, _Mapping]]] = ..., thumbnail: _Optional[bytes] = ...) -> None: ...

class ExpandRequest(_message.Message):
    __slots__ = ("media", "among_others", "cache_scope", "client")
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    AMONG_OTHERS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SCOPE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    media: _media_pb2.Media
    among_others: bool
    cache_scope: bytes
    client: bytes
    def __init__(self, media: _Optional[_Union[_media_pb2.Media, _Mapping]] = ..., among_others: _Optional[bool] = ..., cache_scope: _Optional[bytes] = ..., client: _Optional[bytes] = ...) -> None: ...

class ExpandResponse(_message.Message):
    __slots__ = ("expansion",)
    EXPANSION_FIELD_NUMBER: _ClassVar[int]
    expansion: _media_pb2.Expansion
    def __init__(self, expansion: _Optional[_Union[_media_pb2.Expansion, _Mapping]] = ...) -> None: ...
