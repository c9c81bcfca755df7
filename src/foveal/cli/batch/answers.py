"""Reads an output line: the answer's text in any wire format, and whether it is a good one."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from foveal.cli.batch.schemas import Json, Schema

Status = Literal["ok", "cut", "invalid", "failed", "pending"]

_MAX_ERROR_CHARS = 400
_LENGTH = "Cut short by max_tokens, or by the end of the context"
_REPETITION = "Cut short, because it kept repeating itself"
# OpenAI's finish reasons, and Anthropic's stop reasons.
_CUTS = {
    **dict.fromkeys(("length", "max_tokens", "model_context_window_exceeded"), _LENGTH),
    "repetition": _REPETITION,
    "content_filter": "Cut short by a content filter",
}


@dataclass(frozen=True, slots=True)
class Verdict:
    status: Status
    problem: str = ""


OK = Verdict("ok")
PENDING = Verdict("pending", "It has not run yet")


@dataclass(frozen=True, slots=True)
class _Choice:
    text: str
    reason: Any
    calls: Any = None  # Its tool calls, which no response format applies to.


def judge(line: Json, schema: Schema | None) -> Verdict:
    if line["error"] is not None:
        return Verdict("failed", line["error"]["message"][:_MAX_ERROR_CHARS])
    choices = _choices(line["response"]["body"])
    for choice in choices:
        if problem := _CUTS.get(str(choice.reason)):
            return Verdict("cut", problem)
    for choice in choices:
        if schema and not choice.calls and (misfit := schema.misfit(choice.text)):
            return Verdict("invalid", f"Does not fit the schema ({misfit})")
    return OK


def answer_text(line: Json) -> str:
    """The first choice's text, or else its tool calls. A route that generates nothing gives its whole reply."""
    if line["error"] is not None:
        return ""
    if not (choices := _choices(body := line["response"]["body"])):
        return json.dumps(body, ensure_ascii=False)
    first = choices[0]
    return first.text.strip() or (json.dumps(first.calls, ensure_ascii=False) if first.calls else "")


def _choices(body: Json) -> list[_Choice]:
    match body:
        case {"choices": list(choices)}:
            return [_openai_choice(choice) for choice in choices if isinstance(choice, dict)]
        case {"type": "message", "content": blocks}:
            return [_Choice(_text(blocks, "text"), body.get("stop_reason"), _of_type(blocks, "tool_use"))]
        case {"object": "response", "output": items}:
            text = "".join(_text(item.get("content"), "output_text") for item in _of_type(items, "message"))
            reason = None
            if body.get("status") == "incomplete":  # The format has details for a limit, but none for a loop.
                reason = "length" if body.get("incomplete_details") else "repetition"
            return [_Choice(text, reason, _of_type(items, "function_call"))]
    return []


def _openai_choice(choice: Json) -> _Choice:
    message = given if isinstance(given := choice.get("message"), dict) else {}
    text = message.get("content") or choice.get("text") or ""
    return _Choice(str(text), choice.get("finish_reason"), message.get("tool_calls"))


def _of_type(parts: Any, kind: str) -> list[Json]:
    listed = parts if isinstance(parts, list) else []
    return [part for part in listed if isinstance(part, dict) and part.get("type") == kind]


def _text(parts: Any, kind: str) -> str:
    return "".join(str(part.get("text", "")) for part in _of_type(parts, kind))
