"""The models of test_conformance.py behind real servers: routes, Redis, a killed LLM, calls and shards.

`make test` runs one model for each mechanism, and `pytest -m ''` runs them all.
"""

import json
import os
import subprocess
import sys
from contextlib import aclosing, closing, contextmanager
from types import SimpleNamespace

import anthropic
import pytest

from foveal.layers.decoder import Decoder
from foveal.services.llm.async_engine import AsyncEngine
from support import stalling_llm
from support.call_formats import FORMATS, with_own_format
from support.conformance import BUILDERS, CAT, TOKENS, Case, Server, for_openai
from support.images import image_part
from support.in_process import InProcessStack
from support.redis_server import RedisServer
from support.sounds import for_renderer
from support.stack import token_ids
from support.stalling_llm import TOKENS_BEFORE_STALL
from support.tools import TOOLS, calls_of, named
from support.waiting import eventually

SAMPLE = {"qwen3_5_moe", "gemma4_e2b", "ministral3", "glm_ocr"}
MODELS = [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.exhaustive) for name in BUILDERS]
WITH_MEDIA = [name for name in BUILDERS if name not in ("qwen3_5_moe_text", "qwen3_moe")]
LIMITS = {"dtype": "float32", "kv_cache_mb": 8, "state_cache_mb": 4, "max_num_seqs": 8, "max_model_len": 1024}
POSSIBLE_CALLS = [("weather", {"city": city}) for city in ("Paris", "Zürich")]
POSSIBLE_CALLS += [("clock", {"utc": utc}) for utc in (True, False)]


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return Case(request.param, folder, with_own_format(request.param, folder))


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def stack(case, redis):
    with InProcessStack(case.checkpoint, redis=redis.url, redis_timeout=30, **LIMITS) as stack:
        yield stack


@pytest.fixture
def own_format(case):
    if case.name not in FORMATS:
        pytest.skip("The model has no call format of its own.")
    return FORMATS[case.name]


@pytest.fixture
def generations(monkeypatch):
    """The LLM's requests and the tokens that it answered with, for routes whose replies have no token ids."""
    generate, seen = AsyncEngine.generate, []

    async def recorded(engine, request):
        seen.append(generation := SimpleNamespace(request=request, token_ids=[]))
        async with aclosing(generate(engine, request)) as responses:
            async for response in responses:
                generation.token_ids += response.token_ids
                yield response

    monkeypatch.setattr(AsyncEngine, "generate", recorded)
    return seen


def ask(stack, case, key, stream=False, **extra):
    extra |= {"return_token_ids": True, "ignore_eos": True, "stop_token_ids": [case.stop]}
    return stack.chat(for_openai(case.chats[key]), max_tokens=TOKENS, logprobs=True, stream=stream, extra_body=extra)


def answer_of(*replies):
    """The tokens and log probabilities in a chat completion, or in its chunks."""
    choices = [reply.choices[0] for reply in replies]
    tokens = [token for choice in choices for token in getattr(choice, "token_ids", None) or ()]
    return tokens, [entry.logprob for choice in choices if choice.logprobs for entry in choice.logprobs.content]


def test_chat_completions_equal_transformers(stack, case):
    for key, expected in case.expected.items():
        assert answer_of(ask(stack, case, key)) == expected, key
        assert answer_of(*ask(stack, case, key, stream=True)) == expected, key


def test_grpc_chat_equals_transformers(stack, case):
    options = {"cache_salt": "grpc", "ignore_eos": True, "max_tokens": TOKENS, "stop_token_ids": [case.stop]}
    for key, (tokens, _) in case.expected.items():
        assert token_ids(stack.chat_over_grpc(for_renderer(case.chats[key]), **options)) == tokens, key


def test_completions_equal_transformers(stack, case):
    prompt = list(case.requests["text"].prompt.token_ids)
    options = {"model": stack.model, "temperature": 0, "max_tokens": TOKENS}
    extra = {"return_token_ids": True, "add_special_tokens": False, "ignore_eos": True, "stop_token_ids": [case.stop]}
    for given in (prompt, case.tokenizer.decode(prompt)):
        reply = stack.client.completions.create(prompt=given, extra_body=extra, **options)
        assert reply.choices[0].token_ids == case.expected["text"][0]


