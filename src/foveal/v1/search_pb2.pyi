from foveal.v1 import media_pb2 as _media_pb2
from foveal.v1 import prompt_pb2 as _prompt_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class InputRole(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    INPUT_ROLE_UNSPECIFIED: _ClassVar[InputRole]
    INPUT_ROLE_QUERY: _ClassVar[InputRole]
    INPUT_ROLE_DOCUMENT: _ClassVar[InputRole]
INPUT_ROLE_UNSPECIFIED: InputRole
INPUT_ROLE_QUERY: InputRole
INPUT_ROLE_DOCUMENT: InputRole

class SearchInput(_message.Message):
    __slots__ = ("parts", "token_ids", "page")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[_prompt_pb2.Part]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    page: int
    def __init__(self, parts: _Optional[_Iterable[_Union[_prompt_pb2.Part, _Mapping]]] = ..., token_ids: _Optional[_Iterable[int]] = ..., page: _Optional[int] = ...) -> None: ...

class SearchOptions(_message.Message):
    __slots__ = ("instruction", "dimensions", "use_activation", "truncate_prompt_tokens", "truncate_left", "max_query_tokens", "max_document_tokens", "cache_salt", "processor_options")
    INSTRUCTION_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    USE_ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_LEFT_FIELD_NUMBER: _ClassVar[int]
    MAX_QUERY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_DOCUMENT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    instruction: str
    dimensions: int
    use_activation: bool
    truncate_prompt_tokens: int
    truncate_left: bool
    max_query_tokens: int
    max_document_tokens: int
    cache_salt: str
    processor_options: str
    def __init__(self, instruction: _Optional[str] = ..., dimensions: _Optional[int] = ..., use_activation: _Optional[bool] = ..., truncate_prompt_tokens: _Optional[int] = ..., truncate_left: _Optional[bool] = ..., max_query_tokens: _Optional[int] = ..., max_document_tokens: _Optional[int] = ..., cache_salt: _Optional[str] = ..., processor_options: _Optional[str] = ...) -> None: ...

class EmbedRequest(_message.Message):
    __slots__ = ("model", "inputs", "media", "role", "options", "every_token")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    EVERY_TOKEN_FIELD_NUMBER: _ClassVar[int]
    model: str
    inputs: _containers.RepeatedCompositeFieldContainer[SearchInput]
    media: _containers.RepeatedCompositeFieldContainer[_media_pb2.Media]
    role: InputRole
    options: SearchOptions
    every_token: bool
    def __init__(self, model: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[SearchInput, _Mapping]]] = ..., media: _Optional[_Iterable[_Union[_media_pb2.Media, _Mapping]]] = ..., role: _Optional[_Union[InputRole, str]] = ..., options: _Optional[_Union[SearchOptions, _Mapping]] = ..., every_token: _Optional[bool] = ...) -> None: ...

class EmbedResponse(_message.Message):
    __slots__ = ("index", "vectors", "prompt_tokens", "cached_tokens")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    index: int
    vectors: _media_pb2.Array
    prompt_tokens: int
    cached_tokens: int
    def __init__(self, index: _Optional[int] = ..., vectors: _Optional[_Union[_media_pb2.Array, _Mapping]] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("model", "queries", "documents", "media", "options")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    model: str
    queries: _containers.RepeatedCompositeFieldContainer[SearchInput]
    documents: _containers.RepeatedCompositeFieldContainer[SearchInput]
    media: _containers.RepeatedCompositeFieldContainer[_media_pb2.Media]
    options: SearchOptions
    def __init__(self, model: _Optional[str] = ..., queries: _Optional[_Iterable[_Union[SearchInput, _Mapping]]] = ..., documents: _Optional[_Iterable[_Union[SearchInput, _Mapping]]] = ..., media: _Optional[_Iterable[_Union[_media_pb2.Media, _Mapping]]] = ..., options: _Optional[_Union[SearchOptions, _Mapping]] = ...) -> None: ...

class ScoreResponse(_message.Message):
    __slots__ = ("scores", "prompt_tokens", "cached_tokens")
    SCORES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    scores: _containers.RepeatedScalarFieldContainer[float]
    prompt_tokens: int
    cached_tokens: int
    def __init__(self, scores: _Optional[_Iterable[float]] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ...) -> None: ...
