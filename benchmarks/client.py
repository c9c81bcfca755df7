"""A streaming chat client on bare asyncio streams, since it runs on the cores that the server needs."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

HOST = "127.0.0.1"
TOO_SLOW = "over "  # The prefix of a failure's reason when a request ran out of time.
Part = str | dict[str, Any]  # Text, or an image's `image_url`.


class Failed(Exception):
    """A workload gave no figure. The message goes in the table's cell."""


@dataclass(slots=True)
class Reply:
    start: float = 0.0
    end: float = 0.0
    # When each chunk of text arrived. A chunk can hold several tokens.
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Of the prompt's.
    tokens: int = 0
    accepted_tokens: int = 0  # Of those, the ones that a prediction gave.
    token_ids: list[int] = field(default_factory=list)  # Only with `return_token_ids`.

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.start


@dataclass(frozen=True, slots=True)
class Client:
    port: int
    model: str
    limit: float  # The timeout of one request, in seconds.
    endless: dict[str, Any]  # The request fields that make this server ignore EOS.
    replies: list[Reply] = field(default_factory=list)  # Each one that was finished.

    async def ask(
        self,
        *parts: Part,
        tokens: int,
        endless: bool = True,
        reply: Reply | None = None,
        fields: dict[str, Any] | None = None,
    ) -> Reply:
        """One greedy answer. Pass `reply` to watch it arrive, and `fields` to add to the request."""
        reply = reply or Reply()
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image_url", "image_url": part}
            for part in parts
        ]
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": content}],
            "max_tokens": tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **(self.endless if endless else {}),
            **(fields or {}),
        }
        try:
            async with asyncio.timeout(self.limit):
                await self._post(json.dumps(body).encode(), reply)
        except TimeoutError:
            raise Failed(f"{TOO_SLOW}{self.limit:g} s") from None
        except (OSError, EOFError, ValueError) as error:
            raise Failed(f"broken reply ({type(error).__name__})") from None
        if not reply.arrivals or not reply.tokens:
            raise Failed("no text, or no count of tokens")
        self.replies.append(reply)
        return reply

    async def _post(self, body: bytes, reply: Reply) -> None:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}:{self.port}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        reader, writer = await asyncio.open_connection(HOST, self.port)
        try:
            reply.start = time.perf_counter()
            writer.write(head.encode() + body)
            if (status := int((await reader.readuntil(b"\r\n\r\n")).split()[1])) != 200:
                raise Failed(f"HTTP {status}")
            async for event in _events(reader):
                if error := event.get("error"):
                    raise Failed(str(error)[:80])
                if usage := event.get("usage"):
                    reply.prompt_tokens, reply.tokens = usage["prompt_tokens"], usage["completion_tokens"]
                    reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
                    details = usage.get("completion_tokens_details") or {}
                    reply.accepted_tokens = details.get("accepted_prediction_tokens") or 0
                for choice in event.get("choices") or ():
                    reply.token_ids += choice.get("token_ids") or ()
                    if piece := choice["delta"].get("content"):
                        reply.arrivals.append(time.perf_counter())
                        reply.text += piece
            reply.end = time.perf_counter()
        finally:
            writer.close()


async def _events(reader: asyncio.StreamReader) -> AsyncIterator[dict[str, Any]]:
    """The server-sent events in a chunked body."""
    rest = b""
    while size := int(await reader.readline(), 16):
        *lines, rest = (rest + (await reader.readexactly(size + 2))[:size]).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])
