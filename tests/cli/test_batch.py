import json
import os
import socket
import threading
import time
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

from foveal.media.pdf import PdfReader
from support import pdfs
from support.batch_runs import request
from support.images import image_part, noise, saved, text_part
from support.stack import Process
from support.waiting import eventually

SCHEMA = {
    "type": "object",
    "properties": {"drink": {"enum": ["café", "thé"]}},
    "required": ["drink"],
    "additionalProperties": False,
}
NAMED = {"name": "order", "strict": True, "schema": SCHEMA}


def test_each_route_answers_as_it_does_over_http(batch, tiny_stack):
    messages = [{"role": "user", "content": [image_part(noise(40, 30)), text_part("What?")]}]
    batch.write(
        request("chat", "/v1/chat/completions", messages=messages, stream=True, stream_options={"include_usage": True}),
        request("text", prompt="Once"),
        request("refused", prompt="Once", top_p=7),
        request("nowhere", "/v1/nothing"),
    )
    done = batch.run(tiny_stack, "--fields", '{"temperature": 0, "max_tokens": 16}')
    assert done.failure is None
    assert "4/4" in done.err
    assert done.err.endswith(" 2 failed.\n")
    text = tiny_stack.client.completions.create(model=tiny_stack.model, prompt="Once", temperature=0).choices[0].text
    assert batch.answers["text"]["choices"][0]["text"] == text
    assert (
        batch.answers["chat"]["choices"][0]["message"]["content"]
        == tiny_stack.chat(messages).choices[0].message.content
    )
    statuses = {line["custom_id"]: line["response"]["status_code"] for line in batch.lines}
    assert statuses == {"chat": 200, "text": 200, "refused": 400, "nowhere": 404}
    assert "top_p" in dict(batch.errors)["refused"]
    for line in batch.lines:
        assert [*line, *line["response"]] == [
            "id",
            "custom_id",
            "response",
            "error",
            "status_code",
            "request_id",
            "body",
        ]


def test_a_folder_gives_a_line_for_each_image_page_and_bad_file(batch, folder, tiny_stack):
    noise(40, 30).save(folder / "two.pdf", save_all=True, append_images=[noise(30, 40)])
    (folder / "cut.png").write_bytes(saved(noise(40, 30))[:200])
    (folder / "empty.JPG").touch()
    (folder / "bad.pdf").write_bytes(b"%PDF-1.7")
    (folder / "labels.txt").write_text("cat")
    (folder / "._a.png").touch()
    (folder / "inner/up").symlink_to(folder)
    batch.output = folder / "out.jsonl"
    flags = "--prompt", "What?", "--max-tokens", 16, "--detail", "low", "--fields", '{"temperature": 0}'
    assert "1 file(s) that are not media or PDFs, such as labels.txt" in batch.run(tiny_stack, *flags).err
    assert batch.answers.keys() == {"a.png", "inner/no suffix", "two.pdf#page=1", "two.pdf#page=2"}
    assert dict(batch.errors).keys() == {"cut.png", "empty.JPG", "bad.pdf"}
    expected = tiny_stack.chat([{"role": "user", "content": [image_part(noise(40, 30), "low"), text_part("What?")]}])
    assert batch.answers["a.png"]["choices"][0]["message"]["content"] == expected.choices[0].message.content
    before = batch.output.read_bytes()
    assert batch.run(tiny_stack, *flags).failure is None
    assert batch.output.read_bytes() == before


@pytest.mark.parametrize(
    ("given", "encoding"),
    [(SCHEMA, "utf-8-sig"), (NAMED, "utf-16"), ({"type": "json_schema", "json_schema": NAMED}, "utf-8")],
)
def test_each_file_and_page_follows_the_schema_in_any_wrapper(batch, folder, tiny_stack, tmp_path, given, encoding):
    noise(4, 3).save(folder / "one.pdf")
    (schema := tmp_path / "schema.json").write_text(json.dumps(given, ensure_ascii=False), encoding)
    done = batch.run(tiny_stack, "--prompt", "What?", "--detail", "low", "--max-tokens", 64, "--schema", schema)
    answers = [json.loads(answer["choices"][0]["message"]["content"]) for answer in batch.answers.values()]
    assert [answer in ({"drink": "café"}, {"drink": "thé"}) for answer in answers] == [True] * 3
    assert "cut short" not in done.err


@pytest.mark.parametrize(
    ("schema", "cause"),
    [('{"type": "Object"}', "Invalid type: Object"), ('{"total": 5}', "sample answer"), ('{"a": 1,}', "trailing")],
)
def test_a_schema_that_cannot_hold_stops_the_batch_before_any_item(batch, folder, tiny_stack, schema, cause):
    batch.output.touch()
    done = batch.run(tiny_stack, "--prompt", "What?", "--schema", schema)
    assert done.failure
    assert cause in f"{done.err}{done.failure}"
    assert batch.lines == []


