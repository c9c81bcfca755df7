"""Live sessions, through the `openai` client and a whole stack."""

import json
import re
import signal
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import httpx
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from foveal.services.gateway.auth import is_allowed_origin
from support.conformance import BUILDERS
from support.gateway import Gateway
from support.gemma4 import EXPERTS, tiny_gemma4
from support.images import noise, saved
from support.qwen import tiny_qwen
from support.realtime import frame, live, text
from support.relay import Relay
from support.scraping import Scrape
from support.stack import Stack
from support.waiting import eventually

KEY = "se/same="
QUESTION = text("What is happening?")


@pytest.fixture(scope="module")
def strict(tiny_stack):
    limits = "--max-sessions", 2, "--max-session-mb", 1, "--limit-mm-per-prompt", '{"image": 6}'
    access = "--api-key", KEY, "--allowed-origins", "https://app.example", "--log-level", "debug"
    with Gateway(tiny_stack, *limits, *access) as gateway:
        yield gateway
        assert not re.search(f"{KEY}|se%2Fsame|Traceback", gateway.stderr)


@pytest.fixture
def gateway(strict):
    yield strict
    eventually(lambda: Scrape(strict)("foveal_sessions") == Scrape(strict)("foveal_requests_in_progress") == 0)


@contextmanager
def frozen(stack, role):
    process = stack.children()[role]
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def handshake(server, query="", **options):
    """The status that a WebSocket's handshake gets."""
    try:
        with connect(server.url.replace("http", "ws", 1) + "/realtime" + query, **options) as socket:
            assert json.loads(socket.recv(30))["type"] == "session.created"
            assert socket.subprotocol == ("realtime" if "subprotocols" in options else None)
            return 101
    except InvalidStatus as refusal:
        response = refusal.response
    assert json.loads(response.body)["error"]["message"]
    return response.status_code


