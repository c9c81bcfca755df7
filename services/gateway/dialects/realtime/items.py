"""The items that a session holds, and the choice of those to drop when it is full."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from foveal.errors import InvalidRequest
from foveal.records import Chat, Media, Message, Part
from foveal.services.gateway.dialects import Json
from foveal.services.gateway.dialects.conversation import merged
from foveal.services.gateway.dialects.realtime.client_events import MAX_SESSION_PARTS
from foveal.services.gateway.inputs.intake import size_of

# A text may begin a turn of the chat and so end another. This covers the template's tokens for both.
TURN_TOKENS = 12


class Amounts(NamedTuple):
    """An amount of each thing that can fill a session."""

    tokens: float
    images: float
    bytes: float
    parts: float

    def passed(self, limits: "Amounts") -> list[str]:
        """The names of the limits that these amounts are over."""
        return [name for name, own, most in zip(self._fields, self, limits, strict=True) if own > most]

    def without(self, other: "Amounts") -> "Amounts":
        return Amounts(*(own - less for own, less in zip(self, other, strict=True)))


_LIMIT_NAMES = {
    "tokens": "--max-model-len, or truncation.token_limits",
    "images": "--limit-mm-per-prompt",
    "bytes": "--max-session-mb",
    "parts": f"at most {MAX_SESSION_PARTS} in a session",
}


@dataclass(eq=False, slots=True)
class HeldItem:
    id: str
    role: str
    content: tuple[str | Media, ...] = ()  # An answer has none until it ends.
    tokens: int = 0
    status: str = "completed"
    is_pinned: bool = False  # A system item that was added at the start, and not one that truncation left there.
    thumbnail: bytes = field(default=b"", repr=False)

    @property
    def media(self) -> list[Media]:
        return [part for part in self.content if isinstance(part, Media)]

    @property
    def amounts(self) -> Amounts:
        size = sum(size_of(part) if isinstance(part, Media) else sys.getsizeof(part) for part in self.content)
        return Amounts(self.tokens, len(self.media), size + len(self.thumbnail), max(len(self.content), 1))

    def json(self) -> Json:
        """The item in a server's event, which leaves out its images' data."""
        text_type = "output_text" if self.role == "assistant" else "input_text"
        content = [
            {"type": text_type, "text": part}
            if isinstance(part, str)
            else {"type": "input_image", "detail": "low" if part.low_detail else "auto"}
            for part in self.content
        ]
        head = {"id": self.id, "object": "realtime.item", "type": "message"}
        return head | {"status": self.status, "role": self.role, "content": content}


def chat_of(instructions: str, items: Iterable[HeldItem]) -> tuple[Chat, tuple[Media, ...]]:
    """The items as a chat. Neighbours with one role are one message, since many templates need roles to alternate."""
    messages = [Message("system", (Part(instructions),))] if instructions else []
    media: list[Media] = []
    for item in items:
        parts = []
        for part in item.content:
            if isinstance(part, Media):
                parts.append(Part(media_index=len(media)))
                media.append(part)
            else:
                parts.append(Part(part))
        if parts:
            messages.append(Message(item.role, tuple(parts)))
    return Chat(tuple(merged(messages, ("system", "user", "assistant")))), tuple(media)


def total(items: Iterable[HeldItem]) -> Amounts:
    return Amounts(*map(sum, zip((0, 0, 0, 0), *(item.amounts for item in items), strict=True)))


def overflow(items: Sequence[HeldItem], limits: Amounts, ratio: float | None, new: HeldItem | None) -> list[HeldItem]:
    """The oldest items, whose drop leaves `ratio` of each limit that is passed. None for `ratio` forbids any drop.

    Pinned items stay, and so does `new`. So do the newest image and the user's newest item if they fit,
    since the next answer is about them.
    """
    left = total(items)
    if not (passed := left.passed(limits)):
        return []
    if ratio is None:
        raise _full("The session is full, and truncation is disabled. Delete some items", passed[0], limits)
    pinned = {item for item in items if item.is_pinned or item is new}
    if too_large := total(pinned).passed(limits):
        raise _full("The item does not fit beside the session's instructions. Send less", too_large[0], limits)
    newest = {*[item for item in items if item.media][-1:], *[item for item in items if item.role == "user"][-1:]}
    target = limits._replace(**{name: ratio * getattr(limits, name) for name in passed})
    dropped: list[HeldItem] = []
    for spared, goal in ((pinned | newest, target), (pinned, limits)):
        gone = set(dropped)
        has_question = False
        for item in items:
            if item in spared:
                has_question |= item.role == "user"
            elif item in gone:
                continue
            # An answer goes with its question, since many templates refuse a chat that begins with the assistant.
            elif left.passed(goal) or (item.role == "assistant" and not has_question):
                dropped.append(item)
                left = left.without(item.amounts)
            else:
                break
    return dropped


def _full(problem: str, limit: str, limits: Amounts) -> InvalidRequest:
    return InvalidRequest(
        f"{problem}: there is room for {max(int(getattr(limits, limit)), 0)} {limit} ({_LIMIT_NAMES[limit]}).", "item"
    )
