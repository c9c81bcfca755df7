"""The events that a client sends, and their parsing."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from foveal.errors import InvalidRequest
from foveal.records import Sampling
from foveal.services.gateway.dialects import Json, TokenCount
from foveal.services.gateway.dialects.objects import Object, not_served, or_string, parse
from foveal.services.gateway.inputs.bounds import is_slow_to_parse

MAX_SESSION_PARTS = 4096
_AUDIO_EVENTS = ("input_audio_buffer.", "output_audio_buffer.", "conversation.item.truncate", "transcription_session.")
_NO_AUDIO = "A session takes text and images, and answers in text."
_SAMPLING = {"temperature", "top_p", "top_k", "seed"}
_UNLIMITED = 2**31 - 1  # Stands for the protocol's "inf", since None is a field that was not given.

Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,64}$")]
Short = Annotated[str, Field(max_length=512)]
Share = Annotated[float, Field(ge=0, le=1)]


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _data_url(url: str) -> str:
    if url[:5].lower() != "data:":
        raise ValueError("a session fetches nothing, so send the image as a data: URL")
    return url


def _not_audio(part: Any) -> Any:
    if isinstance(part, dict) and (kind := part.get("type")) in ("input_audio", "output_audio", "audio"):
        raise InvalidRequest(f"The part {kind} is not supported. {_NO_AUDIO}", "item.content")
    return part


class TextContent(Object):
    type: Literal["input_text", "output_text", "text"]
    text: str


class ImageContent(Object):
    type: Literal["input_image"]
    image_url: Annotated[str, AfterValidator(_data_url)]
    detail: Literal["auto", "low", "high", "original"] = "auto"


class NewItem(Object):
    type: Literal["message"] = "message"
    id: Id = Field(default_factory=lambda: new_id("item"))
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextContent | ImageContent, Field(discriminator="type"), BeforeValidator(_not_audio)]],
        Field(min_length=1, max_length=MAX_SESSION_PARTS, fail_fast=True),
    ]

    @model_validator(mode="after")
    def _only_users_give_images(self) -> Self:
        if self.role != "user" and any(isinstance(part, ImageContent) for part in self.content):
            raise ValueError("only a user's item may have an image")
        return self


class ItemReference(Object):
    type: Literal["item_reference"]
    id: Id


class TokenLimits(Object):
    post_instructions: TokenCount | None = None


class Truncation(Object):
    type: Literal["auto", "disabled", "retention_ratio"] = "auto"
    retention_ratio: Share = 0.5
    token_limits: TokenLimits = TokenLimits()

    def echo(self) -> Json | str:
        if self.type != "retention_ratio":
            return self.type
        limits = {"post_instructions": self.token_limits.post_instructions}
        return {"type": self.type, "retention_ratio": self.retention_ratio, "token_limits": limits}


class Reasoning(Object):
    effort: Short | None = None


class AnswerOptions(Object):
    """What a session sets for all its answers, and a response may set for one."""

    instructions: str = ""
    max_output_tokens: TokenCount | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    reasoning: Reasoning = Reasoning()
    output_modalities: Annotated[list[str], Field(max_length=2)] = ["text"]
    tools: Annotated[Any, not_served("Use chat completions to call tools.")] = None
    prompt: Annotated[Any, not_served("The server stores no prompts: give instructions.")] = None

    @model_validator(mode="before")
    @classmethod
    def _inf_is_the_most_tokens(cls, given: Any) -> Any:
        is_inf = isinstance(given, dict) and given.get("max_output_tokens") == "inf"
        return given | {"max_output_tokens": _UNLIMITED} if is_inf else given

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if self.output_modalities != ["text"]:
            raise InvalidRequest(f'output_modalities must be ["text"], without audio. {_NO_AUDIO}', "output_modalities")
        Sampling(**self.sampling())
        return self

    @property
    def max_tokens(self) -> int | None:
        return None if self.max_output_tokens == _UNLIMITED else self.max_output_tokens

    def sampling(self) -> Json:
        return self.model_dump(include=_SAMPLING, exclude_none=True) | {"max_tokens": self.max_tokens}

    def template_variables(self) -> Json:
        return {"enable_thinking": effort != "none"} if (effort := self.reasoning.effort) else {}

    def updated(self, changes: "AnswerOptions") -> Self:
        """A copy with the fields that `changes` was given. Unknown fields are not kept, so they cannot pile up."""
        names = changes.model_fields_set & type(changes).model_fields.keys() & type(self).model_fields.keys()
        return self.model_copy(update={name: getattr(changes, name) for name in names})


class SessionOptions(AnswerOptions):
    type: Literal["realtime"] = "realtime"
    model: str = ""
    truncation: Annotated[Truncation, or_string(lambda kind: {"type": kind})] = Truncation()
    skip_frames: bool = True
    min_change: Share = 0

    def echo(self) -> Json:
        fields = {"type", "instructions", "output_modalities", "skip_frames", "min_change", *_SAMPLING}
        given = self.model_dump(include=fields, exclude_none=True)
        return given | {"max_output_tokens": self.max_tokens or "inf", "truncation": self.truncation.echo()}


def _typed(item: Any) -> Any:
    return {"type": "message"} | item if isinstance(item, dict) else item


class ResponseOptions(AnswerOptions):
    conversation: Literal["auto", "none"] = "auto"
    input: Annotated[
        list[Annotated[NewItem | ItemReference, Field(discriminator="type"), BeforeValidator(_typed)]] | None,
        Field(max_length=MAX_SESSION_PARTS),
    ] = None
    append_input: bool = False
    metadata: Annotated[dict[Short, Short] | None, Field(max_length=16)] = None


class ClientEvent(Object):
    """What every event has. It is parsed first, so that an error in the rest can name the event."""

    model_config = ConfigDict(extra="ignore")
    type: Short
    event_id: Short | None = None


class SessionUpdate(ClientEvent):
    session: SessionOptions


class ItemCreate(ClientEvent):
    item: NewItem
    previous_item_id: Id | None = None

    @property
    def is_frame(self) -> bool:
        content = self.item.content
        return len(content) == 1 and isinstance(content[0], ImageContent) and not self.previous_item_id


class ItemDelete(ClientEvent):
    item_id: Id


class ItemRetrieve(ClientEvent):
    item_id: Id


class ResponseCreate(ClientEvent):
    response: ResponseOptions = ResponseOptions()


class ResponseCancel(ClientEvent):
    response_id: Id | None = None


_EVENTS: dict[str, type[ClientEvent]] = {
    "session.update": SessionUpdate,
    "conversation.item.create": ItemCreate,
    "conversation.item.delete": ItemDelete,
    "conversation.item.retrieve": ItemRetrieve,
    "response.create": ResponseCreate,
    "response.cancel": ResponseCancel,
}


def parse_envelope(data: bytes, max_depth: int) -> ClientEvent:
    if is_slow_to_parse(data):
        raise InvalidRequest("The event has too many JSON values. Send its content as several items.")
    return parse(ClientEvent, data, max_depth)


def parse_event(name: str, data: bytes, max_depth: int) -> ClientEvent:
    if name.startswith(_AUDIO_EVENTS):
        raise InvalidRequest(f"The event {name} is for audio, which is not supported. {_NO_AUDIO}", "type")
    if name not in _EVENTS:
        raise InvalidRequest(f"The event {name!r} is not known. A session takes: {', '.join(_EVENTS)}.", "type")
    return parse(_EVENTS[name], data, max_depth)
