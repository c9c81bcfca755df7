"""The reply and the errors in Anthropic's Messages format."""

import json
import uuid

from pydantic_core import from_json, to_json

from foveal.errors import FovealError
from foveal.records import FinishReason
from foveal.services.gateway.dialects import Body, Deltas, Json, ReserveBytes
from foveal.services.gateway.dialects.content_blocks import BlockReply, ContentBlock, Events
from foveal.services.gateway.dialects.conversation import renamed
from foveal.services.gateway.request import Delta, Usage

_NAMES = {"stop": "stop_sequences", "grammar": "output_config.format", "continue_final_message": "messages"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error", 504: "timeout_error"}


def refusal(error: FovealError) -> tuple[int, Json]:
    """The status and body of an error. Anthropic's errors have no `param`, so the message names the field."""
    status = Body.refusal(error)[0]
    error = renamed(error, _NAMES)
    kind = _ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
    message = error.message if (error.param or "") in error.message else f"{error.param}: {error.message}"
    # The SDK's tool runner asks for a thread by default. This code makes it send the whole conversation instead.
    more = {"details": {"error_code": "thread_unsupported_request"}} if error.param == "thread" else {}
    return status, {"type": "error", "error": {"type": kind, "message": message, **more}}


class MessagesReply(BlockReply):
    def __init__(
        self, model: str, deltas: Deltas, reserve: ReserveBytes, max_tokens: int, thinks: bool, eager: set[str]
    ) -> None:
        """Clients expect a tool call's input to be valid JSON, so it is sent whole. Only `eager` tools stream it."""
        super().__init__(deltas, reserve, shows_reasoning=thinks)
        self.max_tokens = max_tokens
        self.eager = eager
        self.result = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self.result |= {"content": [], "stop_reason": None, "stop_sequence": None}

    def failure(self, error: FovealError) -> bytes:
        return b"".join(self.serialize(refusal(error)[1]))

    def begin(self, first: Delta) -> Events:
        yield {"type": "message_start", "message": self.result | {"content": [], "usage": _usage(first.usage)}}

    def open(self, block: ContentBlock) -> Events:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def extend(self, block: ContentBlock, text: str) -> Events:
        if block.kind == "text":
            yield _delta(block, type="text_delta", text=text)
        elif block.kind == "reasoning":
            yield _delta(block, type="thinking_delta", thinking=text)
        elif block.call.name in self.eager:
            yield _delta(block, type="input_json_delta", partial_json=text)

    def close(self, block: ContentBlock, last: Delta | None) -> Events:
        self.result["content"].append(content := _content(block))
        if block.kind == "call" and block.call.name not in self.eager:
            yield _delta(block, type="input_json_delta", partial_json=json.dumps(content["input"], ensure_ascii=False))
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, last: Delta) -> Events:
        reason = self._reason(last)
        usage = _usage(last.usage)
        stop = {"stop_reason": reason, "stop_sequence": last.stop_string if reason == "stop_sequence" else None}
        self.result |= stop | {"usage": usage}
        yield {"type": "message_delta", "delta": stop, "usage": usage}
        yield {"type": "message_stop"}

    def _reason(self, last: Delta) -> str:
        if last.finish_reason is FinishReason.LENGTH:
            return "max_tokens" if last.usage.completion_tokens >= self.max_tokens else "model_context_window_exceeded"
        if last.finish_reason is FinishReason.REPETITION:  # The format has no other reason for an unfinished answer.
            return "max_tokens"
        if last.stop_string:  # It may have cut a call short.
            return "stop_sequence"
        return "tool_use" if last.finish_reason is FinishReason.TOOL_CALLS else "end_turn"


def _delta(block: ContentBlock, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: ContentBlock) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Json:
    """The format needs an object, even if the arguments were cut off or are not valid JSON."""
    try:
        value = from_json(to_json(from_json(arguments, allow_partial=True), inf_nan_mode="null"))
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _usage(usage: Usage) -> Json:
    """In Anthropic's format, `input_tokens` leaves out the cached tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
