"""`foveal batch --redo`, and a folder that is an inbox."""

import base64
import json
import shutil
import threading
from collections import Counter

import pytest

from support.batch_runs import completion, csv_rows, request
from support.images import noise, saved
from support.stack import Process
from support.waiting import eventually

ASK = "--prompt", "What?", "--max-tokens", 8
LARGER = "--prompt", "What?", "--max-tokens", 64
NAMES = "good", "cut", "looped", "refused"


class Inbox:
    """A folder of pictures, each with a word after its pixels that tells the scripted server how to answer."""

    def __init__(self, batch, server, path):
        self.batch, self.server, self.path = batch, server, path
        batch.input = path
        path.mkdir()
        server.answer = self.answer

    def put(self, name, word=None):
        (self.path / f"{name}.png").write_bytes(saved(noise(8, 8)) + f"|{word or name}".encode())

    def word(self, body):
        if "prompt" in body:
            return body["prompt"]
        url = body["messages"][0]["content"][0]["image_url"]["url"]
        return base64.b64decode(url.partition(",")[2]).rpartition(b"|")[2].decode()

    def answer(self, body):
        word = self.word(body)
        limit = body.get("max_tokens", 8)
        if limit > 100 or (limit == 8 and word == "refused"):
            return 400, {"error": {"message": "No."}}
        return completion(word, {"cut": "length", "looped": "repetition"}.get(word, "stop") if limit == 8 else "stop")

    def run(self, *flags):
        """The run, with the words that it sent."""
        self.server.bodies.clear()
        done = self.batch.run(self.server, "--table", self.path / "table.csv", *flags)
        done.sent = sorted(map(self.word, self.server.bodies))
        assert "delete" not in f"{done.err}{done.failure}".lower()
        return done

    def table(self, *columns):
        return [tuple(row[name] for name in columns) for row in csv_rows(self.path / "table.csv")]


@pytest.fixture
def inbox(batch, scripted, tmp_path):
    return Inbox(batch, scripted, tmp_path / "inbox")


@pytest.fixture(params=["folder", "batch file", "batch file with --fields"])
def commands(request, inbox, batch, tmp_path):
    """Makes the input, and gives the flags of a first command and of one with a larger limit."""
    if request.param == "folder":
        for name in NAMES:
            inbox.put(name)
        return ASK, LARGER
    fill(batch, tmp_path)
    return ("--fields", '{"max_tokens": 8}') if "fields" in request.param else (), ("--fields", '{"max_tokens": 64}')


def fill(batch, tmp_path):
    batch.input = tmp_path / "in.jsonl"
    batch.write(*map(request, NAMES))


def test_redo_runs_only_the_bad_items_and_then_both_commands_are_finished(inbox, batch, commands):
    first, larger = commands
    done = inbox.run(*first)
    assert "end of the context: 'cut" in done.err
    assert "repeating itself: 'looped" in done.err
    assert "1 answered, 2 cut short, 1 failed." in done.err
    ids = Counter(line["id"] for line in batch.lines)
    (good,) = [line["response"] for line in batch.lines if line["custom_id"].startswith("good")]
    assert "add --redo" in inbox.run(*larger).failure
    assert inbox.run(*larger, "--redo").sent == ["cut", "looped", "refused"]
    finished = batch.output.read_bytes()
    for flags in (first, larger, (*larger, "--redo")):
        done = inbox.run(*flags)
        assert (done.failure, done.sent, batch.output.read_bytes()) == (None, [], finished)
        assert "4 answered, 0 failed." in done.err
    assert Counter(line["id"] for line in batch.lines) == ids
    assert batch.lines[0]["response"] == good
    assert inbox.table("status") == [("ok",)] * 4


def test_a_redo_that_is_killed_loses_nothing_and_resumes(inbox, batch, scripted, commands):
    first, larger = commands
    inbox.run(*first)
    gate = threading.Event()
    scripted.answer = lambda body: (inbox.word(body) == "cut" or gate.wait(60)) and inbox.answer(body)
    scripted.bodies.clear()
    with Process("batch", batch.input, "-o", batch.output, "--url", scripted.url, *map(str, larger), "--redo") as redo:
        eventually(lambda: batch.output.read_bytes().count(b"\n") == 5 and len(scripted.bodies) == 3)
        redo.process.kill()
    gate.set()
    done = inbox.run(*first)
    assert (done.sent, len(batch.lines)) == ([], 4)
    assert "2 answered, 1 cut short, 1 failed." in done.err
    assert inbox.run(*larger, "--redo").sent == ["looped", "refused"]
    assert (len(batch.lines), len(batch.answers)) == (4, 4)


@pytest.mark.parametrize("word", ["cut", "refused"])
def test_the_first_command_still_works_when_every_item_was_redone(inbox, word):
    inbox.put(word)
    inbox.run(*ASK)
    assert inbox.run(*LARGER, "--redo").sent == [word]
    done = inbox.run(*ASK)
    assert (done.failure, done.sent) == (None, [])


