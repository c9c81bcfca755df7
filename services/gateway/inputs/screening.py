"""Refusing a prompt that cannot fit the context from a count of its parts, before any costly work on them.

Validating and converting a body takes ten times as long as parsing its JSON, so each wire format has a function here
that looks at the plain JSON first. It ignores whatever is malformed, which validation reports. A child process runs
these before its other imports, so this module must stay quick to import.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from foveal.checkpoint.context import check_context
from foveal.errors import ContextTooLong, InvalidRequest
from foveal.services.gateway.request import check_inputs, check_parts


@dataclass(frozen=True, slots=True)
class PromptLimits:
    tokens: int  # A prompt must have fewer.
    longest_token: int  # In characters.


Screen = Callable[[dict[str, Any], PromptLimits], None]


def screen_json(screen: Screen, limits: PromptLimits, data: bytes) -> None:
    try:
        body = from_json(data, cache_strings=False)
    except ValueError:
        return
    if isinstance(body, dict):
        screen(body, limits)


def screen_chat(body: dict[str, Any], limits: PromptLimits) -> None:
    if not (messages := _conversation(body.get("messages"))):  # /tokenize may have a plain prompt instead.
        return
    calls = sum(len(_list(message.get("tool_calls"))) for message in messages if message.get("role") == "assistant")
    _check_chat(max(len(messages), calls), body, limits)


def screen_responses(body: dict[str, Any], limits: PromptLimits) -> None:
    messages = (item for item in _conversation(body.get("input")) if item.get("type") in (None, "message"))
    _check_chat(_turns(messages), body, limits)


def screen_anthropic(body: dict[str, Any], limits: PromptLimits) -> None:
    messages = (message for message in _conversation(body.get("messages")) if message.get("content"))
    _check_chat(_turns(messages) - 1, body, limits)  # The last is dropped if it is an empty prefill.


def screen_completion(body: dict[str, Any], limits: PromptLimits) -> None:
    given = _list(body.get("prompt"))
    prompts = [given] if given and isinstance(given[0], int) else given
    for index, prompt in enumerate(prompts):
        try:
            check_context(len(_list(prompt)), None, limits.tokens)
        except ContextTooLong as error:
            error.param = f"prompt[{index}]" if len(prompts) > 1 else None
            raise


def screen_search(body: dict[str, Any], limits: PromptLimits) -> None:
    """An input may be longer than the context, since the request may ask to cut it."""
    for name in ("input", "documents", "queries", "items", "data_1", "data_2", "text_1", "text_2"):
        if (given := _list(body.get(name))) and not isinstance(given[0], int):
            check_inputs(len(given), name)
    check_parts(len(_list(body.get("messages"))), ())


def screen_detokenize(body: dict[str, Any], limits: PromptLimits) -> None:
    check_detokenized(len(_list(body.get("tokens"))), limits.tokens)


def check_detokenized(tokens: int, most: int) -> None:
    if tokens > most:
        raise InvalidRequest(f"There are more than {most} tokens.", "tokens")


def variable_characters(variables: Any, enough: int) -> int:
    """At most the length of a template's variables as text. Counting may stop at `enough`."""
    total = 0
    stack = [variables]
    while stack and total < enough:
        if isinstance(item := stack.pop(), str):
            total += len(item)
        elif isinstance(item, dict | list):
            total += 3 * len(item)  # At least a character, a comma and a space for each.
            if total < enough:
                stack += item.values() if isinstance(item, dict) else item
    return total


def _check_chat(pieces: int, body: dict[str, Any], limits: PromptLimits) -> None:
    """Each of a chat's `pieces` takes at least one token."""
    characters = variable_characters(body.get("chat_template_kwargs"), limits.tokens * limits.longest_token)
    check_context(max(pieces, characters // limits.longest_token), None, limits.tokens, exact=False)


def _conversation(value: Any) -> list[dict[str, Any]]:
    check_parts(len(_list(value)), ())
    return [item for item in _list(value) if isinstance(item, dict)]


def _turns(messages: Iterable[dict[str, Any]]) -> int:
    """The messages that are left if neighbours with the same role are merged."""
    return sum(1 for _ in groupby(message.get("role") for message in messages))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
