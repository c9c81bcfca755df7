"""The events that the server sends: their queue, errors, and the events of one response."""

import asyncio
import io

from foveal.errors import FovealError
from foveal.records import FinishReason
from foveal.services.gateway.dialects import Body, Json
from foveal.services.gateway.dialects.realtime.client_events import AnswerOptions, ResponseOptions, new_id
from foveal.services.gateway.dialects.realtime.items import TURN_TOKENS, HeldItem
from foveal.services.gateway.request import Delta


class Outbox(asyncio.Queue[Json]):
    """Events that wait for the socket. Adding one never blocks, so whatever can add many awaits `join` in between."""

    def emit(self, name: str, **fields: object) -> None:
        self.put_nowait({"type": name, "event_id": new_id("event"), **fields})

    def refuse(self, error: FovealError, event_id: str | None, code: str | None = None) -> None:
        described = error_json(error)
        self.emit("error", error=described | {"code": code or described["code"], "event_id": event_id})


def error_json(error: FovealError) -> Json:
    described: Json = Body.refusal(error)[1]["error"]
    return described


class ResponseEvents:
    """Writes one response's events, and fills in the item that holds its answer."""

    def __init__(self, outbox: Outbox, options: AnswerOptions, given: ResponseOptions) -> None:
        self.id = new_id("resp")
        self.item = HeldItem(new_id("item"), "assistant", status="in_progress")
        self._outbox = outbox
        self._fields = {
            "id": self.id,
            "object": "realtime.response",
            "output_modalities": ["text"],
            "max_output_tokens": options.max_tokens or "inf",
            "metadata": given.metadata,
        }
        self._output = {"response_id": self.id, "output_index": 0}
        self._part = self._output | {"item_id": self.item.id, "content_index": 0}
        self._text = io.StringIO()
        self._last: Delta | None = None
        self._is_open = False
        outbox.emit("response.created", response=self._fields | {"status": "in_progress", "output": []})

    def open_item(self) -> None:
        self._is_open = True
        self._outbox.emit("response.output_item.added", **self._output, item=self.item.json())

    def open_text(self) -> None:
        self._outbox.emit("response.content_part.added", **self._part, part={"type": "text", "text": ""})

    def add(self, delta: Delta) -> None:
        self._last = delta
        if delta.text:
            self._text.write(delta.text)
            self._outbox.emit("response.output_text.delta", **self._part, delta=delta.text)

    def close_item(self) -> None:
        if not self._is_open:
            return
        text = self._text.getvalue()
        usage = self._last and self._last.usage
        # An answer that broke off before its first word must not put an empty turn in later prompts.
        self.item.content = (text,) if text or self._finish_reason else ()
        self.item.tokens = TURN_TOKENS + (usage.completion_tokens - usage.reasoning_tokens if usage else 0)
        self.item.status = "completed" if self._finish_reason is FinishReason.STOP else "incomplete"
        self._outbox.emit("response.output_text.done", **self._part, text=text)
        self._outbox.emit("response.content_part.done", **self._part, part={"type": "text", "text": text})
        self._outbox.emit("response.output_item.done", **self._output, item=self.item.json())

    def end(self, error: FovealError | None) -> None:
        details: Json = {"type": "completed"}
        if error:
            details = {"type": "failed", "error": error_json(error)}
        elif self._finish_reason is None:
            details = {"type": "cancelled", "reason": "client_cancelled"}
        elif self._finish_reason is not FinishReason.STOP:
            details = {"type": "incomplete", "reason": "max_output_tokens"}
        output = [self.item.json()] if self._is_open else []
        outcome = {"status": details["type"], "status_details": details, "output": output, "usage": self._usage()}
        self._outbox.emit("response.done", response=self._fields | outcome)

    @property
    def _finish_reason(self) -> FinishReason | None:
        return self._last.finish_reason if self._last else None

    def _usage(self) -> Json | None:
        if not self._last:
            return None
        usage = self._last.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "input_token_details": {"cached_tokens": usage.cached_tokens},
            "output_token_details": {"text_tokens": usage.completion_tokens},
        }
