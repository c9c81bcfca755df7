"""/v1/embeddings in OpenAI's form with vLLM's extensions, and vLLM's /pooling."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pybase64
from pydantic import Discriminator, Field, Tag
from pydantic_core import to_json

from foveal.errors import InvalidRequest
from foveal.records import Chat
from foveal.resources.cancellation import raise_if_cancelled
from foveal.services.gateway.dialects import Json
from foveal.services.gateway.dialects.objects import LIST, MESSAGES, not_served
from foveal.services.gateway.dialects.search.body import SearchBody, SearchJob, usage
from foveal.services.gateway.dialects.search.inputs import (
    Inputs,
    MessagesForm,
    ObjectForm,
    TextForm,
    TokensForm,
    each_input,
    form_of,
)
from foveal.services.gateway.http.json_pieces import EncodedJson, encode, regrouped
from foveal.services.gateway.model_kinds import Task
from foveal.services.gateway.pooling_request import Pooled, Results, Role
from foveal.services.gateway.request import MAX_INPUTS

_NUMBER_BYTES = {"float": 24, "base64": 6}  # The most that one number takes in a reply.
_BASE64_AT_ONCE = 3 * 2**14  # Numbers. A multiple of three, so that only the last piece has padding.
_ROLES: dict[str | None, Role] = {
    None: "input",
    "query": "query",
    "search_query": "query",
    "document": "document",
    "search_document": "document",
    "passage": "document",
}


def _messages_form(value: Any) -> str:
    return LIST if isinstance(value, list) and value and isinstance(value[0], list) else MESSAGES


_BY_FORM = Discriminator(
    form_of,
    custom_error_type="input_form",
    custom_error_message="An input is a string, token ids, messages, or an object with text, image or content",
)
_Batch = Annotated[
    list[Annotated[TextForm | TokensForm | MessagesForm | ObjectForm, _BY_FORM]],
    Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
    Tag(LIST),
]
_Conversations = Annotated[list[MessagesForm], Field(max_length=MAX_INPUTS, fail_fast=True), Tag(LIST)]


class EmbeddingsBody(SearchBody):
    reply_fields: ClassVar[tuple[str, ...]] = (
        *("model", "job", "input_type", "encoding_format", "embed_dtype", "endianness"),
    )
    id_prefix: ClassVar[str] = "embd"
    input: Annotated[TextForm | TokensForm | MessagesForm | ObjectForm | _Batch, _BY_FORM] | None = None
    messages: Annotated[MessagesForm | _Conversations, Discriminator(_messages_form)] | None = None
    input_type: Literal["query", "search_query", "document", "search_document", "passage"] | None = None
    dimensions: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    task: Annotated[Any, not_served("Set input_type to query or document, or use /pooling.")] = None  # Jina's.

    @property
    def needs(self) -> Task:
        return "embed"

    @property
    def role(self) -> Role:
        return _ROLES[self.input_type]

    @property
    def number_bytes(self) -> int:
        return _NUMBER_BYTES[self.encoding_format]

    def translate(self) -> SearchJob:
        if (self.input is None) == (self.messages is None):
            raise InvalidRequest("Give either input or messages.", "input")
        given = each_input(self.messages, "messages") if self.input is None else each_input(self.input, "input")
        chat = Chat((), self.add_generation_prompt, self.continue_final_message, (), self.chat_template_kwargs)
        inputs = Inputs.read(given, chat)
        request = self.request(not self.input_type and any(isinstance(each.prompt, Chat) for each in inputs.items))
        params = replace(request.params, dimensions=self.dimensions)
        retrieval = replace(request.retrieval, add_special_tokens=self.add_special_tokens)
        return SearchJob(replace(request, params=params, retrieval=retrieval), inputs)

    def reply(self, model: str, results: Results[Pooled], every_token: bool) -> Json:
        """Numbers are written a few thousand at a time, so that a thread that runs this shares the GIL."""
        items = [self.item(index, each.values, every_token) for index, each in enumerate(results.items)]
        name = f"{self.id_prefix}-{secrets.token_hex(16)}"
        head = {"id": name, "object": "list", "created": int(time.time()), "model": model}
        return head | {"data": encode(items), "usage": usage(results)}

    def item(self, index: int, values: np.ndarray, every_token: bool) -> Json:
        return {"index": index, "object": "embedding", "embedding": self.written(values[0])}

    def written(self, values: np.ndarray) -> EncodedJson:
        if self.encoding_format == "float":
            return EncodedJson(regrouped(_as_lists(values)))
        dtype = np.dtype(self.embed_dtype).newbyteorder(">" if self.endianness == "big" else "<")
        return EncodedJson(_as_base64(values.ravel(), dtype))


class PoolingBody(EmbeddingsBody):
    reply_fields = (*EmbeddingsBody.reply_fields, "task")
    id_prefix = "pooling"
    task: Literal["embed", "token_embed"] | None = None

    @property
    def needs(self) -> Task:
        return "embed" if self.task == "embed" else "pool"

    def translate(self) -> SearchJob:
        job = super().translate()
        params = replace(job.request.params, every_token=self.task == "token_embed")
        return replace(job, request=replace(job.request, params=params))

    def item(self, index: int, values: np.ndarray, every_token: bool) -> Json:
        values = values if every_token else values[0]
        return {"index": index, "object": "pooling", "shape": values.shape, "data": self.written(values)}


def _as_lists(values: np.ndarray) -> Iterator[bytes]:
    raise_if_cancelled()
    if values.ndim == 1:
        yield to_json(values.tolist())
        return
    yield b"["
    for index, row in enumerate(values):
        yield b"," if index else b""
        yield from _as_lists(row)
    yield b"]"


def _as_base64(values: np.ndarray, dtype: np.dtype[Any]) -> Iterator[bytes]:
    yield b'"'
    for start in range(0, len(values), _BASE64_AT_ONCE):
        raise_if_cancelled()
        yield pybase64.b64encode(values[start : start + _BASE64_AT_ONCE].astype(dtype).tobytes())
    yield b'"'
