"""`repetition_detection`, `vllm_xargs` and `prediction` in each wire format, on a whole server."""

import anthropic
import httpx
import openai
import pytest

from foveal.records import MAX_PREDICTION_CHARACTERS
from foveal.v1 import chat_pb2, chat_pb2_grpc, sampling_pb2
from support.engines import words_bias

HELLO = [{"role": "user", "content": "Hello"}]
DETECTION = {"max_pattern_size": 4, "min_count": 5}
ONLY_500 = {"logit_bias": {"500": 100}, "return_token_ids": True}


def loops_counted(stack):
    lines = httpx.get(f"{stack.root}/metrics").text.splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith("foveal_answers_total") and '"repetition"' in x)


def over_grpc(stack, **fields):
    message = chat_pb2.ChatRequest(chat={"messages": [{"role": "user", "parts": [{"text": "Hello"}]}]}, **fields)
    return list(chat_pb2_grpc.ChatServiceStub(stack.channel("gateway")).Chat(message))


def test_a_loop_ends_with_vllms_reasons_and_is_counted(tiny_stack):
    before, fields = loops_counted(tiny_stack), ONLY_500 | {"repetition_detection": DETECTION}
    (chat,) = tiny_stack.chat(HELLO, extra_body=fields).choices
    (text,) = tiny_stack.client.completions.create(model=tiny_stack.model, prompt="A", extra_body=fields).choices
    (streamed,) = list(tiny_stack.chat(HELLO, stream=True, extra_body=fields))[-1].choices
    assert {(x.finish_reason, x.stop_reason) for x in (chat, text, streamed)} == {("repetition", "repetition_detected")}
    assert chat.token_ids == text.token_ids == [500] * 5
    last = over_grpc(tiny_stack, sampling={"logit_bias": {500: 100}, "repetition_detection": DETECTION})[-1]
    assert (last.finish_reason, last.usage.completion_tokens) == (sampling_pb2.FINISH_REASON_REPETITION, 5)
    assert loops_counted(tiny_stack) == before + 4


def test_a_loop_is_unfinished_in_the_other_formats(tiny):
    schema = {"const": " ".join(["cat"] * 30)}
    options = {"model": tiny.model, "extra_body": {"repetition_detection": DETECTION}}
    text = {"format": {"type": "json_schema", "name": "cats", "schema": schema}}
    response = tiny.responses.create(input="Hello", text=text, **options)
    assert (response.status, response.incomplete_details) == ("incomplete", None)
    config = {"format": {"type": "json_schema", "schema": schema}}
    message = tiny.messages.create(messages=HELLO, max_tokens=100, output_config=config, **options)
    assert (message.stop_reason, message.usage.output_tokens < 10) == ("max_tokens", True)
    with pytest.raises(anthropic.BadRequestError, match="'other' is not supported"):
        tiny.messages.create(model=tiny.model, messages=HELLO, max_tokens=1, extra_body={"vllm_xargs": {"other": 1}})


def test_the_ngram_ban_comes_from_vllm_xargs(tiny_stack):
    def banned(**xargs):
        (choice,) = tiny_stack.chat(HELLO, max_tokens=9, extra_body=ONLY_500 | {"vllm_xargs": xargs}).choices
        return [index for index, token in enumerate(choice.token_ids) if token != 500]

    assert banned() == banned(ngram_size=3, whitelist_token_ids=[500]) == []
    assert banned(ngram_size=3) == [3, 6]
    assert banned(ngram_size=3, window_size=3) == [3, 7]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"vllm_xargs": {"ngram_size": 3, "custom": 1}}, "vllm_xargs", "'custom' is not supported"),
        ({"vllm_xargs": {"window_size": 3}}, "vllm_xargs", "need ngram_size"),
        ({"vllm_xargs": {"ngram_size": 0}}, "vllm_xargs.ngram_size", "greater than"),
        ({"vllm_xargs": {"ngram_size": 2, "whitelist_token_ids": ["a"]}}, "vllm_xargs.whitelist_token_ids[0]", "int"),
        ({"repetition_detection": {"max_pattern_size": 3}}, "repetition_detection", "min_count from 2"),
        ({"repetition_detection": DETECTION | {"min_pattern_size": 9}}, "repetition_detection", "min_pattern_size <="),
        ({"repetition_detection": {"max_size": 3}}, "repetition_detection", "'max_size' is not supported"),
        ({"prediction": {"type": "content", "content": [{"type": "image_url"}]}}, "prediction.content[0]", "text"),
    ],
)
def test_a_bad_field_is_refused_by_name(tiny_stack, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        tiny_stack.chat(HELLO, extra_body=fields)
    assert refusal.value.param.startswith(param)


def test_a_prediction_changes_no_text_and_shows_in_the_usage(tiny_stack, tiny_vlm):
    bias = words_bias(tiny_vlm.tokenizer)
    options = {"logit_bias": bias, "temperature": 2, "seed": 1, "max_tokens": 40}
    plain = tiny_stack.chat(HELLO, **options)
    text = plain.choices[0].message.content
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens == 0
    middle = text.index(" ", len(text) // 2)
    parts = [{"type": "text", "text": each} for each in (text[:middle], " a wrong turn", text[middle:])]
    whole = tiny_stack.chat(HELLO, prediction={"type": "content", "content": parts}, **options)
    details = whole.usage.completion_tokens_details
    assert (whole.choices[0].message.content, whole.usage.completion_tokens) == (text, 40)
    assert details.accepted_prediction_tokens > 20
    assert details.rejected_prediction_tokens > 0

    joined = "".join(part["text"] for part in parts)
    options |= {"prediction": {"type": "content", "content": joined}}
    *_, last = tiny_stack.chat(HELLO, stream=True, stream_options={"include_usage": True}, **options)
    assert last.usage.completion_tokens_details == details
    sampling = {"logit_bias": bias, "temperature": 2, "seed": 1, "max_tokens": 40}
    usage = over_grpc(tiny_stack, sampling=sampling, prediction=joined)[-1].usage
    assert usage.accepted_prediction_tokens == details.accepted_prediction_tokens

    cut = tiny_stack.chat(HELLO, stop=text[middle - 20 : middle], **options).usage
    assert 0 < cut.completion_tokens_details.accepted_prediction_tokens <= cut.completion_tokens < 40


def test_a_prediction_that_is_too_long_or_has_several_prompts_is_no_error(tiny_stack):
    options = {"model": tiny_stack.model, "max_tokens": 4, "temperature": 0}
    fields = {"prediction": {"type": "content", "content": "a" * (MAX_PREDICTION_CHARACTERS + 1)}}
    for prompt in ("A", ["A", "B"]):
        plain = tiny_stack.client.completions.create(prompt=prompt, **options)
        assert (
            tiny_stack.client.completions.create(prompt=prompt, extra_body=fields, **options).choices == plain.choices
        )


def test_a_max_tokens_of_the_whole_context_or_more_means_as_many_as_fit(tiny_stack):
    context = tiny_stack.client.models.list().data[0].max_model_len
    options = {"model": tiny_stack.model, "prompt": [5] * (context - 3), "extra_body": {"ignore_eos": True}}
    for max_tokens in (context, 3 * context):
        reply = tiny_stack.client.completions.create(max_tokens=max_tokens, **options)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")
    with pytest.raises(openai.BadRequestError, match="Ask for at most 3"):
        tiny_stack.client.completions.create(max_tokens=context - 1, **options)
