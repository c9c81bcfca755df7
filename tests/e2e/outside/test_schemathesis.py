"""Schemathesis, on the server's own OpenAPI document. For a long run, set FUZZ_EXAMPLES, and perhaps FUZZ_SEED."""

import os
import re
from contextlib import suppress
from statistics import fmean

import hypothesis
import pytest
import requests
import schemathesis
from schemathesis import GenerationMode

from support.images import image_part, noise
from support.retrievers import tiny_retriever
from support.stack import Stack

EXAMPLES, SEED = int(os.environ.get("FUZZ_EXAMPLES", 4)), int(os.environ.get("FUZZ_SEED", 0))
IMAGE = image_part(noise(8, 8))["image_url"]["url"]
CHAT = [{"role": "user", "content": [image_part(IMAGE, "low")]}]
HELLO = [{"role": "user", "content": "Hello"}]
# Each route that takes a body, with the fields that stand in for any that a generated one lacks.
PLAIN = {
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": HELLO},
    "/v1/responses/input_tokens": {"input": HELLO},
    "/v1/messages": {"messages": HELLO},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"messages": CHAT},
    "/detokenize": {"tokens": [1]},
}
RERANK = {"query": "Hello", "documents": [{"image": IMAGE}]}
SCORE = {"queries": "Hello", "documents": [{"image": IMAGE}]}
SEARCH = {
    "/v1/embeddings": {"input": [CHAT, "Hello"]},
    "/pooling": {"input": CHAT},
    "/v1/rerank": RERANK,
    "/v2/rerank": RERANK,
    "/rerank": RERANK,
    "/score": SCORE,
    "/v1/score": SCORE,
}
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def without_links(request):
    """The last step before the wire, so that no generated URL makes the server look up a host or open a file."""
    if body := request.body:
        request.body = re.sub(rb"(?i)https?:|file:", b"data:", body.encode() if isinstance(body, str) else body)
    return request


def brief(body):
    """A random model writes until its context is full, so a limit that is absent or valid is lowered."""
    if not isinstance(body, dict):
        return body
    limits = {name: body.get(name) for name in LIMITS}
    return body | {name: 4 for name, n in limits.items() if n is None or (isinstance(n, int | float) and 4 < n < 2**31)}


def with_images(value, key=None):
    """A copy, with an image in place of each URL."""
    match value:
        case {"type": "image_url" | "input_image"} if not value.get("image_url"):
            return value | {"image_url": IMAGE}
        case dict():
            return {name: with_images(item, name) for name, item in value.items()}
        case list():
            return [with_images(item, key) for item in value]
    return IMAGE if isinstance(value, str) and key in ("url", "image", "image_url", "video_url", "video") else value


def blamed(body, response):
    """The object or list, and the key in it, of the value that a refusal names. If it names none, of the last field."""
    error = response.json()["error"]
    place, value = (body, next(reversed(body))), body
    with suppress(LookupError, TypeError):
        for step in re.findall(r"\w+", error.get("param") or error["message"].split()[0]):
            if not isinstance(value, dict | list):
                break
            key = int(step) if isinstance(value, list) and step.isdigit() else step
            place, value = (value, key), value[key]
    return place


def checked(response):
    """A stream that has begun tells of a fault in its last event, and not in its status."""
    failed = response.status_code >= 500 or re.search(r'"(server|api)_error"', response.text)
    assert not failed, f"{response.url} answered {response.text} to {response.request.body}"
    return response


def is_answered_once_mended(body, operation, session):
    """Few generated bodies get past the first check. So take out what is refused, until the rest is answered."""
    body = with_images(body)
    body.pop("model", None)  # Its refusal names no field.
    while body:
        whole = brief((PLAIN | SEARCH)[operation.path] | body)
        response = checked(session.post(operation.base_url.rstrip("/") + operation.path, json=whole))
        if response.ok:
            return True
        holder, key = blamed(body, response)
        del holder[key]
    return False


def exercise(operation, mode, session):
    """For each generated case, whether some part of its body was answered."""
    answered = []

    @hypothesis.seed(SEED)
    @hypothesis.settings(max_examples=EXAMPLES, phases=[hypothesis.Phase.generate])  # Shrinking would take minutes.
    @hypothesis.given(operation.as_strategy(mode))
    def run(case):
        body = case.body
        case.body = brief(body)
        checked(case.call(session=session, auth=without_links, timeout=600))
        answered.append(isinstance(body, dict) and is_answered_once_mended(body, operation, session))

    run()
    return answered


def test_no_request_to_any_route_is_a_fault_of_the_server(tiny_stack):
    document = schemathesis.openapi.from_url(tiny_stack.root + "/openapi.json")
    operations = [result.ok() for result in document.get_all_operations()]
    others = {"/v1/models", "/v1/models/{name}", "/health"}
    assert {operation.path for operation in operations} == {*PLAIN, *SEARCH, *others}
    # A chat model reads a search route's body and then refuses it, so a route of each family is enough.
    operations = [each for each in operations if each.path not in ("/v2/rerank", "/rerank", "/v1/score", "/pooling")]
    before, shares = tiny_stack.counters("llm")["generated_tokens"], {}
    with requests.Session() as session:
        session.auth, session.trust_env = without_links, False
        for operation in operations:
            answered = exercise(operation, GenerationMode.POSITIVE, session)
            if operation.path in PLAIN:
                shares[operation.path] = fmean(answered + exercise(operation, GenerationMode.NEGATIVE, session))
    assert all(shares.values()), shares
    assert fmean(shares.values()) > 0.5, shares
    assert tiny_stack.counters("llm")["generated_tokens"] - before >= 4 * EXAMPLES


@pytest.mark.exhaustive
def test_no_request_to_an_embedding_model_is_a_fault_of_the_server(tmp_path):
    with Stack(tiny_retriever("qwen3-vl-embedding", tmp_path).folder) as stack, requests.Session() as session:
        session.auth, session.trust_env = without_links, False
        document = schemathesis.openapi.from_url(stack.root + "/openapi.json")
        for path in SEARCH:
            answered = [each for mode in GenerationMode for each in exercise(document[path]["POST"], mode, session)]
            assert any(answered), path
        assert "Traceback" not in stack.stderr


def test_a_chat_model_says_which_routes_it_serves_in_place_of_search(tiny_stack):
    assert tiny_stack.client.models.list().data[0].kind == "chat"
    for path, body in SEARCH.items():
        response = requests.post(tiny_stack.root + path, json=body, timeout=60)
        assert response.status_code == 400
        assert "Use /v1/chat/completions" in response.json()["error"]["message"]
