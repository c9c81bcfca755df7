"""What the bodies of the Responses and Messages formats have in common."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from foveal.errors import FovealError
from foveal.records import Chat, Grammar, Media, Message, Modality, Part, ToolChoice
from foveal.services.gateway.dialects import Body, GeneratingBody, Json, Sources
from foveal.services.gateway.dialects.loops import LoopControls
from foveal.services.gateway.request import Request, check_parts


class ConversationBody(Body):
    """The base of a body that holds a conversation. The fields declared here are vLLM's extensions."""

    cache_salt: str = ""
    mm_processor_kwargs: Annotated[dict[str, bool | int | float], Field(max_length=64)] = {}
    chat_template_kwargs: Annotated[Json, Field(max_length=64)] = {}

    def request(
        self, messages: list[Message], tools: list[Json], choice: ToolChoice, thinks: bool | None, continues: bool
    ) -> Request:
        """`tools` are functions in the form of chat completions, so that every wire format makes the same prompt."""
        written = tuple(json.dumps({"type": "function", "function": tool}, ensure_ascii=False) for tool in tools)
        variables = ({} if thinks is None else {"enable_thinking": thinks}) | self.chat_template_kwargs
        chat = Chat(tuple(messages), not continues, continues, written, variables)
        options = dict(self.mm_processor_kwargs)
        return Request(chat, cache_salt=self.cache_salt, processor_options=options, tool_choice=choice)

    def counted(self, tokens: int) -> Json:
        """The reply of the route that counts input tokens."""
        return {"input_tokens": tokens}


class SampledBody(GeneratingBody, LoopControls):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None

    def sampling(self, max_tokens: int | None, schema: Json | None, logprobs: int | None = None) -> Json:
        given = self.model_dump(include={"temperature", "top_p", "top_k", "seed"})
        grammar = None if schema is None else Grammar(json_schema=json.dumps(schema))
        given |= {"max_tokens": max_tokens, "grammar": grammar, "logprobs": logprobs}
        return {name: value for name, value in given.items() if value is not None} | self.loop_sampling()


def image(url: str, where: str, sources: Sources, low_detail: bool = False) -> Part:
    return media_part(Media(Modality.IMAGE, low_detail=low_detail, origin=where), url, sources)


def pdf(url: str, where: str, sources: Sources, low_detail: bool = False) -> Part:
    return media_part(Media(Modality.IMAGE, low_detail=low_detail, origin=where, is_pdf=True), url, sources)


def media_part(media: Media, url: str, sources: Sources) -> Part:
    """Append the item to `sources`, and return the message part that refers to it."""
    if not url:
        raise media.refuse("has no data, and no URL.")
    sources.append((media, url))
    return Part(media_index=len(sources) - 1)


def merged(messages: Iterable[Message], roles: tuple[str, ...]) -> list[Message]:
    """Merge consecutive messages that have the same role, if it is one of `roles`."""
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        if role in roles:
            run = list(group)
            parts = (p for each in run for p in each.parts)
            calls = (c for each in run for c in each.tool_calls)
            reasoning = "\n\n".join(each.reasoning for each in run if each.reasoning)
            turns.append(Message(role, tuple(parts), tool_calls=tuple(calls), reasoning=reasoning))
        else:
            turns += group
    return turns


def renamed(error: FovealError, names: Mapping[str, str]) -> FovealError:
    """Errors name fields as chat completions do. Return the error with the name that the client's format uses."""
    if not (name := names.get(error.param or "")):
        return error
    # In an error's message these two are ordinary words, and are left as they are.
    is_prose = error.param in ("messages", "grammar")
    return type(error)(error.message if is_prose else re.sub(rf"\b{error.param}\b", name, error.message), name)


def _nested_parts(item: Any) -> list[Any]:
    parts = (item.get("content") or item.get("output")) if isinstance(item, dict) else None
    return parts if isinstance(parts, list) else []


def _within_max_parts(items: Any) -> Any:
    if isinstance(items, list):
        check_parts(len(items), (1 + len(_nested_parts(part)) for item in items for part in _nested_parts(item)))
    return items


WITHIN_MAX_PARTS = BeforeValidator(_within_max_parts)