def test_answers_are_those_of_chat_on_the_items_held(tiny_stack):
    with live(tiny_stack, instructions="Be brief.") as session:
        names = [session.add(frame(seed)) for seed in range(4)]
        session.add(QUESTION)
        first = session.check_answer(tiny_stack, "Be brief.")
        deltas = [event.delta for event in session.events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == first.output[0].content[0].text
        assert (first.status, first.status_details.reason) == ("incomplete", "max_output_tokens")
        session.connection.conversation.item.delete(item_id=names[1])
        early = session.add(frame(8), previous_item_id=names[0])
        session.add(frame(9), text("And now?"))
        session.check_answer(tiny_stack, "Be brief.")
        assert session.held[:3] == [names[0], early, names[2]]
        assert session.dropped == {names[1]: "requested"}


def test_frames_are_encoded_and_prefilled_before_the_question(tiny_stack):
    with live(tiny_stack) as session:
        for seed in range(100, 112):
            session.add(frame(seed))
        question = {"type": "message", "role": "user", "content": [QUESTION]}
        with frozen(tiny_stack, "encoder"):
            response = session.respond(conversation="none", append_input=True, input=[question], metadata={"a": "b"})
        assert response.usage.input_tokens > 12 * 16
        assert response.metadata == {"a": "b"}
        assert len(session.held) == 12
        assert response.usage.input_tokens - response.usage.input_token_details.cached_tokens < 32
        session.add(QUESTION)
        assert session.check_answer(tiny_stack).output[0].content == response.output[0].content


def test_input_replaces_the_items_for_one_response(tiny_stack):
    with live(tiny_stack) as session:
        names = [session.add(frame(1)), session.add(frame(2)), session.add(QUESTION)]
        references = [{"type": "item_reference", "id": name} for name in names[1:]]
        response = session.respond(conversation="none", input=references)
        chat = tiny_stack.chat(session.messages(names[1:]), max_tokens=8)
        assert response.output[0].content[0].text == chat.choices[0].message.content
        assert session.held == names


def test_a_full_session_drops_its_oldest_items_in_groups(tiny_stack):
    truncation = {"type": "retention_ratio", "retention_ratio": 0.5, "token_limits": {"post_instructions": 200}}
    with live(tiny_stack, instructions="Watch.", truncation=truncation) as session:
        rule = session.add(text("Never guess."), role="system")
        sizes = []
        names = []
        for seed in range(24):
            names.append(session.add(frame(seed)))
            sizes.append(len(session.held))
        assert session.held == [rule, *names[-len(session.held) + 1 :]]
        assert set(session.dropped.values()) == {"truncated"}
        falls = [before - after for before, after in pairwise(sizes) if after <= before]
        assert 2 <= len(falls) <= 4
        assert min(falls) >= 3
        session.update(instructions="")
        session.add(QUESTION)
        assert session.check_answer(tiny_stack).usage.input_tokens < 220


def test_system_items_that_truncation_leaves_at_the_start_do_not_pile_up(tiny_stack):
    truncation = {"type": "retention_ratio", "retention_ratio": 1, "token_limits": {"post_instructions": 220}}
    with live(tiny_stack, truncation=truncation) as session:
        rule = session.add(text("Never guess."), role="system")
        names = []
        for second in range(14):
            names += [session.add(text(" word" * 60)), session.add(text(f"Second {second}."), role="system")]
        assert session.held == [rule, *names[-len(session.held) + 1 :]]


def test_a_session_outlasts_the_context(tiny_stack):
    with live(tiny_stack) as session:
        names = [session.send(text(" word" * 1000)) for _ in range(9)]
        session.add(QUESTION)
        assert [*session.dropped] == names[:5]
        session.send(text(" word" * 7500))
        assert "does not fit" in session.until("error").error.message
        assert len(session.held) == 5


def test_images_and_bytes_stay_within_their_limits(gateway, tiny_stack):
    with live(gateway, KEY) as session:
        for seed in range(14):
            session.add(frame(seed))
            assert len(session.held) <= 6
        session.check_answer(tiny_stack)
        for seed in range(7):
            session.add(frame(image=noise(300, 300, seed)))  # Four of these pass 1 MiB.
        assert len(session.held) <= 3
        assert Scrape(gateway)("foveal_session_items_dropped_total", reason="truncated") == len(session.dropped)


def test_without_truncation_a_full_session_refuses_items(gateway):
    with live(gateway, KEY, truncation="disabled") as session:
        names = [session.add(frame(seed)) for seed in range(6)]
        session.send(frame(6), event_id="seventh")
        error = session.until("error").error
        assert "--limit-mm-per-prompt" in error.message
        assert error.event_id == "seventh"
        assert session.held == names
        session.connection.conversation.item.delete(item_id=names[0])
        session.add(frame(6))


@pytest.mark.parametrize("skips", [True, False])
def test_waiting_frames_give_way_to_the_newest(tiny_stack, skips):
    with live(tiny_stack, skip_frames=skips) as session:
        with frozen(tiny_stack, "encoder"):
            names = [session.send(frame(500 + 10 * skips + seed)) for seed in range(5)]
            question = session.send(QUESTION)
            late = session.send(frame(5))
            session.connection.response.cancel()  # Its error shows that the server has read all the above.
            assert session.until("error").error.code == "response_cancel_not_active"
        session.check_answer(tiny_stack)
        assert session.dropped == (dict.fromkeys(names[1:4], "skipped") if skips else {})
        assert session.held[-4:-1] == [names[4], question, late]


def test_the_tower_takes_one_frame_ahead_of_the_llm_and_no_more(tiny_stack):
    def encoded():
        return tiny_stack.counters("encoder")["tiles_encoded"]

    with live(tiny_stack) as session:
        session.add(frame(600))
        before = encoded()
        with frozen(tiny_stack, "llm"):
            names = []
            for count in (1, 2):
                names.append(session.send(frame(600 + count)))
                eventually(lambda count=count: encoded() == before + count)
            names += [session.send(frame(seed)) for seed in range(603, 607)]
            session.wait_until_read()
        done = [session.until("conversation.item.done").item.id for _ in range(3)]
        assert done == [*names[:2], names[-1]]
        assert session.dropped == dict.fromkeys(names[2:-1], "skipped")
        assert encoded() == before + 3


@pytest.mark.parametrize("limit", [("--max-concurrent-requests", 1), ("--limit-mm-per-prompt", '{"image": 1}')])
def test_a_frame_waits_for_the_one_before_it_rather_than_pass_a_limit(tiny_stack, limit):
    with Gateway(tiny_stack, *limit) as gateway, live(gateway, skip_frames=False) as session:
        names = [session.send(frame(620 + 10 * len(limit[0]) + seed)) for seed in range(6)]
        assert [session.until("conversation.item.done").item.id for _ in names] == names


def test_a_frame_that_fails_does_not_fail_the_one_behind_it(tiny_stack):
    with live(tiny_stack, skip_frames=False) as session:
        with frozen(tiny_stack, "llm"):
            cut = session.send(frame(image=saved(noise(64, 64, 610))[:2000]))
            good = session.send(frame(611))
            while session.until("conversation.item.added").item.id != good:
                pass
        assert session.until("error").error.code == "invalid_media"
        assert session.until("conversation.item.done").item.id == good
        assert (session.held, session.dropped) == ([good], {cut: "failed"})
        session.check_answer(tiny_stack)


@pytest.mark.parametrize("cancels_first", [True, False])
def test_asking_again_at_each_frame_builds_no_backlog(tiny_stack, cancels_first):
    with live(tiny_stack) as session:
        with frozen(tiny_stack, "encoder"):
            names = [session.send(frame(520 + cancels_first)), session.send(frame(21))]
            for seed in range(22, 27):
                session.connection.response.create()
                if cancels_first:
                    session.connection.response.cancel()
                names.append(session.send(frame(seed)))
                if not cancels_first:
                    session.connection.response.cancel()
            session.wait_until_read()
        session.check_answer(tiny_stack)
        assert session.held[:-1] == [names[0], names[-1]]
        assert session.dropped == dict.fromkeys(names[1:-1], "skipped")


def test_each_answer_is_about_the_last_frame_before_its_question_while_the_tower_is_slow(tiny_stack):
    seeds = iter(range(300, 400))
    with live(tiny_stack) as session:
        for _ in range(3):
            with frozen(tiny_stack, "encoder"):
                before = [session.send(frame(next(seeds))) for _ in range(4)]
                question = session.send(QUESTION)
                session.connection.response.create()
                after = [session.send(frame(next(seeds))) for _ in range(4)]
                session.wait_until_read()
            (answer,) = session.until("response.done").response.output
            asked = session.held[: session.held.index(answer.id)]
            assert asked[-2:] == [before[-1], question]
            chat = tiny_stack.chat(session.messages(asked), max_tokens=8, extra_body={"cache_salt": answer.id})
            assert answer.content[0].text == chat.choices[0].message.content
            assert set(after[:-1]) <= session.dropped.keys()


def test_frames_that_barely_changed_are_skipped_on_request(tiny_stack):
    scene = Image.new("RGB", (256, 256), (100, 100, 100))
    moved = scene.copy()
    moved.paste((255, 255, 255), (40, 40, 52, 52))
    with live(tiny_stack, min_change=0.05) as session:
        first = session.add(frame(image=scene))
        same = session.send(frame(image=scene.point(lambda level: level + 3)))
        session.until("conversation.item.deleted")
        assert [first, session.add(frame(image=moved))] == session.held
        assert session.dropped == {same: "unchanged"}
        closer = session.send(frame(image=moved) | {"detail": "high"})
        session.connection.conversation.item.retrieve(item_id=closer)
        assert session.until("conversation.item.retrieved").item.id == closer


def test_a_response_can_be_cancelled_while_it_streams_or_waits(tiny_stack):
    with live(tiny_stack) as session:
        session.add(frame(), QUESTION)
        session.connection.response.create(response={"max_output_tokens": "inf"})
        session.until("response.output_text.delta")
        session.connection.response.create()
        assert session.until("error").error.code == "conversation_already_has_active_response"
        session.add(frame(1))  # Frames do not wait for the answer.
        session.connection.response.cancel()
        response = session.until("response.done").response
        assert (response.status, response.output[0].status) == ("cancelled", "incomplete")
        eventually(lambda: tiny_stack.counters("llm")["sequences_running"] == 0)
        with frozen(tiny_stack, "llm"):
            session.send(frame(2))
            session.connection.response.create()
            session.connection.response.cancel()
            response = session.until("response.done").response
            assert (response.status, response.output) == ("cancelled", [])
        session.check_answer(tiny_stack)


def item(*parts, **fields):
    return {"type": "conversation.item.create", "item": {"type": "message", "role": "user", "content": parts} | fields}


REFUSED = [
    ({"type": "input_audio_buffer.append", "audio": "AAAA"}, "input_audio_buffer.append is for audio"),
    ({"type": "conversation.item.truncate"}, "conversation.item.truncate is for audio"),
    (item({"type": "input_audio", "audio": "AAAA"}), "input_audio is not supported"),
    ({"type": "session.update", "session": {"output_modalities": ["audio"]}}, "output_modalities"),
    ({"type": "session.update", "session": {"audio": {"output": {"voice": "marin"}}}}, "audio is not supported"),
    ({"type": "session.update", "session": {"tools": [{"type": "function"}]}}, "session.tools"),
    ({"type": "session.update", "session": {"temperature": -1}}, "temperature must be"),
    ({"type": "session.update", "session": {"model": "other"}}, "does not exist"),
    ({"type": "session.update", "session": {"instructions": " word" * 7500}}, "leave no room"),
    ({"type": "session.begin"}, "is not known"),
    ({"type": "conversation.item.delete", "item_id": "absent"}, "no item absent"),
    (item({"type": "input_image", "image_url": "cat.png"}), "fetches nothing"),
    (item(frame(image=b"not a picture")), "The image at"),
    (item(frame(), role="assistant"), "only a user's item"),
    (item(QUESTION, id="i0"), "already has"),
    (item(), "item.content"),
]


def test_bad_events_are_refused_by_name_and_harm_nothing(tiny_stack):
    with live(tiny_stack) as session:
        kept = session.add(frame(), QUESTION)
        for event, words in REFUSED:
            session.connection.send(event | {"event_id": words})
            error = session.until("error").error
            assert words in error.message
            assert error.event_id == words
        for garbage in ("{", "[]", b"\xff", ""):
            session.connection.send_raw(garbage)
            assert session.until("error").error.type == "invalid_request_error"
        cut = session.send(frame(image=saved(noise(64, 64))[:2000]))  # Only the encoder finds this out.
        assert session.until("error").error.code == "invalid_media"
        session.connection.conversation.item.retrieve(item_id=kept)
        assert session.until("conversation.item.retrieved").item.id == kept
        assert session.held == [kept]
        assert session.dropped == {cut: "failed"}
        session.check_answer(tiny_stack)


def test_a_bad_image_in_a_responses_input_drops_no_held_item_with_its_id(tiny_stack):
    with live(tiny_stack) as session:
        kept = session.add(frame())
        session.connection.response.create(response={"input": [item(frame(image=b"not a picture"), id=kept)["item"]]})
        assert session.until("error").error.param == "input[0].content[0]"
        assert session.until("response.done").response.status == "failed"
        assert session.held == [kept]


def test_a_session_outlasts_an_outage_and_its_failed_answer_leaves_no_empty_turn(tiny_stack):
    with (
        Relay(tiny_stack.children()["gateway"].environ()["FOVEAL_LLM"]) as relay,
        Gateway(tiny_stack, "--llm", relay.address, "--replica-wait", 0.5) as gateway,
        live(gateway) as session,
    ):
        names = [session.add(frame(30))]
        with relay.cut():
            names.append(session.send(frame(31), event_id="frame"))
            assert session.until("error").error.event_id == "frame"
            names.append(session.add(QUESTION))
            session.connection.response.create()
            assert "llm" in session.until("error").error.message.lower()
            failed = session.until("response.done").response
            assert (failed.status, failed.output[0].content) == ("failed", [])
        eventually(lambda: httpx.get(gateway.root + "/health").is_success)
        response = session.check_answer(tiny_stack)
        assert session.held == [*names, failed.output[0].id, response.output[0].id]
        assert response.usage.input_tokens == tiny_stack.chat(session.messages(names)).usage.prompt_tokens
        eventually(lambda: Scrape(gateway)("foveal_requests_in_progress") == 0)
        assert "Traceback" not in gateway.stderr


def test_answers_are_those_of_chat_where_positions_depend_on_the_images_shapes(tmp_path):
    """Qwen-VL's M-RoPE, through growth, a deletion and truncations."""
    truncation = {"type": "retention_ratio", "retention_ratio": 0.7, "token_limits": {"post_instructions": 250}}
    shapes = [(64, 64), (200, 70), (70, 230), (160, 160)] * 2
    with Stack(tiny_qwen(tmp_path, "Qwen3VL").folder, "--dtype", "float32") as stack:
        with live(stack, instructions="Watch.", truncation=truncation) as session:
            for turn in range(3):
                names = [session.add(frame(image=noise(*shape, 8 * turn + i))) for i, shape in enumerate(shapes)]
                if turn == 1:
                    session.connection.conversation.item.delete(item_id=names[-2])
                session.add(QUESTION)
                cached = session.check_answer(stack, "Watch.").usage.input_token_details.cached_tokens
                assert turn or cached >= 64
            assert set(session.dropped.values()) == {"requested", "truncated"}
        assert "Traceback" not in stack.stderr


@pytest.mark.parametrize("layers", [pytest.param("sliding windows", marks=pytest.mark.exhaustive), "recurrent state"])
def test_each_frame_is_prefilled_once_whatever_the_layers_keep(layers, tmp_path):
    model = tiny_gemma4(tmp_path, EXPERTS) if layers == "sliding windows" else BUILDERS["qwen3_5"](folder=tmp_path)
    template = tmp_path / "chat_template.jinja"
    template.write_text(
        template.read_text().replace("<think>\n", "{{ '' if enable_thinking is false else '<think>' }}")
    )
    with Stack(model.folder, "--dtype", "float32") as stack, live(stack, reasoning={"effort": "none"}) as session:
        for seed in range(8):
            session.add(frame(seed))
        session.add(QUESTION)
        usage = session.check_answer(stack, reasoning_effort="none").usage
        lengths = re.findall(r"realtime:item 200 .* prompt=(\d+) cached=(\d+)", stack.stderr)
        prefilled = [int(prompt) - int(cached) for prompt, cached in lengths if int(prompt)]
        assert len(prefilled) == 8
        assert max(prefilled) <= prefilled[0] + 4
        assert usage.input_token_details.cached_tokens >= int(lengths[-1][0]) - 4
        if layers == "recurrent state":  # Its template opens the reasoning, which then takes all the tokens.
            assert session.respond(reasoning={"effort": "low"}).output[0].content[0].text == ""


@pytest.mark.exhaustive
def test_a_model_that_generates_no_text_opens_no_session(tiny_vlm):
    with Stack(tiny_vlm.folder, "--runner", "pooling") as stack:
        assert handshake(stack) == 400


@pytest.mark.parametrize(
    ("origin", "host", "is_allowed"),
    [
        ("http://localhost:8000", "localhost:8000", True),
        ("http://192.0.2.7:8000", "192.0.2.7:8000", True),
        ("http://[::1]:8000", "[::1]:8000", True),
        ("https://vlm.example", "VLM.example", True),
        ("https://vlm.example", "vlm.example:443", True),
        ("http://listed.example:8000", "listed.example:8000", True),
        ("http://rebound.example:8000", "rebound.example:8000", False),
        ("http://127.0.0.1.rebound.example", "127.0.0.1.rebound.example", False),
        ("http://notlocalhost", "notlocalhost", False),
        ("http://localhost:5173", "localhost:8000", False),
        ("https://vlm.example", "vlm.example:8443", False),
        ("null", "null", False),
    ],
)
def test_a_page_is_the_gateways_own_only_if_dns_cannot_have_made_it_so(origin, host, is_allowed):
    assert is_allowed_origin({"origin": origin, "host": host}, ["http://listed.example:8000"]) == is_allowed


def test_a_message_may_come_in_fragments_but_not_endless_ones(gateway):
    url = gateway.url.replace("http", "ws", 1) + "/realtime"
    with connect(url, additional_headers={"x-api-key": KEY}) as socket:
        socket.recv(30)
        socket.send(iter(json.dumps(item(QUESTION))))
        assert [json.loads(socket.recv(30))["item"]["content"] for _ in range(2)] == [[QUESTION]] * 2
        first, following = b"\x01\x80\0\0\0\0", b"\x00\x80\0\0\0\0"  # Empty, masked and not final.
        socket.socket.sendall(first + following * 2**16)
        with pytest.raises(ConnectionClosed, match="fragments"):
            socket.recv(30)


def test_a_handshake_needs_a_key_an_allowed_origin_and_a_served_model(gateway):
    def status(query="", **options):
        eventually(lambda: Scrape(gateway)("foveal_sessions") == 0)
        return handshake(gateway, query, **options)

    key = {"additional_headers": {"authorization": f"Bearer {KEY}"}}
    assert status() == status(subprotocols=["realtime", "openai-insecure-api-key.wrong"]) == 401
    assert status(**key) == status(subprotocols=["realtime", "openai-insecure-api-key.se%2Fsame%3D"]) == 101
    assert status(origin=gateway.root, **key) == status(origin="https://app.example", **key) == 101
    assert status(origin="https://other.example", **key) == status(origin="null", **key) == 403
    assert status("?model=other", **key) == 404
    with live(gateway, KEY), live(gateway, KEY):
        assert handshake(gateway, **key) == 429
        assert httpx.post(gateway.root + "/tokenize", json={"prompt": "a"}, headers={"x-api-key": KEY}).is_success


def test_other_routes_ignore_an_upgrade(tiny_stack):
    headers = {"connection": "upgrade", "upgrade": "websocket"}
    assert httpx.get(tiny_stack.url + "/models", headers=headers).json()["object"] == "list"


def test_waiting_events_and_messages_are_bounded(gateway, tiny_stack):
    with live(gateway, KEY, skip_frames=False) as session:
        with frozen(tiny_stack, "llm"):
            for seed in range(3):
                session.send(frame(image=noise(300, 300, seed)), event_id=str(seed))
            error = session.until("error").error
            assert (error.code, error.event_id) == ("server_overloaded", "2")
        session.add(QUESTION)
        with pytest.raises(ConnectionClosed) as closed:
            session.add(text("a" * 2**20))
        assert closed.value.rcvd is None or closed.value.rcvd.code == 1009  # A reset may overtake the close frame.


def test_a_client_that_leaves_stops_its_answer(tiny_stack):
    before = Scrape(tiny_stack)("foveal_requests_total", route="/v1/realtime:response", status="499")
    with live(tiny_stack, max_output_tokens="inf") as session:
        session.add(frame(), QUESTION)
        session.connection.response.create()
        session.until("response.output_text.delta")
    eventually(lambda: tiny_stack.counters("llm")["sequences_running"] == Scrape(tiny_stack)("foveal_sessions") == 0)
    assert Scrape(tiny_stack)("foveal_requests_total", route="/v1/realtime:response", status="499") == before + 1


def test_idle_and_deaf_clients_are_dropped_and_a_draining_gateway_finishes_its_response(tiny_stack):
    with Gateway(tiny_stack, "--request-timeout", 4, "--client-timeout", 1) as gateway:
        with live(gateway) as session:  # It outlasts the deadline for an HTTP request's headers.
            assert session.until("error").error.code == "session_expired"
        with live(gateway) as deaf:
            name = deaf.add(text(" extraordinarily" * 5000))
            for _ in range(400):  # The replies are more than the sockets' buffers hold.
                deaf.connection.conversation.item.retrieve(item_id=name)
            eventually(lambda: Scrape(gateway)("foveal_sessions") == 0)
            with pytest.raises(ConnectionClosed):
                deaf.until("error")
        with live(gateway) as idle, live(gateway) as busy:
            busy.add(QUESTION)
            with frozen(tiny_stack, "llm"):
                busy.connection.response.create()
                busy.until("response.content_part.added")
                gateway.process.send_signal(signal.SIGTERM)
                with pytest.raises(ConnectionClosed, match="1012"):
                    idle.until("response.done")
            assert busy.until("response.done").response.usage.output_tokens == 8
            with pytest.raises(ConnectionClosed, match="1012"):
                busy.until("response.done")
        assert gateway.process.wait(30) == 0
        assert "Traceback" not in gateway.stderr


def test_the_documented_example_runs(tiny_stack, tmp_path, monkeypatch, capsys):
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/realtime.md").read_text(), re.S)[1]
    (tmp_path / "frames").mkdir()
    for seed in range(3):
        noise(64, 64, seed).save(tmp_path / f"frames/{seed}.jpg")
    monkeypatch.chdir(tmp_path)
    code = code.replace("response.create()", "response.create(response={'max_output_tokens': 4})")
    exec(code.replace("http://localhost:8000/v1", tiny_stack.url), {})
    assert capsys.readouterr().out