def through_responses(stack, case, stream):
    ((_, *parts),) = case.chats["image"]
    url = image_part(CAT)["image_url"]["url"]
    content = [
        {"type": "input_text", "text": x} if isinstance(x, str) else {"type": "input_image", "image_url": url}
        for x in parts
    ]
    options = {"model": stack.model, "temperature": 0, "max_output_tokens": TOKENS, "stream": stream}
    reply = stack.client.responses.create(input=[{"role": "user", "content": content}], **options)
    reply = list(reply)[-1].response if stream else reply
    return "".join(part.text for item in reply.output for part in item.content), reply.usage.output_tokens


def through_messages(stack, case, stream):
    ((_, *parts),) = case.chats["image"]
    kind, _, data = image_part(CAT)["image_url"]["url"].removeprefix("data:").partition(";base64,")
    image = {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}
    content = [{"type": "text", "text": x} if isinstance(x, str) else image for x in parts]
    options = {"model": stack.model, "max_tokens": TOKENS, "extra_body": {"temperature": 0}}
    options["messages"] = [{"role": "user", "content": content}]
    if "gemma" not in case.name:  # Thinking is off by default on this route. Of the templates, only Gemma's agrees.
        options["thinking"] = {"type": "adaptive"}
    with anthropic.Anthropic(base_url=stack.root, api_key="none", max_retries=0) as client:
        if stream:
            with client.messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**options)
    return "".join(getattr(block, block.type) for block in reply.content), reply.usage.output_tokens


@pytest.mark.parametrize("route", [through_responses, through_messages])
def test_responses_and_anthropic_messages_equal_transformers(stack, case, generations, route):
    tokens, _ = case.expected["image"]
    for stream in (False, True):
        text, count = route(stack, case, stream)
        generation = generations.pop()
        assert generation.request.prompt.token_ids == case.requests["image"].prompt.token_ids
        assert (generation.token_ids, count) == (tokens, len(tokens))
        assert text.strip() == case.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def test_embeddings_from_redis_give_the_answers_of_transformers(stack, case, redis):
    if case.name not in WITH_MEDIA:
        pytest.skip("The model has no tower.")
    keys = [key for key in ("image", "video", "audio") if key in case.chats]
    before = stack.counters("encoder")["tiles_encoded"]
    for key in keys:
        ask(stack, case, key, cache_salt="redis")
    assert stack.counters("encoder")["tiles_encoded"] >= before + len(keys)
    eventually(lambda: all(redis.client.ttl(key) > 3600 for key in redis.client.scan_iter()))  # No lease is left.

    with InProcessStack(case.checkpoint, redis=redis.url, redis_timeout=30, **LIMITS) as second:
        for key in keys:
            assert answer_of(ask(second, case, key, cache_salt="redis")) == case.expected[key], key
        counters = second.counters("encoder")
    assert (counters["tiles_encoded"], counters["items_decoded"], counters["memory_hits"]) == (0, 0, 0)
    assert counters["items_cached"] == len(keys)
    assert counters["redis_hits"] >= 2 * len(keys)  # An item's list of tiles, and each tile.


@contextmanager
def stalling_process(stack):
    flags = LIMITS | {"port": stack.ports["llm"], "encoder": stack.addresses["encoder"], "stream_interval_ms": 0}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    command = [sys.executable, "-P", stalling_llm.__file__, "llm", stack.model, *flags]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        try:
            yield process
        finally:
            process.kill()


def test_an_answer_goes_on_with_the_same_tokens_after_the_llm_is_killed(stack, case, generations):
    key = "video" if "video" in case.chats else "image"
    chunks = []
    stack.stop("llm")
    try:
        with stalling_process(stack) as process:
            stream = ask(stack, case, key, stream=True)
            while len(answer_of(*chunks)[0]) < TOKENS_BEFORE_STALL:
                chunks.append(next(stream))
            assert process.poll() is None
    finally:
        stack.start("llm")
    assert answer_of(*chunks, *stream) == case.expected[key]
    (resumed,) = generations
    assert resumed.token_ids == case.expected[key][0][TOKENS_BEFORE_STALL:]


