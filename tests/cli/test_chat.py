import io
import json
import os
import pty
import select
import signal
import socket
import subprocess

import pytest

from support import pdfs
from support.images import image_part, noise, text_part
from support.stack import FOVEAL
from support.waiting import eventually

GREEDY = ("--max-tokens", 8, "--fields", '{"temperature": 0}')


def stream(*deltas, end=b"data: [DONE]\n\n"):
    events = [json.dumps({"choices": [{"index": 0, "delta": delta}]}, ensure_ascii=False) for delta in deltas]
    return lambda _: (200, "".join(f"data: {event}\n\n" for event in events).encode() + end)


def user(*parts):
    return {"role": "user", "content": list(parts)}


def test_a_question_about_two_images_gets_the_apis_answer(foveal, tiny_stack, tmp_path):
    images, paths = [noise(40, 30, seed) for seed in (1, 2)], [tmp_path / "a.png", tmp_path / "b c"]
    for image, path in zip(images, paths, strict=True):
        image.save(path, "PNG")
    expected = tiny_stack.chat([user(*map(image_part, images), text_part("Which?"))], max_tokens=8)
    for words in (("-i", *paths, "Which?"), ("Which?", "-i", paths[0], "-i", paths[1])):
        done = foveal("chat", "--url", tiny_stack.url, *GREEDY, *words)
        assert (done.failure, done.out) == (None, expected.choices[0].message.content + "\n")
        assert "Cut short" in done.err


def test_a_refusal_is_the_servers_own_line(foveal, tiny_stack):
    done = foveal("chat", "--url", tiny_stack.root, "--max-tokens", 8191, "Hello")
    assert "8192" in done.failure
    assert (done.out, done.failure.count("\n")) == ("", 0)


def test_a_refused_file_is_called_by_its_name(foveal, tiny_stack, tmp_path):
    good, bad = tmp_path / "good.png", tmp_path / "cut short.png"
    noise(64, 64).save(good)
    bad.write_bytes(good.read_bytes()[:-200])
    done = foveal("chat", "--url", tiny_stack.url, "--system", "Be brief.", "-i", good, bad, "--", "What is this?")
    assert f"foveal chat: {bad} cannot be decoded" in done.failure


def test_a_mistyped_file_is_not_taken_for_the_question(foveal, scripted, tmp_path):
    noise(8, 8).save(path := tmp_path / "a.png")
    assert "b.pgn cannot be read: No such file" in foveal("chat", "--url", scripted.url, "-i", path, "b.pgn").failure


def test_piped_lines_are_turns_of_one_conversation(foveal, scripted, monkeypatch, tmp_path):
    noise(8, 8).save(path := tmp_path / "a b.png")
    scripted.answer = stream({"reasoning": "Hm."}, {"content": "Y"}, {"content": "es"})
    monkeypatch.setattr("sys.stdin", io.StringIO(f"One\n\n/add '{path}'\nTwo\n/clear\nThree\n/exit\nFour\n"))
    done = foveal("chat", "--url", scripted.url, "--system", "Be brief")
    assert (done.failure, done.out, done.err) == (None, "Yes\n" * 3, "Hm.\n" * 3)
    system, (_, second, third) = {"role": "system", "content": "Be brief"}, scripted.bodies
    assert second["messages"][:3] == [system, user(text_part("One")), {"role": "assistant", "content": "Yes"}]
    assert [part["type"] for part in second["messages"][3]["content"]] == ["image_url", "text"]
    assert third["messages"] == [system, user(text_part("Three"))]


def test_a_pdfs_text_is_the_prediction_for_the_question_that_it_goes_with(foveal, scripted, monkeypatch, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdfs.numbered(2))
    scripted.answer = stream({"content": "Yes"})
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    assert foveal("chat", "--url", scripted.url, "-i", path).failure is None
    text = {"type": "content", "content": "This is page 1.\nThis is page 2."}
    assert [body.get("prediction") for body in scripted.bodies] == [text, None]


