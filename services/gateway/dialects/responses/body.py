"""The bodies of OpenAI's Responses format. The server stores nothing, so each body has the whole conversation."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from foveal import records
from foveal.errors import FovealError, InvalidRequest
from foveal.services.gateway.dialects import Body, Deltas, Json, ReserveBytes, Sources, TokenCount, reserve_unlimited
from foveal.services.gateway.dialects.conversation import (
    WITHIN_MAX_PARTS,
    ConversationBody,
    SampledBody,
    image,
    media_part,
    merged,
    pdf,
    renamed,
)
from foveal.services.gateway.dialects.objects import Object, not_served, or_string
from foveal.services.gateway.dialects.openai.bodies import ANY_OBJECT, Named
from foveal.services.gateway.dialects.openai.messages import MAX_TOOLS, Arguments
from foveal.services.gateway.dialects.openai.parts import InputAudio, as_data_url
from foveal.services.gateway.dialects.responses.reply import ResponsesReply
from foveal.services.gateway.http.json_pieces import EncodedJson, encode
from foveal.services.gateway.inputs.screening import screen_responses
from foveal.services.gateway.request import Request

_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "grammar": "text.format"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p", "tools"}
Stored = Annotated[Any, not_served("The server stores nothing: send the whole conversation as input.")]


class InputText(Object):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class Refusal(Object):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class InputImage(Object):
    type: Literal["input_image"]
    image_url: str = ""
    file_id: Annotated[Any, not_served("The server stores no files: give an image_url.")] = None
    detail: Literal["auto", "low", "high", "original"] = "auto"


class InputAudioContent(Object):
    """Audio, as a URL or as inline data. OpenAI's SDK has both forms."""

    type: Literal["input_audio"]
    audio_url: str = ""
    input_audio: InputAudio = InputAudio()
    file_id: Annotated[Any, not_served("The server stores no files: give an audio_url.")] = None


class InputFile(Object):
    """A PDF."""

    type: Literal["input_file"]
    file_id: Annotated[Any, not_served("The server stores no files: give the PDF as file_data or file_url.")] = None
    file_data: str = ""
    file_url: str = ""
    detail: Literal["auto", "low", "high", "original"] = "auto"


ContentPart = InputText | Refusal | InputImage | InputAudioContent | InputFile
Content = Annotated[
    list[Annotated[ContentPart, Field(discriminator="type")]],
    Field(fail_fast=True),
    or_string(lambda text: [{"type": "input_text", "text": text}]),
]


def _parts(content: Content, where: str, sources: Sources) -> tuple[records.Part, ...]:
    return tuple(_part(part, f"{where}[{p}]", sources) for p, part in enumerate(content))


def _part(part: ContentPart, where: str, sources: Sources) -> records.Part:
    if isinstance(part, InputImage):
        return image(part.image_url, where, sources, part.detail == "low")
    if isinstance(part, InputFile):
        if part.file_data and part.file_url:
            raise InvalidRequest(f"{where} has both file_data and file_url. Give one.", where)
        return pdf(part.file_url or as_data_url(part.file_data), where, sources, part.detail == "low")
    if isinstance(part, InputAudioContent):
        audio = records.Media(records.Modality.AUDIO, origin=where)
        return media_part(audio, part.audio_url or part.input_audio.url, sources)
    return records.Part(part.text)


class MessageItem(Object):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def message(self, where: str, sources: Sources) -> records.Message:
        role = "system" if self.role == "developer" else self.role
        return records.Message(role, _parts(self.content, f"{where}.content", sources))


class ReasoningItem(Object):
    type: Literal["reasoning"]
    content: Content = []

    def message(self, where: str, sources: Sources) -> records.Message:
        texts = (part.text for part in self.content if isinstance(part, InputText))
        return records.Message("assistant", (), reasoning="".join(texts))


class CallItem(Object):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments = ""

    def message(self, where: str, sources: Sources) -> records.Message:
        return records.Message("assistant", (), tool_calls=(records.ToolCall(self.call_id, self.name, self.arguments),))


class ResultItem(Object):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: Content

    def message(self, where: str, sources: Sources) -> records.Message:
        return records.Message("tool", _parts(self.output, f"{where}.output", sources), tool_call_id=self.call_id)


