from foveal.v1 import media_pb2 as _media_pb2
from foveal.v1 import prompt_pb2 as _prompt_pb2
from foveal.v1 import sampling_pb2 as _sampling_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ChatRequest(_message.Message):
    __slots__ = ("model", "chat", "media", "sampling", "stop", "ignore_eos", "skip_special_tokens", "cache_salt", "processor_options", "tool_choice", "prediction", "include_stop_str_in_output")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CHOICE_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_STOP_STR_IN_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    model: str
    chat: _prompt_pb2.Chat
    media: _containers.RepeatedCompositeFieldContainer[_media_pb2.Media]
    sampling: _sampling_pb2.Sampling
    stop: _containers.RepeatedScalarFieldContainer[str]
    ignore_eos: bool
    skip_special_tokens: bool
    cache_salt: str
    processor_options: str
    tool_choice: ToolChoice
    prediction: str
    include_stop_str_in_output: bool
    def __init__(self, model: _Optional[str] = ..., chat: _Optional[_Union[_prompt_pb2.Chat, _Mapping]] = ..., media: _Optional[_Iterable[_Union[_media_pb2.Media, _Mapping]]] = ..., sampling: _Optional[_Union[_sampling_pb2.Sampling, _Mapping]] = ..., stop: _Optional[_Iterable[str]] = ..., ignore_eos: _Optional[bool] = ..., skip_special_tokens: _Optional[bool] = ..., cache_salt: _Optional[str] = ..., processor_options: _Optional[str] = ..., tool_choice: _Optional[_Union[ToolChoice, _Mapping]] = ..., prediction: _Optional[str] = ..., include_stop_str_in_output: _Optional[bool] = ...) -> None: ...

class ToolChoice(_message.Message):
    __slots__ = ("required", "names", "parallel")
    REQUIRED_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_FIELD_NUMBER: _ClassVar[int]
    required: bool
    names: _containers.RepeatedScalarFieldContainer[str]
    parallel: bool
    def __init__(self, required: _Optional[bool] = ..., names: _Optional[_Iterable[str]] = ..., parallel: _Optional[bool] = ...) -> None: ...

class ChatResponse(_message.Message):
    __slots__ = ("choice", "text", "token_ids", "finish_reason", "usage", "reasoning", "calls", "logprobs", "stop_string", "timings", "media")
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    STOP_STRING_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    choice: int
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    finish_reason: _sampling_pb2.FinishReason
    usage: Usage
    reasoning: str
    calls: _containers.RepeatedCompositeFieldContainer[CallPiece]
    logprobs: _containers.RepeatedCompositeFieldContainer[_sampling_pb2.Logprobs]
    stop_string: str
    timings: _sampling_pb2.Timings
    media: _containers.RepeatedCompositeFieldContainer[ItemDetails]
    def __init__(self, choice: _Optional[int] = ..., text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., finish_reason: _Optional[_Union[_sampling_pb2.FinishReason, str]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., reasoning: _Optional[str] = ..., calls: _Optional[_Iterable[_Union[CallPiece, _Mapping]]] = ..., logprobs: _Optional[_Iterable[_Union[_sampling_pb2.Logprobs, _Mapping]]] = ..., stop_string: _Optional[str] = ..., timings: _Optional[_Union[_sampling_pb2.Timings, _Mapping]] = ..., media: _Optional[_Iterable[_Union[ItemDetails, _Mapping]]] = ...) -> None: ...

class CallPiece(_message.Message):
    __slots__ = ("index", "id", "name", "arguments")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    index: int
    id: str
    name: str
    arguments: str
    def __init__(self, index: _Optional[int] = ..., id: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class ItemDetails(_message.Message):
    __slots__ = ("origin", "modality", "tokens", "size", "layout", "tiles", "page", "frame_times")
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    MODALITY_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    FRAME_TIMES_FIELD_NUMBER: _ClassVar[int]
    origin: str
    modality: _media_pb2.Modality
    tokens: int
    size: _media_pb2.Size
    layout: _media_pb2.Layout
    tiles: _media_pb2.TileSources
    page: int
    frame_times: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, origin: _Optional[str] = ..., modality: _Optional[_Union[_media_pb2.Modality, str]] = ..., tokens: _Optional[int] = ..., size: _Optional[_Union[_media_pb2.Size, _Mapping]] = ..., layout: _Optional[_Union[_media_pb2.Layout, _Mapping]] = ..., tiles: _Optional[_Union[_media_pb2.TileSources, _Mapping]] = ..., page: _Optional[int] = ..., frame_times: _Optional[_Iterable[float]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REASONING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_PREDICTION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REJECTED_PREDICTION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., reasoning_tokens: _Optional[int] = ..., accepted_prediction_tokens: _Optional[int] = ..., rejected_prediction_tokens: _Optional[int] = ...) -> None: ...
