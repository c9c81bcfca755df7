from foveal.v1 import media_pb2 as _media_pb2
from foveal.v1 import prompt_pb2 as _prompt_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RenderRequest(_message.Message):
    __slots__ = ("chat", "text", "token_ids", "media", "max_model_len", "processor_options", "add_special_tokens", "client", "call_formats", "retrieval")
    CHAT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    CALL_FORMATS_FIELD_NUMBER: _ClassVar[int]
    RETRIEVAL_FIELD_NUMBER: _ClassVar[int]
    chat: _prompt_pb2.Chat
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    media: _containers.RepeatedCompositeFieldContainer[_media_pb2.Media]
    max_model_len: int
    processor_options: str
    add_special_tokens: bool
    client: bytes
    call_formats: _containers.RepeatedScalarFieldContainer[str]
    retrieval: Retrieval
    def __init__(self, chat: _Optional[_Union[_prompt_pb2.Chat, _Mapping]] = ..., text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., media: _Optional[_Iterable[_Union[_media_pb2.Media, _Mapping]]] = ..., max_model_len: _Optional[int] = ..., processor_options: _Optional[str] = ..., add_special_tokens: _Optional[bool] = ..., client: _Optional[bytes] = ..., call_formats: _Optional[_Iterable[str]] = ..., retrieval: _Optional[_Union[Retrieval, _Mapping]] = ...) -> None: ...

class Retrieval(_message.Message):
    __slots__ = ("input", "query", "document", "chat", "token_ids", "instruction", "add_special_tokens", "truncate_prompt_tokens", "truncate_left", "max_query_tokens", "max_document_tokens")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    DOCUMENT_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_LEFT_FIELD_NUMBER: _ClassVar[int]
    MAX_QUERY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_DOCUMENT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    input: _containers.RepeatedCompositeFieldContainer[_prompt_pb2.Part]
    query: _containers.RepeatedCompositeFieldContainer[_prompt_pb2.Part]
    document: _containers.RepeatedCompositeFieldContainer[_prompt_pb2.Part]
    chat: _prompt_pb2.Chat
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    instruction: str
    add_special_tokens: bool
    truncate_prompt_tokens: int
    truncate_left: bool
    max_query_tokens: int
    max_document_tokens: int
    def __init__(self, input: _Optional[_Iterable[_Union[_prompt_pb2.Part, _Mapping]]] = ..., query: _Optional[_Iterable[_Union[_prompt_pb2.Part, _Mapping]]] = ..., document: _Optional[_Iterable[_Union[_prompt_pb2.Part, _Mapping]]] = ..., chat: _Optional[_Union[_prompt_pb2.Chat, _Mapping]] = ..., token_ids: _Optional[_Iterable[int]] = ..., instruction: _Optional[str] = ..., add_special_tokens: _Optional[bool] = ..., truncate_prompt_tokens: _Optional[int] = ..., truncate_left: _Optional[bool] = ..., max_query_tokens: _Optional[int] = ..., max_document_tokens: _Optional[int] = ...) -> None: ...

class RenderResponse(_message.Message):
    __slots__ = ("prompt", "stop_token_ids", "layouts", "syntax", "needs_expansions")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    SYNTAX_FIELD_NUMBER: _ClassVar[int]
    NEEDS_EXPANSIONS_FIELD_NUMBER: _ClassVar[int]
    prompt: _prompt_pb2.Prompt
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    layouts: _containers.RepeatedCompositeFieldContainer[_media_pb2.Layout]
    syntax: Syntax
    needs_expansions: bool
    def __init__(self, prompt: _Optional[_Union[_prompt_pb2.Prompt, _Mapping]] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., layouts: _Optional[_Iterable[_Union[_media_pb2.Layout, _Mapping]]] = ..., syntax: _Optional[_Union[Syntax, _Mapping]] = ..., needs_expansions: _Optional[bool] = ...) -> None: ...

class Syntax(_message.Message):
    __slots__ = ("calls", "marks", "may_think", "thinking")
    class MarksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CALLS_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    MAY_THINK_FIELD_NUMBER: _ClassVar[int]
    THINKING_FIELD_NUMBER: _ClassVar[int]
    calls: str
    marks: _containers.ScalarMap[str, int]
    may_think: bool
    thinking: bool
    def __init__(self, calls: _Optional[str] = ..., marks: _Optional[_Mapping[str, int]] = ..., may_think: _Optional[bool] = ..., thinking: _Optional[bool] = ...) -> None: ...