def test_an_answer_that_looped_says_so(foveal, scripted):
    event = json.dumps({"choices": [{"delta": {"content": ". . ."}, "finish_reason": "repetition"}]})
    scripted.answer = stream(end=f"data: {event}\n\ndata: [DONE]\n\n".encode())
    assert "kept repeating itself" in foveal("chat", "--url", scripted.url, "Hello").err


def test_no_text_from_a_server_can_drive_the_terminal(foveal, scripted):
    text, shown = "a\x1b]0;b\x07\x9b2J\rc\b\u202e\t猫\u2028\n", "a\\x1b]0;b\\x07\\x9b2Jc\\x08\\u202e\t猫\u2028\n"
    error = f"data: {json.dumps({'error': {'message': text}})}\n\n".encode()
    scripted.answer = stream({"reasoning": text}, *({"content": letter} for letter in text), end=error)
    done = foveal("chat", "--url", scripted.url, "Hello")
    assert (done.out, done.err, done.failure) == (shown + "\n", shown + "\n", f"foveal chat: {shown}")


def test_half_an_emoji_in_a_question_or_an_answer_does_not_end_the_conversation(foveal, scripted, monkeypatch):
    event = json.dumps({"choices": [{"delta": {"content": "Cut \ud83d"}}]})
    scripted.answer = stream(end=f"data: {event}\n\ndata: [DONE]\n\n".encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("One 😀".encode()[:-2] + b"\nTwo\n"), "utf-8"))
    done = foveal("chat", "--url", scripted.url)
    assert (done.failure, done.out) == (None, "Cut \\ud83d\n" * 2)
    question, answer, _ = scripted.bodies[1]["messages"]
    assert (question, answer["content"]) == (user(text_part("One \udcf0\udc9f")), "Cut \ud83d")


def test_a_character_that_the_output_cannot_encode_is_an_escape(foveal, scripted, monkeypatch):
    scripted.answer = stream({"content": "é😀"})
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "latin-1"))
    assert foveal("chat", "--url", scripted.url, "Hello").failure is None
    assert written.getvalue() == b"\xe9\\U0001f600\n"


def test_a_stream_that_merely_stops_is_a_failure(foveal, scripted):
    scripted.answer = stream({"content": "Half"}, end=b"")
    assert "before the answer was complete" in foveal("chat", "--url", scripted.url, "Hello").failure


def test_the_key_comes_from_the_flag_or_the_servers_variable(foveal, keyed_gateway, monkeypatch):
    ask = "chat", "--url", keyed_gateway.url, "--fields", '{"structured_outputs": {"choice": ["Yes"]}}', "Hello"
    assert "needs a key" in foveal(*ask).failure
    assert foveal(*ask, "--api-key", "sesame").out == "Yes\n"
    monkeypatch.setenv("FOVEAL_API_KEY", "sesame,two")
    assert foveal(*ask).out == "Yes\n"
    assert "refuses this key" in foveal(*ask, "--api-key", "three").failure


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}/v1", "http://me:secret@127.0.0.1:{}/"])
def test_no_server_is_one_line_with_the_remedy(foveal, url):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        failure = foveal("chat", "--url", url.format(port := closed.getsockname()[1]), "Hello").failure
    assert failure.startswith(f"foveal chat: No answer from http://127.0.0.1:{port}/v1 (Connection refused). Start `")


def test_at_a_terminal_an_answer_streams_and_the_talk_outlives_ctrl_c_and_errors(tiny_stack):
    ours, theirs = pty.openpty()
    command = [FOVEAL, "chat", "--url", tiny_stack.url, "--fields", '{"ignore_eos": true}']
    screen = bytearray()

    def shows(text, after=0):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen[after:]

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            eventually(lambda: shows(b"> "))
            os.write(ours, b"/add missing.png\nHello\n")
            eventually(lambda: shows(b"No such file") and shows(b" ", screen.index(b"No such file") + 80))
            process.send_signal(signal.SIGINT)
            eventually(lambda: shows(b"(Stopped.)") and screen.endswith(b"> "))
            os.write(ours, b"\x04")
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
