from foveal.v1 import media_pb2 as _media_pb2
from foveal.v1 import prompt_pb2 as _prompt_pb2
from foveal.v1 import sampling_pb2 as _sampling_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GenerateRequest(_message.Message):
    __slots__ = ("prompt", "media", "sampling", "cache_scope", "adapter", "resume", "client", "group", "prediction", "pooling", "seen_media")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CACHE_SCOPE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    SEEN_MEDIA_FIELD_NUMBER: _ClassVar[int]
    prompt: _prompt_pb2.Prompt
    media: _containers.RepeatedCompositeFieldContainer[_media_pb2.Media]
    sampling: _sampling_pb2.Sampling
    cache_scope: bytes
    adapter: str
    resume: _containers.RepeatedCompositeFieldContainer[Emitted]
    client: bytes
    group: bytes
    prediction: str
    pooling: PoolingParams
    seen_media: int
    def __init__(self, prompt: _Optional[_Union[_prompt_pb2.Prompt, _Mapping]] = ..., media: _Optional[_Iterable[_Union[_media_pb2.Media, _Mapping]]] = ..., sampling: _Optional[_Union[_sampling_pb2.Sampling, _Mapping]] = ..., cache_scope: _Optional[bytes] = ..., adapter: _Optional[str] = ..., resume: _Optional[_Iterable[_Union[Emitted, _Mapping]]] = ..., client: _Optional[bytes] = ..., group: _Optional[bytes] = ..., prediction: _Optional[str] = ..., pooling: _Optional[_Union[PoolingParams, _Mapping]] = ..., seen_media: _Optional[int] = ...) -> None: ...

class PoolingParams(_message.Message):
    __slots__ = ("dimensions", "use_activation", "every_token")
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    USE_ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    EVERY_TOKEN_FIELD_NUMBER: _ClassVar[int]
    dimensions: int
    use_activation: bool
    every_token: bool
    def __init__(self, dimensions: _Optional[int] = ..., use_activation: _Optional[bool] = ..., every_token: _Optional[bool] = ...) -> None: ...

class Emitted(_message.Message):
    __slots__ = ("choice", "token_ids")
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    choice: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, choice: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("choice", "token_ids", "finish_reason", "cached_tokens", "logprobs", "timings", "tiles", "accepted_prediction_tokens", "rejected_prediction_tokens", "pooled", "pooled_start")
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_PREDICTION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REJECTED_PREDICTION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    POOLED_START_FIELD_NUMBER: _ClassVar[int]
    choice: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    finish_reason: _sampling_pb2.FinishReason
    cached_tokens: int
    logprobs: _containers.RepeatedCompositeFieldContainer[_sampling_pb2.Logprobs]
    timings: _sampling_pb2.Timings
    tiles: _containers.RepeatedCompositeFieldContainer[_media_pb2.TileSources]
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int
    pooled: _media_pb2.Array
    pooled_start: int
    def __init__(self, choice: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., finish_reason: _Optional[_Union[_sampling_pb2.FinishReason, str]] = ..., cached_tokens: _Optional[int] = ..., logprobs: _Optional[_Iterable[_Union[_sampling_pb2.Logprobs, _Mapping]]] = ..., timings: _Optional[_Union[_sampling_pb2.Timings, _Mapping]] = ..., tiles: _Optional[_Iterable[_Union[_media_pb2.TileSources, _Mapping]]] = ..., accepted_prediction_tokens: _Optional[int] = ..., rejected_prediction_tokens: _Optional[int] = ..., pooled: _Optional[_Union[_media_pb2.Array, _Mapping]] = ..., pooled_start: _Optional[int] = ...) -> None: ...
