"""A conversation in OpenAI's form."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from foveal import records
from foveal.errors import InvalidRequest
from foveal.services.gateway.dialects import Body, Json, Sources
from foveal.services.gateway.dialects.objects import Object, or_string
from foveal.services.gateway.dialects.openai.parts import MediaPart, Part, TextPart
from foveal.services.gateway.inputs.screening import screen_chat
from foveal.services.gateway.request import check_parts

MAX_TOOLS = 512


def _as_json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# The arguments of an earlier tool call. A model may have written invalid JSON, and some clients send them parsed.
Arguments = Annotated[str, BeforeValidator(_as_json_text, json_schema_input_type=Any)]


class Function(Object):
    name: str
    arguments: Arguments = ""


class ToolCallParam(Object):
    id: str = ""
    function: Function


class MessageParam(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Part],
        Field(fail_fast=True),
        or_string(lambda text: [{"type": "text", "text": text}]),
    ] = []
    name: str = ""
    tool_call_id: str = ""
    tool_calls: Annotated[list[ToolCallParam], Field(max_length=128)] = []
    reasoning: str = ""
    reasoning_content: str = ""  # vLLM's older name for it.

    @field_validator("content", mode="before")
    @classmethod
    def _a_refusal_is_text(cls, content: Any) -> Any:
        def text(part: Any) -> Any:
            is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
            return {"type": "text", "text": part.get("refusal")} if is_refusal else part

        return [*map(text, content)] if isinstance(content, list) else content


class Conversation(Body):
    screen = staticmethod(screen_chat)
    messages: Annotated[list[MessageParam], Field(min_length=1, fail_fast=True)]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    mm_processor_kwargs: Annotated[dict[str, bool | int | float], Field(max_length=64)] = {}
    chat_template_kwargs: Annotated[Json, Field(max_length=64)] = {}
    reasoning_effort: str = ""
    include_reasoning: Literal[True] = True
    tools: Annotated[list[Json], Field(max_length=MAX_TOOLS)] = []

    @field_validator("messages", mode="before")
    @classmethod
    def _within_max_parts(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            contents = (message.get("content") for message in messages if isinstance(message, dict))
            check_parts(len(messages), (len(parts) for parts in contents if isinstance(parts, list)))
        return messages

    def chat(self) -> tuple[records.Chat, Sources]:
        sources: Sources = []
        messages = tuple(to_message(message, f"messages[{m}]", sources) for m, message in enumerate(self.messages))
        tools = tuple(json.dumps(tool, ensure_ascii=False) for tool in self.tools)
        flags = self.add_generation_prompt, self.continue_final_message
        thinks = {"enable_thinking": self.reasoning_effort != "none"} if self.reasoning_effort else {}
        return records.Chat(messages, *flags, tools, thinks | self.chat_template_kwargs), sources


def to_message(message: MessageParam, where: str, sources: Sources) -> records.Message:
    """Convert one message, and append its media items to `sources`."""
    if "content" not in message.model_fields_set and message.role != "assistant":
        raise InvalidRequest(f"{where}.content is required.", param=f"{where}.content")
    parts = to_parts(message.content, where, sources)
    role = "system" if message.role == "developer" else message.role
    calls = tuple(records.ToolCall(call.id, call.function.name, call.function.arguments) for call in message.tool_calls)
    reasoning = message.reasoning or message.reasoning_content
    return records.Message(role, parts, message.name, message.tool_call_id, calls, reasoning)


def to_parts(content: Sequence[TextPart | MediaPart], where: str, sources: Sources) -> tuple[records.Part, ...]:
    """Convert the `content` of the object at `where`, and append its media items to `sources`."""
    parts = []
    for p, part in enumerate(content):
        if isinstance(part, TextPart):
            parts.append(records.Part(part.text))
        else:
            parts.append(records.Part(media_index=len(sources)))
            media, source = part.item()
            sources.append((replace(media, origin=f"{where}.content[{p}]", uuid=part.uuid), source))
    return tuple(parts)
