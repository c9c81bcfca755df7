"""Driving the playground in Chromium, and a scripted API for answers that no model gives on demand."""

import asyncio
import json
import socket
import threading

import uvicorn
from fastapi import FastAPI, Request
from playwright.sync_api import expect
from starlette.responses import Response, StreamingResponse

from foveal.services.gateway.http.playground import add_playground

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;"
TIMINGS = {"render": 0.004, "queue": 0, "encode": 3, "prefill": 0.5, "decode": 1.5}
USAGE = {"prompt_tokens": 1200, "completion_tokens": 31, "prompt_tokens_details": {"cached_tokens": 16}}
HOLD = object()  # In a reply, it pauses the stream until `Script.resume` is set.
PHONE = {"width": 375, "height": 812}


class Script:
    """The page under a prefix, beside an API that sends `replies` in turn. A reply is a Response or a stream's data."""

    def __init__(self):
        self.cards = [card(), card(MARKUP)]
        self.replies = []
        self.bodies = []
        self.held = 0
        self.resume = threading.Event()
        app, outer = FastAPI(), FastAPI()
        add_playground(app)
        app.get("/v1/models")(self.models)
        app.post("/v1/chat/completions")(self.chat)
        outer.mount("/behind/a/proxy", app)
        listener = socket.create_server(("127.0.0.1", 0))
        self.root = f"http://127.0.0.1:{listener.getsockname()[1]}/behind/a/proxy/"
        config = uvicorn.Config(outer, log_config=None, loop="asyncio", ws="none", timeout_graceful_shutdown=1)
        self.server = uvicorn.Server(config)
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()

    def close(self):
        self.server.should_exit = True
        self.thread.join()

    async def models(self):
        return {"data": self.cards}

    async def chat(self, request: Request):
        self.bodies.append(await request.json())
        reply = self.replies.pop(0)
        if isinstance(reply, Response):
            return reply
        return StreamingResponse(self.stream(reply), media_type="text/event-stream")

    async def stream(self, reply):
        for data in reply:
            if data is HOLD:
                self.held += 1
                try:
                    while not self.resume.is_set():  # noqa: ASYNC110 (another thread sets it)
                        await asyncio.sleep(0.01)
                    self.resume.clear()
                finally:
                    self.held -= 1
                continue
            event = f"data: {data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)}\n\n".encode()
            cut = event.find("猫".encode()) + 1 or 10  # A network may cut a line, or a character, anywhere.
            yield event[:cut]
            await asyncio.sleep(0.01)
            yield event[cut:]


def delta(**fields):
    return {"choices": [{"delta": fields, "finish_reason": None}]}


def ending(*media):
    last = {"delta": {}, "finish_reason": "stop", "details": {"timings": TIMINGS, "media": media}}
    return [{"choices": [last]}, {"choices": [], "usage": USAGE}, "[DONE]"]


def item(part=0, **fields):
    size = {"width": 200, "height": 100}
    whole = {"origin": f"messages[0].content[{part}]", "modality": "image", "tokens": 64, **size, "resized": size}
    uncut = {"cropped": None, "rows": 0, "columns": 0, "first_cell": 0, "encoded_tiles": [0], "cached_tiles": []}
    return whole | uncut | fields


def pick(page, name, data, kind="image/png"):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})


def send(page, text):
    """The body that the page sends."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as request:
        page.keyboard.press("Enter")
    return request.value.post_data_json


def ask(page, text):
    body = send(page, text)
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_visible()
    return body


def last(page, selector):
    return page.locator("article").last.locator(selector)


def tiles(page, figure=-1):
    return last(page, "figure").nth(figure).locator(".tiles .cell").all_text_contents()


def card(name="base", do_sample=False, modalities=("image", "video", "audio")):
    return {"id": name, "do_sample": do_sample, "modalities": modalities}


def attached(page):
    return page.locator("#attachments .name")
