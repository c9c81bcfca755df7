"""Streams through the `Sender`. test_batch.py covers its window and its retries of whole replies."""

import json
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from foveal.cli.sender import Job, Sender, ServerFailure
from foveal.cli.server import Refused, ServerClient

ONE = 'data: {"text": "a\u2028b"}\n\n'.encode()
DONE = b"data: [DONE]\n\n"


async def streamed(server, read):
    sender = Sender(ServerClient(server.url.removesuffix("/v1")), concurrency=4, wait=5)
    results = []

    async def run():
        results.append(await sender.stream("/v1/chat/completions", b"{}", read))

    await sender.run(iter([Job(2, run)]))
    return results[0]


async def texts(events):
    return [event["text"] async for event in events]


async def test_a_stream_that_breaks_is_read_again_from_its_start(scripted):
    error = f"data: {json.dumps({'error': {'message': 'Lost.'}})}\n\n".encode()
    replies = iter([(429, {}), (200, ONE), (200, ONE + error), (200, ONE + ONE + DONE)])
    scripted.answer = lambda _: next(replies)
    assert await streamed(scripted, texts) == ["a\u2028b"] * 2


@pytest.mark.parametrize(("status", "error", "tries"), [(400, Refused, 1), (500, Refused, 3), (503, ServerFailure, 3)])
async def test_a_requests_own_error_is_told_from_the_servers(scripted, status, error, tries):
    scripted.answer = lambda _: (status, {"error": {"message": "Oh."}})
    with pytest.raises(error, match=r"Oh\."):
        await streamed(scripted, texts)
    assert len(scripted.bodies) == tries


async def test_a_reader_that_returns_early_hangs_up_at_once(scripted):
    hung_up = threading.Event()

    class Endless(BaseHTTPRequestHandler):
        def do_POST(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" + ONE)
            self.rfile.read()  # It returns when the client closes the connection.
            hung_up.set()

    async def first(events):
        return await anext(events)

    scripted.RequestHandlerClass = Endless
    assert await streamed(scripted, first) == {"text": "a\u2028b"}
    assert hung_up.wait(10)
