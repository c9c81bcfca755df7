"""One connection to /v1/realtime: frames go up, and each answer is printed with its delay."""

import asyncio
import base64
import itertools
import json
import math
import sys
import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

from websockets.asyncio.client import ClientConnection

from foveal.cli.errors import CommandError
from foveal.cli.terminal import say, show
from foveal.cli.watch.source import Frame, FrameSource

Json = dict[str, Any]

_POLL_SECONDS = 0.02
_FRAME_SECONDS = 30  # The longest wait for the server to take in a frame, after which a newer one is sent anyway.
_PASSING_CODES = ("server_overloaded", "session_expired")


class WatchSession:
    """One frame is on its way at a time, so a slow server or link gets fewer frames, and never older ones."""

    def __init__(self, socket: ClientConnection, source: FrameSource, flags: Namespace) -> None:
        self._socket = socket
        self._source = source
        self._flags = flags
        self._numbers = itertools.count()
        self._sent: dict[str, Frame] = {}  # By item id: the frames that the server has not added or refused yet.
        self._held: dict[str, Frame] = {}  # The frames in the session, oldest first.
        self._pending = ""  # The id of the frame that is on its way.
        self._taken = asyncio.Event()  # Set once the server has prefilled, skipped or refused that frame.
        self._idle = asyncio.Event()  # Set while no question is open.
        self._idle.set()
        self._subject: Frame | None = None  # The newest frame that the running answer covers.
        self._has_news = False  # Whether a frame was added since the last answer began.
        self._in_line = False
        self._last_error = ""
        self.frames_read = 0
        self.ended_in_error = False

    async def run(self, settings: Json) -> None:
        """Returns when a recording has ended and been answered. Raises `ConnectionClosed` or `CommandError`."""
        await self._send("session.update", "settings", session=settings)
        tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._feed())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            next(task for task in tasks if task in done).result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._end_line(" …")

    async def _send(self, kind: str, event_id: str, **fields: Any) -> None:
        await self._socket.send(json.dumps({"type": kind, "event_id": event_id, **fields}))

    async def _feed(self) -> None:
        interval = 1 / self._flags.fps
        asked = -math.inf
        while not self._source.exhausted:
            began = time.monotonic()
            if frame := await asyncio.to_thread(self._source.newest):
                await self._add(frame)
            # Questions follow frames, so one is due at the frame that is nearest to its time.
            is_due = time.monotonic() - asked >= self._flags.every - interval / 2
            if self._has_news and self._idle.is_set() and is_due:
                asked = time.monotonic()
                await self._ask()
            await self._pause_until(began + (interval if frame else _POLL_SECONDS))
        await self._idle.wait()
        if self._has_news:
            await self._ask()
            await self._idle.wait()

    async def _pause_until(self, deadline: float) -> None:
        """A recording's end cuts the pause short, so that its last frame is fresh."""
        while self._source.playing and (left := deadline - time.monotonic()) > 0:  # noqa: ASYNC110 (a thread ends it)
            await asyncio.sleep(min(left, _POLL_SECONDS))

    async def _add(self, frame: Frame) -> None:
        self.frames_read += 1
        self._pending = name = f"frame_{next(self._numbers)}"
        self._sent[name] = frame
        self._taken.clear()
        url = "data:image/jpeg;base64," + base64.b64encode(frame.jpeg).decode()
        item = _message({"type": "input_image", "image_url": url, "detail": self._flags.detail})
        await self._send("conversation.item.create", name, item={"id": name, **item})
        with suppress(TimeoutError):
            async with asyncio.timeout(_FRAME_SECONDS):
                await self._taken.wait()
        # Old frames go in a group, since each deletion makes the server prefill the later ones again. They go only
        # now, because --min-change compares a new frame with the last one.
        if len(self._held) > self._flags.frames:
            for old in list(self._held)[: -(self._flags.frames // 2 + 1)]:
                await self._send("conversation.item.delete", "delete", item_id=old)

    async def _ask(self) -> None:
        """The question and its answer stay out of the session, so that no answer copies an earlier one."""
        self._idle.clear()
        self._has_news = False
        question = _message({"type": "input_text", "text": self._flags.question})
        response = {"conversation": "none", "append_input": True, "input": [question]}
        await self._send("response.create", "question", response=response)

    async def _receive(self) -> None:
        while True:
            message = await self._socket.recv()
            try:
                self._handle(json.loads(message))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise CommandError("The server sent an event that is not in Foveal's form. Check --url.") from None

    def _handle(self, event: Json) -> None:
        match event["type"]:
            case "conversation.item.added":
                if frame := self._sent.pop(event["item"]["id"], None):
                    self._held[event["item"]["id"]] = frame
                    self._has_news = True
            case "conversation.item.done":
                self._settle(event["item"]["id"])
            case "conversation.item.deleted":
                self._held.pop(event["item_id"], None)
                self._has_news &= bool(self._held)
                self._settle(event["item_id"])
            case "response.created":
                self._subject = next(reversed(self._held.values()), None)
                self._has_news = False
            case "response.output_text.delta":
                self._write(event["delta"])
            case "response.done":
                status = event["response"]["status"]
                if status != "failed":
                    self._begin_line()
                    self._last_error = ""
                    self.ended_in_error = False
                self._end_line("" if status == "completed" else " …")
                self._subject = None
                self._idle.set()
            case "error":
                self._handle_error(event["error"])

    def _settle(self, name: str) -> None:
        self._sent.pop(name, None)
        if name == self._pending:
            self._taken.set()

    def _handle_error(self, error: Json) -> None:
        cause = error.get("event_id") or ""
        if cause == "delete":  # Truncation removed the frame first.
            return
        if error["type"] == "invalid_request_error" and error.get("code") not in _PASSING_CODES:
            raise CommandError(str(error["message"]))  # Every later frame or question would be refused too.
        self.ended_in_error = True
        if error["message"] != self._last_error:
            self._last_error = error["message"]
            self._end_line(" …")
            say(self._last_error)
        self._settle(cause)
        if cause == "question" and self._subject is None:  # No response began, so none will end.
            self._idle.set()

    def _write(self, text: str) -> None:
        """An answer is one line, for the sake of `grep`."""
        if text := (text if self._in_line else text.lstrip()):
            self._begin_line()
            show(text.replace("\n", " "), sys.stdout)

    def _begin_line(self) -> None:
        if self._subject and not self._in_line:
            show(f"[{self._subject.label} +{time.monotonic() - self._subject.captured:.2f}s] ", sys.stdout)
        self._in_line = True

    def _end_line(self, ending: str) -> None:
        if self._in_line:
            self._in_line = False
            show(ending + "\n", sys.stdout)


def _message(part: Json) -> Json:
    return {"type": "message", "role": "user", "content": [part]}
