"""A client of /v1/realtime, and frames for it."""

import json
import time
from collections.abc import Iterator
from typing import Any

from websockets.sync.client import ClientConnection

from benchmarks.client import Failed
from benchmarks.workloads import inline, new_picture

_FRAME = (512, 384)


def new_frame() -> str:
    """A data URL. No cache has seen its pixels."""
    return str(inline(new_picture().resize(_FRAME))["url"])


class Session:
    def __init__(self, socket: ClientConnection, limit: float) -> None:
        self._socket, self._limit = socket, limit
        self.truncated = 0  # How many items the server has dropped.

    def add(self, frame: str) -> None:
        item = _message({"type": "input_image", "image_url": frame, "detail": "low"})
        self._socket.send(json.dumps({"type": "conversation.item.create", "item": item}))

    def prefilled(self, frames: Iterator[str]) -> Iterator[None]:
        """Yield as each frame is prefilled. One more is always waiting, so the server never idles and skips none."""
        self.add(next(frames))
        for frame in frames:
            self.add(frame)
            self._wait_for("conversation.item.done")
            yield
        self._wait_for("conversation.item.done")
        yield

    def first_token(self, question: str) -> float:
        """The question and its answer stay out of the session."""
        response = {"conversation": "none", "append_input": True, "temperature": 0, "max_output_tokens": 4}
        response["input"] = [_message({"type": "input_text", "text": question})]
        start = time.perf_counter()
        self._socket.send(json.dumps({"type": "response.create", "response": response}))
        self._wait_for("response.output_text.delta")
        seconds = time.perf_counter() - start
        self._wait_for("response.done")
        return seconds

    def _wait_for(self, kind: str) -> None:
        while (event := json.loads(self._socket.recv(self._limit)))["type"] != kind:
            if event["type"] == "error" or event.get("reason") not in (None, "truncated"):
                raise Failed(str(event)[:200])
            self.truncated += event["type"] == "conversation.item.deleted"


def _message(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "message", "role": "user", "content": [part]}