def call_tools(stack, case, thinking=True, **options):
    """The reasoning, text, calls, finish reason and tokens of an answer about the image, equal streamed and not."""
    extra = {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": thinking}}
    options = {"tools": TOOLS, "max_tokens": 250, "extra_body": extra} | options
    messages = for_openai(case.chats["image"])
    (choice,) = stack.chat(messages, **options).choices
    message = choice.message
    reasoning, content = getattr(message, "reasoning", None) or "", message.content or ""

    chunks = [chunk.choices[0] for chunk in stack.chat(messages, stream=True, **options)]
    assert "".join(getattr(chunk.delta, "reasoning", None) or "" for chunk in chunks) == reasoning
    assert "".join(chunk.delta.content or "" for chunk in chunks) == content
    assert chunks[-1].finish_reason == choice.finish_reason
    streamed = {}
    for piece in (piece for chunk in chunks for piece in chunk.delta.tool_calls or ()):
        streamed.setdefault(piece.index, [piece.function.name, ""])[1] += piece.function.arguments or ""
    assert [(name, json.loads(arguments)) for name, arguments in streamed.values()] == calls_of(message)
    written = case.tokenizer.decode(choice.token_ids)
    return SimpleNamespace(
        reasoning=reasoning, content=content, calls=calls_of(message), finish=choice.finish_reason, written=written
    )


def steering(case, own_format, mark):
    """Options that make a random model open its reasoning, write a few tildes and then `mark`, and stop when it may."""
    biases = {"~": 60, mark: 50, case.tokenizer.eos_token: 30, own_format.think: 20}
    ids = {str(case.tokenizer.convert_tokens_to_ids(token)): bias for token, bias in biases.items()}
    return {"logit_bias": ids, "frequency_penalty": 2}


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_reasoning_and_two_calls_in_the_models_own_format_reach_the_client(
    stack, case, own_format, monkeypatch, tool_choice
):
    script = [*case.tokenizer.encode(own_format.answer, add_special_tokens=False), case.tokenizer.eos_token_id]
    logits, written = Decoder.logits, []

    def reciting(*arguments):
        rows = logits(*arguments).clone()
        for row in rows:
            written.append(script[len(written) % len(script)])
            row[written[-1]] += 100
        return rows

    monkeypatch.setattr(Decoder, "logits", reciting)
    answer = call_tools(stack, case, tool_choice=tool_choice)
    assert answer.written == own_format.answer + case.tokenizer.eos_token
    assert (answer.reasoning, answer.content, answer.finish) == ("Hm.", "", "tool_calls")
    assert answer.calls == [("weather", {"city": "Zürich"}), ("clock", {"utc": True})]


@pytest.mark.parametrize("name", [None, "weather", "clock"])
def test_a_grammar_makes_a_random_model_call_a_tool_after_it_thinks(stack, case, own_format, name):
    choice = named(name) if name else "required"
    answer = call_tools(stack, case, tool_choice=choice, **steering(case, own_format, own_format.think_end))
    assert (set(answer.reasoning), answer.content, answer.finish) == ({"~"}, "", "tool_calls")
    (call,) = answer.calls
    assert call in [each for each in POSSIBLE_CALLS if name in (None, each[0])]
    assert own_format.call + own_format.head.format(call[0]) in answer.written


def test_a_strict_tool_gets_valid_arguments_after_prose(stack, case, own_format):
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    options = steering(case, own_format, own_format.call)
    answer = call_tools(stack, case, thinking=False, tools=strict, parallel_tool_calls=False, **options)
    assert (answer.reasoning, set(answer.content), answer.finish) == ("", {"~"}, "tool_calls")
    (call,) = answer.calls
    assert call in POSSIBLE_CALLS


def test_a_response_format_applies_after_the_reasoning(stack, case, own_format):
    schema = {"type": "json_schema", "json_schema": {"name": "side", "schema": {"enum": ["left", "right"]}}}
    options = steering(case, own_format, own_format.think_end)
    answer = call_tools(stack, case, tools=None, response_format=schema, **options)
    assert (set(answer.reasoning), answer.calls, answer.finish) == ({"~"}, [], "stop")
    assert json.loads(answer.content) in ("left", "right")


def test_two_shards_equal_transformers(case):
    server = Server(case, tensor_parallel_size=2, one_process=True)
    with closing(server.engine):
        assert server.generate(case.requests.values(), every=3) == case.answers
