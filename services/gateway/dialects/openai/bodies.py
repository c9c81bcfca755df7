"""The bodies of chat completions and completions, with the fields that vLLM adds."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from foveal.errors import InvalidRequest
from foveal.formats.grammar import one_of
from foveal.records import Chat, Grammar, ToolChoice
from foveal.services.gateway.dialects import (
    Deltas,
    GeneratingBody,
    Json,
    ReserveBytes,
    Sources,
    TokenCount,
    TokenId,
    reserve_unlimited,
)
from foveal.services.gateway.dialects.loops import LoopControls
from foveal.services.gateway.dialects.objects import Object, or_string
from foveal.services.gateway.dialects.openai.messages import MAX_TOOLS, Conversation
from foveal.services.gateway.dialects.openai.replies import ChatReply, CompletionReply, ReplyOptions
from foveal.services.gateway.inputs.screening import screen_completion
from foveal.services.gateway.request import MAX_PARTS, Request

_MOST_PROMPTS = 4096  # The highest value that --max-choices can have.
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("seed", "n", "min_tokens", "logit_bias"),
}
ANY_OBJECT = {"type": "object"}
Choices = Annotated[list[str], Field(min_length=1, max_length=10_000, fail_fast=True)]


class StreamOptions(Object):
    include_usage: bool = False


class NamedSchema(Object):
    schema_: Json = Field(ANY_OBJECT, alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def grammar(self) -> Grammar | None:
        if self.type == "json_schema" and not self.json_schema:
            raise InvalidRequest("response_format.json_schema is required.", "response_format.json_schema")
        schema = self.json_schema.schema_ if self.type == "json_schema" and self.json_schema else ANY_OBJECT
        return None if self.type == "text" else Grammar(json_schema=json.dumps(schema))


class StructuredOutputs(Object):
    json_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar_: str | None = Field(None, alias="grammar")
    structural_tag: None = None

    def grammar(self) -> Grammar | None:
        schema = ANY_OBJECT if self.json_object else self.json_
        given = [value for value in (schema, self.regex, self.choice, self.grammar_) if value is not None]
        if len(given) > 1:
            raise InvalidRequest("Give only one of json, regex, choice and grammar.", "structured_outputs")
        if self.choice or not given:
            return one_of(self.choice) if self.choice else None
        return Grammar(json.dumps(schema) if isinstance(schema, dict) else schema, self.regex, self.grammar_)


class PredictedText(Object):
    type: Literal["text"] = "text"
    text: str


class Prediction(Object):
    type: Literal["content"] = "content"
    content: Annotated[
        list[PredictedText], Field(max_length=MAX_PARTS, fail_fast=True), or_string(lambda text: [{"text": text}])
    ]


class SamplingBody(GeneratingBody, LoopControls):
    """The fields that chat completions and completions share."""

    reply_fields = ("model", "stream", "n", "logprobs", "include_usage", "return_token_ids", "return_details")
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    n: int = 1
    logit_bias: dict[int, float] | None = None
    min_tokens: int | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    stop: Annotated[list[str], Field(fail_fast=True), or_string(lambda stop: [stop])] = []
    stop_token_ids: Annotated[list[TokenId], Field(max_length=1024)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    prediction: Prediction | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str = ""
    return_token_ids: bool = False
    return_details: bool = False

    @model_validator(mode="before")
    @classmethod
    def _older_names(cls, given: Any) -> Any:
        """Accept vLLM's older fields: guided_json for structured_outputs.json, and so on."""
        if isinstance(given, dict) and not given.get("structured_outputs"):
            kinds = ("json", "regex", "choice", "grammar")
            if guided := {kind: value for kind in kinds if (value := given.get(f"guided_{kind}")) is not None}:
                return given | {"structured_outputs": guided}
        return given

    def request(self, prompt: Chat | str | tuple[int, ...], logprobs: int | None) -> Request:
        forms = {"response_format": self.response_format, "structured_outputs": self.structured_outputs}
        grammars = {name: grammar for name, form in forms.items() if form and (grammar := form.grammar())}
        if len(grammars) > 1:
            raise InvalidRequest("Give response_format or structured_outputs, and not both.", "structured_outputs")
        field, grammar = grammars.popitem() if grammars else ("", None)
        sampling = {name: getattr(self, name) for name in _SAMPLING} | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "stop_token_ids": (*self.stop_token_ids,),
            "logprobs": logprobs,
            "grammar": grammar,
        }
        return Request(
            prompt,
            sampling={name: value for name, value in sampling.items() if value is not None} | self.loop_sampling(),
            stop=(*self.stop,),
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
            grammar_field=field,
            prediction="".join(part.text for part in self.prediction.content) if self.prediction else "",
            keeps_stop=self.include_stop_str_in_output,
        )

    @cached_property
    def include_usage(self) -> bool:
        return self.stream_options.include_usage

    def reply_options(self, logprobs: bool) -> ReplyOptions:
        return ReplyOptions(self.n, self.include_usage, logprobs, self.return_token_ids, self.return_details)


