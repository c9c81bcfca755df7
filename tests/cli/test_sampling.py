"""When `foveal chat` and `foveal batch` are greedy, when they sample, and when they keep special tokens."""

import io
import json
import re
from pathlib import Path

import pytest

from support.checkpoints import SMOLVLM
from support.images import noise

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0}


@pytest.fixture
def batch(foveal, tmp_path):
    """Runs a batch of (route, body) pairs, and returns the bodies of their answers."""

    def run(server, requests, *flags):
        lines = [{"custom_id": number, "url": url, "body": body} for number, (url, body) in enumerate(requests)]
        (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        output = tmp_path / "out.jsonl"
        assert foveal("batch", source, "-o", output, "--url", server.url, "--concurrency", 1, *flags).failure is None
        written = list(map(json.loads, output.read_text().splitlines()))
        assert [line["error"] for line in written] == [None] * len(requests)
        return [line["response"]["body"] for line in written]

    return run


@pytest.fixture(params=["chat", "batch line", "batch --fields", "batch folder"])
def sent(request, foveal, batch, scripted, tmp_path):
    """Gives fields to a command in one of the four ways, and returns the fields that reach the server."""

    def run(fields):
        flags = "--url", scripted.url, "--fields", json.dumps(fields)
        if request.param == "chat":
            scripted.answer = lambda _: (200, b"data: [DONE]\n\n")
            assert foveal("chat", *flags, "Hello").failure is None
        elif request.param == "batch line":
            batch(scripted, [("/v1/chat/completions", {"messages": HELLO} | fields)])
        elif request.param == "batch --fields":
            batch(scripted, [("/v1/chat/completions", {"messages": HELLO})], *flags)
        else:
            noise(8, 8).save(image := tmp_path / "a.png")
            assert foveal("batch", image, "-o", tmp_path / "out.jsonl", "--prompt", "What?", *flags).failure is None
        (body,) = scripted.bodies
        return {name: value for name, value in body.items() if name not in ("messages", "stream")}

    return run


@pytest.mark.parametrize(
    ("fields", "added"),
    [
        ({}, GREEDY),
        ({"temperature": None}, GREEDY),
        ({"seed": 7, "repetition_penalty": 1.1}, GREEDY),
        ({"top_p": 1.0, "top_k": -1, "min_p": 0, "n": 1}, GREEDY),
        ({"temperature": 0.7}, {}),
        ({"top_p": 0.9}, {}),
        ({"top_k": 40}, {}),
        ({"min_p": 0.1}, {}),
        ({"n": 2}, {}),
    ],
)
def test_a_request_is_greedy_unless_its_fields_ask_for_sampling(sent, fields, added):
    assert sent(fields) == fields | added


@pytest.mark.parametrize(
    ("fields", "added"),
    [({}, {}), ({"model": None}, {}), ({"model": []}, {}), (GREEDY, {}), ({"model": "greedy"}, GREEDY)],
)
def test_the_card_of_the_requested_model_says_whether_it_samples(sent, scripted, fields, added):
    scripted.cards = [{"id": "scripted", "do_sample": True}, {"id": "greedy", "do_sample": False}]
    assert sent(fields) == fields | added


@pytest.mark.parametrize(
    ("fields", "added"), [({}, {"skip_special_tokens": False}), ({"skip_special_tokens": True}, {})]
)
def test_a_model_that_writes_markup_keeps_its_special_tokens(sent, scripted, fields, added):
    scripted.cards = [{"id": "scripted", "markup": "boxes"}]
    assert sent(fields) == fields | added | GREEDY


def test_a_doctags_model_is_pointed_to_convert_once(foveal, scripted, monkeypatch, tmp_path):
    scripted.cards = [{"id": "scripted", "markup": "doctags"}]
    noise(8, 8).save(image := tmp_path / "a.png")
    runs = [foveal("batch", image, "-o", tmp_path / "out.jsonl", "--prompt", "Read.", "--url", scripted.url)]
    scripted.answer = lambda _: (200, b"data: [DONE]\n\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    runs.append(foveal("chat", "--url", scripted.url))
    assert [run.err.count("`foveal convert`") for run in runs] == [1, 1]


def test_only_routes_that_generate_get_a_temperature(batch, scripted):
    generating = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
    others = ["/tokenize", "/detokenize", "/v1/responses/input_tokens", "/v1/messages/count_tokens"]
    batch(scripted, [(route, {}) for route in generating + others])
    assert scripted.bodies == [GREEDY] * 4 + [{}] * 4


def test_chat_is_greedy_when_the_models_cannot_be_listed(foveal, scripted):
    scripted.healthy = False
    scripted.answer = lambda _: (200, b"data: [DONE]\n\n")
    assert foveal("chat", "--url", scripted.url, "Hello").failure is None
    assert scripted.bodies[0]["temperature"] == 0


def test_by_default_both_commands_give_a_real_servers_greedy_answer(foveal, batch, tiny_stack):
    greedy = tiny_stack.chat(HELLO, max_tokens=16).choices[0].message.content
    assert foveal("chat", "--url", tiny_stack.url, "--max-tokens", 16, "Hello").out == greedy + "\n"
    body = {"messages": HELLO, "max_tokens": 16}
    chat, message, response, sampled = batch(
        tiny_stack,
        [
            ("/v1/chat/completions", body),
            ("/v1/messages", body),
            ("/v1/responses", {"input": HELLO, "max_output_tokens": 16}),
            ("/v1/chat/completions", body | {"top_p": 0.99, "seed": 1}),
        ],
    )
    assert chat["choices"][0]["message"]["content"] == greedy
    assert message["content"][0]["text"] == greedy
    assert response["output"][0]["content"][0]["text"] == greedy
    assert sampled["choices"][0]["message"]["content"] != greedy


def test_the_readmes_example_prints_the_greedy_answer(tiny_stack, tmp_path, monkeypatch, capsys):
    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)[1]
    example = example.replace("http://127.0.0.1:8000/v1", tiny_stack.url).replace(SMOLVLM, tiny_stack.model)
    monkeypatch.chdir(tmp_path)
    noise(40, 30).save("photo.jpg")
    names = {}
    exec(example.replace("stream=True", "stream=True, max_tokens=16"), names)  # Random weights may never stop.
    expected = tiny_stack.chat([{"role": "user", "content": names["content"]}], max_tokens=16)
    assert capsys.readouterr().out == expected.choices[0].message.content