def test_the_last_lines_tell_of_failures_and_cut_answers_even_from_an_earlier_run(batch, tiny_stack):
    batch.write(request("a", prompt="Once", model="gpt-4o"), request("b", prompt="Once", max_tokens=1, ignore_eos=True))
    for _ in range(2):
        failure, cut, remedy, total = batch.run(tiny_stack).err.splitlines()[-4:]
        assert failure == f"The first failure: 'a': {dict(batch.errors)['a']}"
        assert cut == "Cut short by max_tokens, or by the end of the context: 'b'"
        assert "--redo" in remedy
        assert total.endswith("0 answered, 1 cut short, 1 failed.")


def test_a_pages_text_layer_is_its_prediction_unless_the_fields_set_one(batch, scripted, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdfs.pdf("The total is 12.", noise(9, 9)))
    batch.input = path
    batch.run(scripted, "--prompt", "What?", "--concurrency", 1)
    batch.output.unlink()
    batch.run(scripted, "--prompt", "What?", "--fields", '{"prediction": null}')
    text = {"type": "content", "content": "The total is 12."}
    assert [body.get("prediction") for body in scripted.bodies] == [text, None, None, None]


def test_a_pdf_that_hangs_or_is_locked_fails_only_its_own_items(batch, folder, scripted, monkeypatch):
    (folder / "0 hangs.pdf").write_bytes(pdfs.endless())
    (folder / "1 locked.pdf").write_bytes(pdfs.numbered(1, password="sesame"))
    (folder / "2 fine.pdf").write_bytes(pdfs.numbered(1))
    with PdfReader(seconds=5) as reader:
        monkeypatch.setattr("foveal.cli.files._READER", reader)
        assert batch.run(scripted, "--prompt", "What?").failure is None
    assert batch.answers.keys() == {"2 fine.pdf#page=1", "a.png", "inner/no suffix"}
    errors = dict(batch.errors)
    assert "took more than 5 seconds" in errors["0 hangs.pdf#page=1"]
    assert errors["1 locked.pdf"].endswith("is locked with a password. Save an unlocked copy.")


def test_a_bad_line_is_its_own_error_once(batch, scripted):
    bad = {
        "{": (None, "is not JSON"),
        "[]": (None, "is not a JSON object"),
        "[" * 10**5: (None, "is nested too deeply"),
        '{"custom_id": "caf\udce9"}': (None, "is not UTF-8"),
        request(None): (None, "needs a custom_id"),
        request("first", prompt="other"): (None, "repeats the custom_id 'first' of line 1"),
        request("get").replace("POST", "GET"): ("get", "has the method 'GET'"),
        request("away", scripted.url + "/completions"): ("away", "needs a url"),
        '{"custom_id": "bare", "url": "/v1/completions"}': ("bare", "needs a body"),
    }
    batch.write(request("first"), *bad, "", request(7))
    for _ in range(2):
        assert batch.run(scripted).failure is None
        assert batch.answers.keys() == {"first", 7}
        for number, ((name, message), (expected, cause)) in enumerate(zip(batch.errors, bad.values(), strict=True), 2):
            assert (name, message.startswith(f"Line {number} {cause}")) == (expected, True)
    assert len(scripted.bodies) == 2


@pytest.mark.parametrize("form", ["\ufeff{}\r\n\ufeff{}\r\n", "{}\r{}", "\n {} \n\n{}"])
def test_marks_and_line_endings_change_nothing(batch, scripted, form):
    batch.input.write_bytes(form.format(request("a").replace('"a"}', '"é\u2028"}'), request("b")).encode())
    batch.run(scripted)
    assert {name: answer["asked"]["prompt"] for name, answer in batch.answers.items()} == {"a": "é\u2028", "b": "b"}
    assert not batch.errors


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "It is empty"),
        (request("a").encode("utf-16"), "not UTF-8"),
        (b"[\n]", "Line 1 is not JSON"),
        (f"[{request('a')}]".encode("utf-8-sig"), "is a JSON array"),
        (f"[\r\n  {request('a')},\r\n  {request('b')}\r\n]".encode(), "is a JSON array"),  # Line 3 alone is valid.
        (json.dumps(json.loads(request("a")), indent=2).encode(), "indented JSON"),
    ],
)
def test_a_file_with_no_request_is_refused_whole(batch, scripted, content, cause):
    batch.input.write_bytes(content)
    assert cause in batch.run(scripted).failure
    assert not batch.output.exists()


def test_half_an_emoji_in_a_line_an_answer_or_an_error_is_kept_and_resumes(batch, scripted):
    half, answer = "cut \ud83d", scripted.answer
    scripted.answer = lambda body: answer(body) if body["prompt"] == half else (400, {"error": {"message": half}})
    batch.write(request(half), request("refused \ude00"))
    for _ in range(2):
        done = batch.run(scripted)
        assert (done.failure, len(scripted.bodies)) == (None, 2)
        assert "cut \\ud83d" in done.err
        assert batch.answers[half]["asked"]["prompt"] == half
        assert batch.errors == [("refused \ude00", half)]