def _typed(item: Any) -> Any:
    """Fill in an item's `type`, which a message or a reference may leave out, and refuse references."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} and item.get("id") else "message")
    if kind == "item_reference":
        raise ValueError("the server stores nothing, so send the item itself and not its id")
    return item | {"type": kind}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type"), BeforeValidator(_typed)
]


class FunctionTool(Object):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ResponsesToolChoice(Object):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Named], Field(max_length=MAX_TOOLS)] = []

    def choice(self, parallel: bool) -> records.ToolChoice:
        if self.type == "function":
            return records.ToolChoice(True, (self.name,), parallel=False)
        if self.type != "allowed_tools":
            return records.ToolChoice(self.type == "required", (), parallel)
        if not self.tools:
            raise InvalidRequest("tool_choice.tools is required.", "tool_choice.tools")
        return records.ToolChoice(self.mode == "required", tuple(tool.name for tool in self.tools), parallel)

    def echo(self) -> Json | str:
        if self.type == "allowed_tools":
            tools = [{"type": "function", "name": tool.name} for tool in self.tools]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        return {"type": self.type, "name": self.name} if self.type == "function" else self.type


class TextFormat(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    schema_: Json | None = Field(default=None, alias="schema")

    def required_schema(self) -> Json | None:
        if self.type == "json_schema" and self.schema_ is None:
            raise InvalidRequest("text.format.schema is required.", "text.format.schema")
        return {"text": None, "json_object": ANY_OBJECT, "json_schema": self.schema_}[self.type]


class TextOptions(Object):
    format: TextFormat = TextFormat()


class ReasoningOptions(Object):
    effort: str = ""


class ResponsesPrompt(ConversationBody):
    """The fields that decide the prompt, which are all that /v1/responses/input_tokens takes."""

    screen = staticmethod(screen_responses)
    previous_response_id: Stored = None
    conversation: Stored = None
    prompt: Stored = None
    input: Annotated[
        list[Item],
        Field(fail_fast=True),
        WITHIN_MAX_PARTS,
        or_string(lambda text: [{"role": "user", "content": text}]),
    ]
    instructions: str | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[ResponsesToolChoice, or_string(lambda kind: {"type": kind})] = ResponsesToolChoice(
        type="auto"
    )
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()

    def requests(self) -> list[tuple[Request, Sources]]:
        sources: Sources = []
        messages = [records.Message("system", (records.Part(self.instructions),))] if self.instructions else []
        messages += merged((item.message(f"input[{i}]", sources) for i, item in enumerate(self.input)), ("assistant",))
        fields = {"name", "description", "parameters", "strict"}
        tools = [t.model_dump(include=fields, exclude_none=True) for t in self.tools if self.tool_choice.type != "none"]
        thinks = self.reasoning.effort != "none" if self.reasoning.effort else None
        choice = self.tool_choice.choice(self.parallel_tool_calls)
        return [(self.request(messages, tools, choice, thinks, continues=False), sources)]

    def counted(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    @staticmethod
    def refusal(error: FovealError) -> tuple[int, Json]:
        return Body.refusal(renamed(error, _NAMES))


class ResponsesBody(ResponsesPrompt, SampledBody):
    reply_fields = ("model", "stream", "echo")
    background: Annotated[Any, not_served("The server stores nothing: wait for the response, or stream it.")] = None
    max_output_tokens: TokenCount | None = None
    text: TextOptions = TextOptions()
    include: Annotated[list[str], Field(max_length=64)] = []
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    metadata: Annotated[dict[str, str], Field(max_length=64)] = {}

    def requests(self) -> list[tuple[Request, Sources]]:
        ((request, sources),) = super().requests()
        logprobs = self.top_logprobs if "message.output_text.logprobs" in self.include else None
        sampling = self.sampling(self.max_output_tokens, self.text.format.required_schema(), logprobs)
        return [(replace(request, sampling=sampling), sources)]

    def echoed(self) -> Json:
        return self.model_dump(include={*_ECHOED, "text", "tool_choice"})

    @cached_property
    def echo(self) -> dict[str, EncodedJson]:
        """The request's fields that a response repeats, serialized once since they may be large and recur."""
        text_format = self.text.format
        fields = {"type", "name", "schema_"} if text_format.type == "json_schema" else {"type"}
        # The round trip through JSON turns an infinity in a schema into null, since a reply cannot hold one.
        echo = json.loads(self.model_dump_json(include=_ECHOED))
        echo["text"] = {"format": json.loads(text_format.model_dump_json(include=fields, by_alias=True))}
        echo["tool_choice"] = self.tool_choice.echo()
        return {name: encode(value, ensure_ascii=True) for name, value in echo.items()}

    def reply(self, model: str, deltas: Deltas, reserve: ReserveBytes = reserve_unlimited) -> ResponsesReply:
        return ResponsesReply({**self.echo, "model": model}, deltas, reserve, self.refusal)