def test_a_redo_that_fails_keeps_the_cut_answer(inbox):
    inbox.put("cut")
    inbox.run(*ASK)
    done = inbox.run(*ASK, "--max-tokens", 999, "--redo")
    assert "'cut.png' keeps its earlier answer, since it failed now: No." in done.err
    assert inbox.table("answer", "status") == [("cut", "cut")]


def test_redo_may_use_another_model_and_says_so(inbox, scripted):
    inbox.put("cut")
    inbox.run(*ASK)
    scripted.model = "larger"
    done = inbox.run(*LARGER, "--redo")
    assert (done.sent, "has answers from scripted" in done.err) == (["cut"], True)


@pytest.mark.parametrize("redo", [(), ("--redo",), ("--redo", "--fields", '{"max_tokens": 64}')])
def test_an_edited_request_never_takes_or_keeps_a_good_answer(inbox, batch, tmp_path, redo):
    fill(batch, tmp_path)
    inbox.run()
    before = batch.output.read_bytes()
    batch.write(request("good", prompt="edited"), *map(request, NAMES[1:]))
    assert "'good' has changed" in inbox.run(*redo).failure
    assert batch.output.read_bytes() == before


def test_a_cut_request_can_be_edited_and_redone_and_another_removed(inbox, batch, tmp_path):
    fill(batch, tmp_path)
    inbox.run()
    batch.write(request("cut", prompt="cut", max_tokens=64), request("looped"))
    assert "Add --redo" in inbox.run().failure
    assert inbox.run("--redo").sent == ["cut", "looped"]
    assert batch.names == Counter(["good", "cut", "looped"])
    assert inbox.table("status", "input") == [("ok", "present"), ("cut", "present"), ("ok", "left")]


def test_files_leave_arrive_and_are_replaced_and_no_good_answer_is_lost(inbox, batch):
    for name in ("a", "b", "cut", "refused"):
        inbox.put(name)
    inbox.run(*ASK, "--concurrency", 1)
    shutil.move(inbox.path / "a.png", inbox.path.parent)
    (inbox.path / "refused.png").unlink()
    inbox.put("b", "second b")
    inbox.put("cut", "rescanned")
    inbox.put("c")
    assert inbox.run(*ASK).sent == ["c", "rescanned", "second b"]
    assert inbox.table("custom_id", "answer", "input") == [
        ("b.png", "second b", "present"),
        ("c.png", "c", "present"),
        ("cut.png", "rescanned", "present"),
        ("a.png", "a", "left"),
        ("b.png", "b", "replaced"),
    ]
    assert len(batch.lines) == 5
    shutil.move(inbox.path.parent / "a.png", inbox.path)
    done = inbox.run(*ASK)
    assert (done.sent, inbox.table("custom_id", "input")[0]) == ([], ("a.png", "present"))
    assert "Passing over" not in done.err


def test_an_emptied_inbox_keeps_its_table(inbox):
    assert "has no images" in inbox.run(*ASK).failure
    inbox.put("a")
    inbox.run(*ASK)
    for name in ("a.png", "table.csv"):
        (inbox.path / name).unlink()
    assert inbox.run(*ASK).failure is None
    assert inbox.table("answer", "input") == [("a", "left")]


@pytest.mark.parametrize("change", [("--prompt", "Who?"), ("--system", "Shout."), ("--schema", '{"type": "object"}')])
@pytest.mark.parametrize("redo", [(), ("--redo",)])
def test_another_question_is_refused_even_when_every_answered_file_has_left(inbox, batch, change, redo):
    inbox.put("a")
    inbox.run(*ASK)
    before = batch.output.read_bytes()
    (inbox.path / "a.png").unlink()
    inbox.put("b")
    assert "another prompt, system message or schema" in inbox.run(*ASK, *change, *redo).failure
    assert batch.output.read_bytes() == before


def test_new_flags_need_no_redo_while_nothing_has_been_answered(inbox, batch):
    inbox.put("refused")
    inbox.run(*ASK)
    assert inbox.run(*LARGER).sent == ["refused"]
    assert (len(batch.lines), batch.errors) == (1, [])


def test_the_hashes_in_asked_stay_the_same_and_a_later_version_is_left_alone(inbox, batch):
    """If the hashes changed, outputs that users have stored could not be resumed."""
    (inbox.path / "dot.gif").write_bytes(b"GIF87a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;")
    inbox.server.answer = lambda _: completion("A dot.")
    batch.run(inbox.server, *ASK)
    (line,) = batch.lines
    assert line["asked"] == {
        "version": 1,
        "input": "f24d6bc65fc5c7719a6a790a9b32a82c",
        "question": "bc2a6c57803a17f932fa1d7033728a05",
        "flags": ["2058267e3b64c47db95a4b3c99a2aa52"],
    }
    batch.output.write_text(later := json.dumps(line | {"asked": {"version": 2}}))
    assert "A later release" in inbox.run(*ASK).failure
    assert batch.output.read_text() == later


def test_an_answer_that_a_content_filter_ended_is_cut(inbox, scripted):
    inbox.put("good")
    scripted.answer = lambda _: (200, {"choices": [{"message": {"content": ""}, "finish_reason": "content_filter"}]})
    inbox.run(*ASK)
    assert inbox.table("answer", "status") == [("", "cut")]