def test_a_real_server_answers_half_an_emoji_as_a_replacement_character(batch, tiny_stack):
    batch.write(request("half", prompt="Cut \ud83d"), request("replaced", prompt="Cut \ufffd"))
    assert batch.run(tiny_stack).err.endswith(" 0 failed.\n")
    assert batch.answers["half"]["choices"] == batch.answers["replaced"]["choices"]


def test_a_kill_loses_and_repeats_nothing_and_a_second_run_is_kept_out(batch, scripted):
    names, gate, answer = batch.fill(60), threading.Event(), scripted.answer
    scripted.answer = lambda body: (int(body["prompt"]) % 2 or gate.wait(60)) and answer(body)
    with Process("batch", batch.input, "-o", batch.output, "--url", scripted.url) as first:
        eventually(lambda: batch.output.exists() and batch.output.read_bytes().count(b"\n") == 30)
        assert "Another batch is writing" in batch.run(scripted).failure
        eventually(lambda: len(scripted.bodies) == 60)
        first.process.kill()
    gate.set()
    assert batch.run(scripted).failure is None
    assert batch.names == names
    assert sorted(int(body["prompt"]) for body in scripted.bodies[60:]) == list(range(0, 60, 2))


@pytest.mark.parametrize(("kept", "padding"), [(1, b""), (60, b""), (-2, b""), (-1, b""), (9, bytes(99))])
def test_a_half_written_line_is_done_again(batch, scripted, kept, padding):
    names = batch.fill(3)
    batch.run(scripted)
    first, second, _ = batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(first + second[:kept] + padding)
    assert batch.run(scripted).failure is None
    assert (batch.names, len(scripted.bodies)) == (names, 4 if kept == -1 else 5)


@pytest.mark.parametrize("content", ["My notes", request("0") + "\n", '{"id": "x", "custom_id": "0", "error": 1}\n'])
def test_an_output_that_is_some_other_file_is_left_alone(batch, scripted, content):
    batch.fill(1)
    batch.output.write_text(content)
    assert "is not one that a batch wrote" in batch.run(scripted).failure
    assert batch.output.read_text() == content


@pytest.mark.parametrize("change", ["prompt", "schema", "detail", "model"])
def test_answers_to_another_question_are_never_mixed_in(batch, folder, scripted, change):
    batch.run(scripted, "--prompt", "What?")
    before = batch.output.read_bytes()
    noise(9, 9).save(folder / "new.png")
    scripted.model = "other" if change == "model" else scripted.model
    flags = {"prompt": ("--prompt", "Who?"), "schema": ("--schema", "{}"), "detail": ("--detail", "low")}
    assert "another --output" in batch.run(scripted, "--prompt", "What?", *flags.get(change, ())).failure
    assert (batch.output.read_bytes(), len(scripted.bodies)) == (before, 2)


def test_mended_and_added_lines_run_and_the_old_errors_go(batch, scripted):
    batch.write(request("a"), "{", request("c", "nowhere"))
    batch.run(scripted)
    batch.output.chmod(0o600)
    batch.write(*map(request, "dcba"))
    assert batch.run(scripted).err.endswith("4 answered, 0 failed.\n")
    assert batch.names == Counter("abcd") == Counter(body["prompt"] for body in scripted.bodies)
    assert (batch.output.stat().st_mode & 0o777, len(os.listdir(batch.output.parent))) == (0o600, 2)


def test_ids_stay_the_same_from_release_to_release(batch, scripted):
    """If ids changed, outputs that users have stored could not be resumed."""
    batch.fill(1)
    batch.run(scripted)
    batch.input = batch.input.with_name("dot.gif")
    batch.input.write_bytes(b"GIF87a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;")
    ids, batch.output = [batch.lines[0]["id"]], batch.output.with_name("other")
    batch.run(scripted, "--prompt", "What?", "--max-tokens", 1, "--schema", "{}")
    assert [*ids, *(line["id"] for line in batch.lines)] == [
        "batch_req_b566351a7ae5eeccd436fd657e44dd6c",
        "batch_req_e8bc7bedabbe771d98bca747b5cd3734",
    ]


@pytest.mark.parametrize("reply", [None, (500, b"Internal Server Error"), (503, {"error": {"message": "Down."}})])
def test_a_server_that_goes_away_is_not_the_items_fault(batch, scripted, reply):
    names, answer = batch.fill(9), scripted.answer

    def die_at_the_fifth(body):
        scripted.healthy = int(body["prompt"]) < 4
        return answer(body) if scripted.healthy else reply

    scripted.answer = die_at_the_fifth
    assert "has gone away.\n5 of 9 items are left" in batch.run(scripted, "--wait", 0, "--concurrency", 1).failure
    scripted.answer, scripted.healthy = answer, True
    assert batch.run(scripted).failure is None
    assert (batch.names, batch.errors) == (names, [])