class Named(Object):
    name: str


class NamedTool(Object):
    function: Named


class AllowedTools(Object):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], Field(min_length=1, max_length=MAX_TOOLS)]


class ChatToolChoice(Object):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Named | None = None
    allowed_tools: AllowedTools | None = None

    def choice(self, parallel: bool) -> ToolChoice:
        if self.type == "function" and self.function:
            return ToolChoice(True, (self.function.name,), parallel=False)
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            return ToolChoice(allowed.mode == "required", tuple(t.function.name for t in allowed.tools), parallel)
        if self.type in ("function", "allowed_tools"):
            raise InvalidRequest(f"tool_choice.{self.type} is required.", f"tool_choice.{self.type}")
        return ToolChoice(self.type == "required", (), parallel)


class ChatBody(Conversation, SamplingBody):
    add_special_tokens: Literal[False] = False
    tool_choice: Annotated[ChatToolChoice, or_string(lambda kind: {"type": kind})] = ChatToolChoice(type="auto")
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0

    def requests(self) -> list[tuple[Request, Sources]]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        chat, sources = self.chat()
        chat = replace(chat, tools=()) if self.tool_choice.type == "none" else chat
        request = replace(
            self.request(chat, self.top_logprobs if self.logprobs else None),
            processor_options=dict(self.mm_processor_kwargs),
            tool_choice=self.tool_choice.choice(self.parallel_tool_calls),
        )
        return [(request, sources)]

    def reply(self, model: str, deltas: Deltas, reserve: ReserveBytes = reserve_unlimited) -> ChatReply:
        return ChatReply(self.reply_options(self.logprobs), model, deltas, reserve)


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
    return prompt if is_batch else [prompt]


OnePrompt = Annotated[
    Annotated[str, Tag("text")] | Annotated[list[TokenId], Field(min_length=1, fail_fast=True), Tag("ids")],
    Discriminator(lambda prompt: "ids" if isinstance(prompt, list) else "text"),
]


class CompletionBody(SamplingBody):
    screen = staticmethod(screen_completion)
    logprob_bytes = 20
    prompt: Annotated[
        list[OnePrompt],
        Field(min_length=1, max_length=_MOST_PROMPTS),
        BeforeValidator(_as_batch, json_schema_input_type=OnePrompt | list[OnePrompt]),
    ]
    max_tokens: TokenCount | None = 16
    add_special_tokens: bool = True
    logprobs: int | None = None

    def requests(self) -> list[tuple[Request, Sources]]:
        request = replace(self.request("", self.logprobs), add_special_tokens=self.add_special_tokens)
        if len(self.prompt) > 1:  # One text cannot predict them all, and each prompt's call would hold a copy of it.
            request = replace(request, prediction="")
        return [(replace(request, prompt=each if isinstance(each, str) else (*each,)), []) for each in self.prompt]

    def reply(self, model: str, deltas: Deltas, reserve: ReserveBytes = reserve_unlimited) -> CompletionReply:
        return CompletionReply(self.reply_options(self.logprobs is not None), model, deltas, reserve)
