"""The reply in OpenAI's Responses format."""

import time
import uuid
from collections.abc import Callable, Iterator
from itertools import count

from foveal.errors import FovealError
from foveal.records import FinishReason
from foveal.services.gateway.dialects import Deltas, Json, ReserveBytes
from foveal.services.gateway.dialects.content_blocks import BlockReply, ContentBlock, Events
from foveal.services.gateway.dialects.openai.replies import logprobs_json
from foveal.services.gateway.http.json_pieces import JsonArray
from foveal.services.gateway.request import Delta, Usage

# For each kind of block, the prefix of its id and the name of its events.
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_UNFINISHED = (FinishReason.LENGTH, FinishReason.REPETITION)


class ResponsesReply(BlockReply):
    def __init__(
        self, echo: Json, deltas: Deltas, reserve: ReserveBytes, refusal: Callable[[FovealError], tuple[int, Json]]
    ) -> None:
        """`echo` has the request's fields that a response repeats."""
        super().__init__(deltas, reserve)
        self.key = uuid.uuid4().hex
        self.sequence_numbers = count()
        self.refusal = refusal
        self.result = {"id": f"resp_{self.key}", "object": "response", "created_at": int(time.time()), **echo}
        self.result |= {"status": "in_progress", "error": None, "incomplete_details": None, "output": [], "usage": None}
        self.logprobs = JsonArray()  # The logprobs of the tokens since the last text block ended.
        self.brief_logprobs = JsonArray()  # The same without each token's bytes, as events carry them.
        self.unsent_logprobs = JsonArray()  # The brief logprobs that no event has carried yet.

    def serialize(self, payload: Json) -> Iterator[bytes]:
        return super().serialize(payload | {"sequence_number": next(self.sequence_numbers)})

    def failure(self, error: FovealError) -> bytes:
        """The SDK's event type has the error's fields at the top level, but the SDK raises only if there is an `error`
        key.

        So the error event has both, and `response.failed` follows it.
        """
        body = self.refusal(error)[1]
        failed = self.result | {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        first = self.serialize(body["error"] | {"type": "error"} | body)
        return b"".join([*first, *self.serialize({"type": "response.failed", "response": failed})])

    def begin(self, first: Delta) -> Events:
        yield {"type": "response.created", "response": self.result}
        yield {"type": "response.in_progress", "response": self.result}

    def on_delta(self, delta: Delta) -> None:
        self.reserve(self.logprobs.extend(logprobs := logprobs_json(delta)))
        if self.is_streamed:
            self.reserve(self.brief_logprobs.extend(brief := _brief(logprobs)))
            self.unsent_logprobs.extend(brief)

    def open(self, block: ContentBlock) -> Events:
        item = self._item(block, "in_progress", [])
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._block_event(block, "content_part.added", part=_part(block, JsonArray()))

    def extend(self, block: ContentBlock, text: str) -> Events:
        payload = self._block_event(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text)
        if block.kind == "text":
            payload["logprobs"] = self.unsent_logprobs
            self.unsent_logprobs = JsonArray()
        yield payload

    def close(self, block: ContentBlock, last: Delta | None) -> Events:
        done = f"{_EVENT_NAMES[block.kind]}.done"
        parts = []
        if block.kind == "call":
            yield self._block_event(block, done, arguments=block.text)
        else:
            parts = [_part(block, self.logprobs)]
            more = {}
            if block.kind == "text":
                more = {"logprobs": self.brief_logprobs}
                self.logprobs = JsonArray()
                self.brief_logprobs = JsonArray()
                self.unsent_logprobs = JsonArray()
            yield self._block_event(block, done, text=block.text, **more)
            yield self._block_event(block, "content_part.done", part=parts[0])
        item = self._item(block, _status(last), parts)
        # Build a new dict, because events that have not been serialized yet refer to the old one.
        self.result = self.result | {"output": [*self.result["output"], item]}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def end(self, last: Delta) -> Events:
        status = _status(last)
        # The format has no reason for a loop, and more tokens would not end one.
        details = {"reason": "max_output_tokens"} if last.finish_reason is FinishReason.LENGTH else None
        self.result = self.result | {"status": status, "incomplete_details": details, "usage": _usage(last.usage)}
        yield {"type": f"response.{status}", "response": self.result}

    def _id(self, block: ContentBlock) -> str:
        return f"{_PREFIXES[block.kind]}_{self.key}{block.index}"

    def _block_event(self, block: ContentBlock, name: str, **fields: object) -> Json:
        location = {"item_id": self._id(block), "output_index": block.index}
        return {
            "type": f"response.{name}",
            **location,
            **({} if block.kind == "call" else {"content_index": 0}),
            **fields,
        }

    def _item(self, block: ContentBlock, status: str, parts: list[Json]) -> Json:
        head = {"id": self._id(block), "status": status}
        call = block.call
        if block.kind == "call":
            return {"type": "function_call", **head, "call_id": call.id, "name": call.name, "arguments": block.text}
        if block.kind == "reasoning":
            return {"type": "reasoning", **head, "summary": [], "content": parts}
        return {"type": "message", **head, "role": "assistant", "content": parts}


def _part(block: ContentBlock, logprobs: JsonArray) -> Json:
    part = {"type": _EVENT_NAMES[block.kind], "text": block.text}
    return {**part, "annotations": [], "logprobs": logprobs} if block.kind == "text" else part


def _brief(logprobs: list[Json]) -> list[Json]:
    """Events leave out each token's bytes."""
    return [
        {name: _brief(value) if name == "top_logprobs" else value for name, value in each.items() if name != "bytes"}
        for each in logprobs
    ]


def _status(last: Delta | None) -> str:
    return "incomplete" if last and last.finish_reason in _UNFINISHED else "completed"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