def test_a_server_that_comes_back_is_waited_for(batch, scripted):
    names, answer = batch.fill(9), scripted.answer

    def come_back():
        scripted.answer, scripted.healthy = answer, True

    def die(_):
        scripted.answer, scripted.healthy = lambda _: None, False
        threading.Timer(0.3, come_back).start()

    scripted.answer = die
    assert batch.run(scripted, "--concurrency", 1).failure is None
    assert (batch.names, batch.errors, len(scripted.bodies)) == (names, [], 10)


def test_an_item_that_always_fails_holds_up_no_other(batch, scripted):
    batch.write(*map(request, ["500", "503", "200"]))
    scripted.answer = lambda body: (int(body["prompt"]), {"error": {"message": "Oh."}})
    failure = batch.run(scripted, "--concurrency", 1).failure
    assert "last on '503': Oh." in failure
    assert "1 of 3 items are left" in failure
    assert (list(batch.answers), batch.errors) == (["200"], [("500", "Oh.")])


def test_an_overloaded_server_is_sent_less(batch, scripted):
    names, slots, answer = batch.fill(100), threading.Semaphore(4), scripted.answer

    def four_at_once(body):
        if not slots.acquire(blocking=False):
            return 429, {}
        time.sleep(0.01)
        slots.release()
        return answer(body)

    scripted.answer = four_at_once
    assert batch.run(scripted, "--concurrency", 32).failure is None
    assert (batch.names, batch.errors) == (names, [])
    assert len(scripted.bodies) < 200


@pytest.mark.parametrize("bound", ["count", "bytes"])
def test_the_server_is_kept_full_up_to_a_bound_and_a_slow_item_stalls_nothing(batch, scripted, monkeypatch, bound):
    batch.write(*(request(f"{number:02}") for number in range(29)))
    if bound == "bytes":
        monkeypatch.setattr("foveal.cli.sender._BYTES_IN_FLIGHT", 8 * len('{"prompt": "00", "temperature": 0}'))
    seven, answer, lines_written = threading.Barrier(7, timeout=30), scripted.answer, []

    def in_sevens(body):
        lines_written.append(batch.output.read_bytes().count(b"\n"))
        eventually(lambda: len(scripted.bodies) == 29) if body["prompt"] == "00" else seven.wait()
        return answer(body)

    scripted.answer = in_sevens
    assert batch.run(scripted, "--concurrency", 8 if bound == "count" else 256).failure is None
    assert len(batch.answers) == len(scripted.bodies) == 29
    assert max(sent - written for sent, written in enumerate(sorted(lines_written), 1)) == 8


def test_no_server_or_a_wrong_key_records_nothing(batch, keyed_gateway):
    names = batch.fill(2)
    assert "needs a key" in batch.run(keyed_gateway).failure
    assert "refuses this key" in batch.run(keyed_gateway, "--api-key", "barley").failure
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = SimpleNamespace(url=f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "Start `foveal serve MODEL`" in batch.run(nobody).failure
    assert batch.lines == []
    batch.run(keyed_gateway, "--api-key", "sesame")
    assert Counter(batch.answers.keys()) == names


def test_its_own_server_answers_and_does_not_outlive_even_a_kill(batch, tiny_vlm, tmp_path):
    batch.write(request("short"), request("endless", prompt=["Hello"] * 256, max_tokens=8000, ignore_eos=True))
    (scratch := tmp_path / "scratch").mkdir()
    env = os.environ | {"TMPDIR": str(scratch)}
    with Process(
        "batch", batch.input, "-o", batch.output, "--model", tiny_vlm.folder, "--concurrency", 1, env=env
    ) as run:
        eventually(lambda: run.process.poll() is not None or (batch.output.exists() and batch.output.read_bytes()), 300)
        family = psutil.Process(run.process.pid).children(recursive=True)
        run.process.kill()
        eventually(lambda: not psutil.wait_procs(family[1:], 0)[1] and not any(scratch.iterdir()))
        assert (len(family), list(batch.answers)) == (6, ["short"])  # With the LLM's process for grammars.
        assert "Traceback" not in run.stderr


def test_its_own_server_says_why_it_cannot_start(batch, tmp_path):
    batch.fill(1)
    with Process("batch", batch.input, "-o", batch.output, "--model", tmp_path) as run:
        assert run.process.wait(120) == 1
        assert run.stderr.splitlines()[1].startswith(f"foveal serve: {tmp_path} has no config.json.")
        assert len(run.stderr.splitlines()) == 2
