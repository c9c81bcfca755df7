from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Modality(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MODALITY_UNSPECIFIED: _ClassVar[Modality]
    MODALITY_IMAGE: _ClassVar[Modality]
    MODALITY_VIDEO: _ClassVar[Modality]
    MODALITY_AUDIO: _ClassVar[Modality]
MODALITY_UNSPECIFIED: Modality
MODALITY_IMAGE: Modality
MODALITY_VIDEO: Modality
MODALITY_AUDIO: Modality

class Array(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("width", "height", "frame_times", "sample_rate", "samples", "duration", "sampled", "embeddings")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    FRAME_TIMES_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_RATE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    DURATION_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    width: int
    height: int
    frame_times: _containers.RepeatedScalarFieldContainer[float]
    sample_rate: int
    samples: int
    duration: float
    sampled: bool
    embeddings: int
    def __init__(self, width: _Optional[int] = ..., height: _Optional[int] = ..., frame_times: _Optional[_Iterable[float]] = ..., sample_rate: _Optional[int] = ..., samples: _Optional[int] = ..., duration: _Optional[float] = ..., sampled: _Optional[bool] = ..., embeddings: _Optional[int] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("modality", "content_hash", "header", "file", "raw", "embeddings", "extras", "low_detail", "origin", "uuid", "frames", "options", "expansion", "is_pdf", "page")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Array
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...
    MODALITY_FIELD_NUMBER: _ClassVar[int]
    CONTENT_HASH_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    LOW_DETAIL_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    EXPANSION_FIELD_NUMBER: _ClassVar[int]
    IS_PDF_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    modality: Modality
    content_hash: bytes
    header: Header
    file: bytes
    raw: Array
    embeddings: Array
    extras: _containers.MessageMap[str, Array]
    low_detail: bool
    origin: str
    uuid: str
    frames: _containers.RepeatedScalarFieldContainer[bytes]
    options: str
    expansion: Expansion
    is_pdf: bool
    page: int
    def __init__(self, modality: _Optional[_Union[Modality, str]] = ..., content_hash: _Optional[bytes] = ..., header: _Optional[_Union[Header, _Mapping]] = ..., file: _Optional[bytes] = ..., raw: _Optional[_Union[Array, _Mapping]] = ..., embeddings: _Optional[_Union[Array, _Mapping]] = ..., extras: _Optional[_Mapping[str, Array]] = ..., low_detail: _Optional[bool] = ..., origin: _Optional[str] = ..., uuid: _Optional[str] = ..., frames: _Optional[_Iterable[bytes]] = ..., options: _Optional[str] = ..., expansion: _Optional[_Union[Expansion, _Mapping]] = ..., is_pdf: _Optional[bool] = ..., page: _Optional[int] = ...) -> None: ...

class Size(_message.Message):
    __slots__ = ("width", "height")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    width: int
    height: int
    def __init__(self, width: _Optional[int] = ..., height: _Optional[int] = ...) -> None: ...

class PageSize(_message.Message):
    __slots__ = ("width", "height")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    width: float
    height: float
    def __init__(self, width: _Optional[float] = ..., height: _Optional[float] = ...) -> None: ...

class PdfPage(_message.Message):
    __slots__ = ("size", "text")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    size: PageSize
    text: str
    def __init__(self, size: _Optional[_Union[PageSize, _Mapping]] = ..., text: _Optional[str] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("tokens", "sizes", "rows", "columns", "frames", "options")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    sizes: _containers.RepeatedCompositeFieldContainer[Size]
    rows: int
    columns: int
    frames: _containers.RepeatedScalarFieldContainer[int]
    options: str
    def __init__(self, tokens: _Optional[int] = ..., sizes: _Optional[_Iterable[_Union[Size, _Mapping]]] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ..., frames: _Optional[_Iterable[int]] = ..., options: _Optional[str] = ...) -> None: ...

class Expansion(_message.Message):
    __slots__ = ("plan", "text", "slots")
    PLAN_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    plan: Plan
    text: str
    slots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, plan: _Optional[_Union[Plan, _Mapping]] = ..., text: _Optional[str] = ..., slots: _Optional[_Iterable[int]] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("resized", "cropped", "rows", "columns", "first_cell")
    RESIZED_FIELD_NUMBER: _ClassVar[int]
    CROPPED_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FIRST_CELL_FIELD_NUMBER: _ClassVar[int]
    resized: Size
    cropped: Size
    rows: int
    columns: int
    first_cell: int
    def __init__(self, resized: _Optional[_Union[Size, _Mapping]] = ..., cropped: _Optional[_Union[Size, _Mapping]] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ..., first_cell: _Optional[int] = ...) -> None: ...

class TileSources(_message.Message):
    __slots__ = ("media_index", "encoded", "cached")
    MEDIA_INDEX_FIELD_NUMBER: _ClassVar[int]
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    media_index: int
    encoded: _containers.RepeatedScalarFieldContainer[int]
    cached: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, media_index: _Optional[int] = ..., encoded: _Optional[_Iterable[int]] = ..., cached: _Optional[_Iterable[int]] = ...) -> None: ...
