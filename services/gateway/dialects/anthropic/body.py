"""The bodies of Anthropic's Messages format."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from foveal import records
from foveal.errors import FovealError, InvalidRequest
from foveal.services.gateway.dialects import Deltas, Json, ReserveBytes, Sources, TokenCount, reserve_unlimited
from foveal.services.gateway.dialects.anthropic.reply import MessagesReply, refusal
from foveal.services.gateway.dialects.conversation import (
    WITHIN_MAX_PARTS,
    ConversationBody,
    SampledBody,
    image,
    merged,
    pdf,
)
from foveal.services.gateway.dialects.objects import Object, not_served, or_string
from foveal.services.gateway.dialects.openai.messages import MAX_TOOLS, Arguments
from foveal.services.gateway.inputs.screening import screen_anthropic
from foveal.services.gateway.request import MAX_PARTS, Request

_as_blocks = or_string(lambda text: [{"type": "text", "text": text}] if text else [])
_BY_TYPE = Field(discriminator="type")
_FAIL_FAST = Field(fail_fast=True)
Hosted = Annotated[Any, not_served("The server runs no tools: give your own, and answer their calls.")]


class TextBlock(Object):
    type: Literal["text"]
    text: str

    def parts(self, where: str, sources: Sources) -> tuple[records.Part, ...]:
        return (records.Part(self.text),)


class FileSource(Object):
    file_id: Annotated[Any, not_served("The server stores no files: give the file in base64, or its URL.")] = None
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""

    def as_url(self) -> str:
        return self.url if self.type == "url" else self.data and f"data:;base64,{self.data}"


class ImageBlock(Object):
    type: Literal["image"]
    source: FileSource

    def parts(self, where: str, sources: Sources) -> tuple[records.Part, ...]:
        return (image(self.source.as_url(), where, sources),)


class Citations(Object):
    enabled: Annotated[bool, not_served("Ask for quotations in a message.")] = False


class DocumentBlock(Object):
    """A PDF. The model reads its title and its context before its pages."""

    type: Literal["document"]
    source: FileSource
    title: str = ""
    context: str = ""
    citations: Citations = Citations()

    @field_validator("source", mode="before")
    @classmethod
    def _is_a_file(cls, source: Any) -> Any:
        if isinstance(source, dict) and source.get("type") in ("text", "content"):
            raise ValueError("a document must be a PDF, so send this one's content as text and image blocks")
        return source

    def parts(self, where: str, sources: Sources) -> tuple[records.Part, ...]:
        notes = (records.Part(f"{text}\n") for text in (self.title, self.context) if text)
        return *notes, pdf(self.source.as_url(), where, sources)


InputBlock = TextBlock | ImageBlock | DocumentBlock


class ThinkingBlock(Object):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Object):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Arguments = "{}"


class ToolResultBlock(Object):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[InputBlock, _BY_TYPE]], _FAIL_FAST, _as_blocks] = []
    is_error: bool = False

    def message(self, where: str, sources: Sources) -> records.Message:
        parts = [p for b, block in enumerate(self.content) for p in block.parts(f"{where}.content[{b}]", sources)]
        if self.is_error:  # Chat templates have no error flag, so the text says it.
            text = parts.pop(0).text if parts and parts[0].media_index is None else ""
            parts.insert(0, records.Part(f"Error: {text}"))
        return records.Message("tool", tuple(parts), tool_call_id=self.tool_use_id)


AnyBlock = Annotated[InputBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, _BY_TYPE]


class AnthropicMessage(Object):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[AnyBlock], _FAIL_FAST, _as_blocks]

    def messages(self, where: str, sources: Sources) -> Iterator[records.Message]:
        """One message for each content block. `merged` joins them afterwards."""
        # Keep an empty user message, or the assistant's message before it would be taken for a prefill.
        if self.role == "user" and not self.content:
            yield records.Message("user", ())
        for b, block in enumerate(self.content):
            here = f"{where}.content[{b}]"
            if isinstance(block, InputBlock):
                yield records.Message(self.role, block.parts(here, sources))
            elif self.role != (role := "user" if isinstance(block, ToolResultBlock) else "assistant"):
                raise InvalidRequest(f"A {block.type} block belongs in a message of the {role}.", here)
            elif isinstance(block, ToolResultBlock):
                yield block.message(here, sources)
            elif isinstance(block, ThinkingBlock):
                yield records.Message(role, (), reasoning=block.thinking)
            else:
                call = records.ToolCall(block.id, block.name, block.input)
                yield records.Message(role, (), tool_calls=(call,))


class CustomTool(Object):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    parameters: Json = Field(alias="input_schema")
    strict: bool | None = None
    eager_input_streaming: bool = False


class AnthropicToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> records.ToolChoice:
        if self.type == "tool":
            return records.ToolChoice(True, (self.name,), parallel=False)
        return records.ToolChoice(self.type == "any", (), not self.disable_parallel_tool_use)


class ThinkingOptions(Object):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"


class OutputFormat(Object):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Object):
    format: OutputFormat | None = None


class MessagesPrompt(ConversationBody):
    """The fields that decide the prompt, which are all that /v1/messages/count_tokens takes."""

    screen = staticmethod(screen_anthropic)
    system: Annotated[list[TextBlock], Field(max_length=MAX_PARTS, fail_fast=True), _as_blocks] = []
    messages: Annotated[list[AnthropicMessage], Field(min_length=1, fail_fast=True), WITHIN_MAX_PARTS]
    tools: Annotated[list[CustomTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    mcp_servers: Hosted = None
    container: Hosted = None
    thread: Annotated[Any, not_served("The server stores nothing: send the whole conversation as messages.")] = None
    compaction: Annotated[Any, not_served("Ask for a summary in a message.")] = None

    def requests(self) -> list[tuple[Request, Sources]]:
        sources: Sources = []
        blocks = [records.Message("system", (records.Part(block.text),)) for block in self.system]
        blocks += (each for m, turn in enumerate(self.messages) for each in turn.messages(f"messages[{m}]", sources))
        messages = merged(blocks, ("system", "user", "assistant"))
        if messages[-1:] == [records.Message("assistant", (records.Part(""),))]:
            messages.pop()
        prefills = any(last.role == "assistant" and last.parts and not last.tool_calls for last in messages[-1:])
        fields = {"name", "description", "parameters", "strict"}
        tools = [t.model_dump(include=fields, exclude_none=True) for t in self.tools if self.tool_choice.type != "none"]
        thinks = self.thinking.type != "disabled"
        return [(self.request(messages, tools, self.tool_choice.choice(), thinks, prefills), sources)]

    @staticmethod
    def refusal(error: FovealError) -> tuple[int, Json]:
        return refusal(error)


class MessagesBody(MessagesPrompt, SampledBody):
    reply_fields = ("model", "stream", "max_tokens", "thinks", "eager_tools")
    max_tokens: TokenCount
    stop_sequences: Annotated[list[str], _FAIL_FAST] = []
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The older name of output_config.format.

    def requests(self) -> list[tuple[Request, Sources]]:
        ((request, sources),) = super().requests()
        output_format = self.output_config.format or self.output_format
        if output_format and isinstance(request.prompt, records.Chat) and request.prompt.continue_final_message:
            raise InvalidRequest("A format covers a whole answer, so the assistant's cannot be begun.", "grammar")
        sampling = self.sampling(self.max_tokens, output_format.schema_ if output_format else None)
        # This format requires max_tokens, so clients often send a value meant for a far longer context.
        return [(replace(request, sampling=sampling, stop=(*self.stop_sequences,), fit_max_tokens=True), sources)]

    @cached_property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    @cached_property
    def eager_tools(self) -> set[str]:
        return {tool.name for tool in self.tools if tool.eager_input_streaming}

    def reply(self, model: str, deltas: Deltas, reserve: ReserveBytes = reserve_unlimited) -> MessagesReply:
        return MessagesReply(model, deltas, reserve, self.max_tokens, self.thinks, self.eager_tools)
