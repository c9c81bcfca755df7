"""Live sessions beside other clients: each key's share, and their traces."""

import json
import os
from contextlib import ExitStack

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from support.collector import Collector
from support.gateway import Gateway
from support.realtime import frame, live, text
from support.stack import Stack
from support.watching import PARENT, new_trace


def test_a_key_holds_at_most_its_share_of_the_sessions_and_its_backlog_delays_no_other(tiny_stack):
    with Gateway(tiny_stack, "--api-key", "first", "second", "--max-sessions", 4) as gateway, ExitStack() as opened:
        busy, *_ = (opened.enter_context(live(gateway, "first", skip_frames=False)) for _ in range(3))
        with pytest.raises(InvalidStatus, match="429"):
            opened.enter_context(live(gateway, "first"))
        other = opened.enter_context(live(gateway, "second"))
        before = tiny_stack.counters("encoder")["tiles_encoded"]
        encoder = tiny_stack.children()["encoder"]
        encoder.suspend()
        try:
            for seed in range(100):
                busy.send(frame(1000 + seed))
            busy.wait_until_read()
            other.send(frame(1100))
            other.until("conversation.item.added")
        finally:
            encoder.resume()
        other.until("conversation.item.done")
        assert tiny_stack.counters("encoder")["tiles_encoded"] - before < 50


def test_a_frame_and_an_answer_continue_the_handshakes_trace(tiny_vlm):
    trace, headers = new_trace()
    item = {"type": "message", "role": "user", "content": [frame(), text("A confidential question")]}
    with Collector() as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoints["grpc"], "OTEL_BSP_SCHEDULE_DELAY": "20"}
        with (
            Stack(tiny_vlm.folder, env=os.environ | env) as stack,
            connect(stack.url.replace("http", "ws", 1) + "/realtime", additional_headers=headers) as socket,
        ):
            socket.send(json.dumps({"type": "conversation.item.create", "item": item}))
            socket.send(json.dumps({"type": "response.create", "response": {"max_output_tokens": 2}}))
            while json.loads(socket.recv(120))["type"] != "response.done":
                pass
            for route in ("/v1/realtime:item", "/v1/realtime:response"):
                assert collector.span(trace, "gateway", route).parent == PARENT
            collector.span(trace, "encoder", "foveal.v1.EncoderService/Encode")
            collector.span(trace, "llm", "foveal.v1.LlmService/Generate")
            assert b"confidential" not in collector.bytes
