"""`foveal.LLM`'s sampling features, against transformers and against the server."""

import json
import re

import pytest
import torch

from foveal import LLM, RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from foveal.errors import InvalidRequest
from support.chats import for_openai
from support.engines import words_bias
from support.images import photo
from support.reference import Reference

TURNS = [("user", photo("chelsea"), "What is it?")]
MESSAGES = for_openai(TURNS)
SCHEMA = {
    "type": "object",
    "properties": {"animal": {"enum": ["cat", "dog"]}, "wild": {"type": "boolean"}},
    "required": ["animal", "wild"],
    "additionalProperties": False,
}
SCHEMA_TEXT = r'\{"animal": "(cat|dog)", "wild": (true|false)\}'


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    with LLM(tiny_vlm.folder, dtype="float32", max_model_len=1024) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(tiny_vlm):
    return Reference(tiny_vlm).answer(TURNS, 8)


def answers(llm, **params):
    (result,) = llm.chat(MESSAGES, SamplingParams(**{"temperature": 0, "max_tokens": 8, **params}), use_tqdm=False)
    return result.outputs


def test_logprobs_equal_those_of_transformers(llm, expected):
    (answer,) = answers(llm, logprobs=3)
    reference = expected.logits.log_softmax(-1)
    assert answer.token_ids == expected.token_ids
    for position, row in zip(answer.logprobs, reference, strict=True):
        values, ids = row.topk(3)
        assert list(position) == ids.tolist()
        assert [each.logprob for each in position.values()] == pytest.approx(values.tolist(), abs=1e-4)
        assert [each.rank for each in position.values()] == [1, 2, 3]
    chosen = [position[token] for position, token in zip(answer.logprobs, answer.token_ids, strict=True)]
    assert "".join(each.decoded_token for each in chosen) == expected.text
    assert answer.cumulative_logprob == pytest.approx(reference.max(-1).values.sum().item(), abs=1e-3)
    (plain,) = answers(llm)
    assert (plain.logprobs, plain.cumulative_logprob) == (None, None)


@pytest.mark.parametrize("top", [0, 2])
def test_a_biased_token_is_chosen_and_keeps_the_models_own_logprob_and_rank(llm, expected, top):
    row = expected.logits[0].log_softmax(-1)
    token = row.argsort(descending=True)[29].item()
    (answer,) = answers(llm, logit_bias={token: 100}, logprobs=top)
    assert answer.token_ids == [token] * 8
    first = answer.logprobs[0]
    assert list(first) == [token, *row.topk(top).indices.tolist()]
    assert (first[token].logprob, first[token].rank) == (pytest.approx(row[token].item(), abs=1e-4), 30)


def test_n_gives_different_answers_in_order_that_a_seed_repeats(llm):
    outputs = answers(llm, n=3, best_of=3, temperature=1, seed=5)
    assert [output.index for output in outputs] == [0, 1, 2]
    assert len({output.text for output in outputs}) == 3
    assert answers(llm, n=3, temperature=1, seed=5) == outputs
    assert answers(llm, temperature=1, seed=5) == outputs[:1]


def test_stop_reason_is_the_stop_string_or_token_and_never_the_models_own_end(llm, expected):
    token = expected.token_ids[3]
    text = llm.get_tokenizer().decode(token)
    eos = llm.get_tokenizer().eos_token_id
    for params, reasons in [
        ({}, ("length", None)),
        ({"stop": ["never said", text]}, ("stop", text)),
        ({"stop_token_ids": [token]}, ("stop", token)),
        ({"logit_bias": {eos: 100}}, ("stop", None)),
        ({"logit_bias": {eos: 100}, "stop_token_ids": [eos]}, ("stop", None)),
        ({"logit_bias": {eos: 100}, "stop_token_ids": [eos], "ignore_eos": True}, ("stop", eos)),
    ]:
        (answer,) = answers(llm, **params)
        assert (answer.finish_reason, answer.stop_reason) == reasons, params


def test_min_tokens_puts_off_the_end_but_not_past_the_context(llm):
    eos = llm.get_tokenizer().eos_token_id
    (answer,) = answers(llm, logit_bias={str(eos): 100}, min_tokens=5)
    assert answer.token_ids.index(eos) == 5
    (result,) = llm.generate({"prompt_token_ids": [9] * 1020}, SamplingParams(min_tokens=10))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (4, "length")


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"json": SCHEMA}, SCHEMA_TEXT),
        ({"json": json.dumps(SCHEMA), "disable_any_whitespace": True}, SCHEMA_TEXT),
        ({"regex": r"\d{3}-[a-c]"}, r"\d{3}-[a-c]"),
        ({"choice": ("a cat", "a dog")}, "a cat|a dog"),
        ({"grammar": 'start: "yes" | "no"'}, "yes|no"),
        ({"grammar": 'root ::= "up" | "down"'}, "up|down"),
    ],
)
def test_structured_outputs_hold_for_every_choice_of_chat_and_generate(llm, form, pattern):
    params = SamplingParams(n=2, max_tokens=64, structured_outputs=StructuredOutputsParams(**form))
    for result in (*llm.chat(MESSAGES, params), *llm.generate("Hello", params)):
        for output in result.outputs:
            assert re.fullmatch(pattern, output.text)
            assert output.finish_reason == "stop"


def test_json_object_gives_an_object(llm):
    closing = llm.get_tokenizer().convert_tokens_to_ids(["}", '"', "0"])
    form = StructuredOutputsParams(json_object=True)
    (answer,) = answers(llm, structured_outputs=form, logit_bias=dict.fromkeys(closing, 50), max_tokens=64)
    assert isinstance(json.loads(answer.text), dict)


@pytest.mark.parametrize("form", [None, {"json": SCHEMA}])
def test_answers_equal_the_servers(tiny_vlm, tiny_stack, form):
    shared = {"n": 3, "temperature": 0.8, "seed": 7, "max_tokens": 40, "stop": ["ing"], "logit_bias": {500: 3}}
    extra = {"min_tokens": 2, "structured_outputs": form, "return_token_ids": True}
    reply = tiny_stack.chat(MESSAGES, logprobs=True, top_logprobs=2, extra_body=extra, **shared)
    with LLM(tiny_vlm.folder) as llm:
        structured = form and StructuredOutputsParams(**form)
        outputs = answers(llm, logprobs=2, min_tokens=2, structured_outputs=structured, **shared)
    for output, choice in zip(outputs, reply.choices, strict=True):
        assert (output.text, output.token_ids) == (choice.message.content, choice.token_ids)
        assert output.finish_reason == choice.finish_reason
        assert output.stop_reason == getattr(choice, "stop_reason", None)
        for token, ours, theirs in zip(output.token_ids, output.logprobs, choice.logprobs.content, strict=True):
            assert ours[token].decoded_token == theirs.token
            assert ours[token].logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_chat_template_kwargs_and_tools_reach_the_template(tiny_vlm):
    template = "{{ greeting | default('Hello') }} {% for message in messages %}{{ message.content + '!' }}{% endfor %}"
    tools = [{"type": "function", "function": {"name": "zoom"}}]
    messages = [{"role": "user", "content": "a"}]
    with LLM(tiny_vlm.folder, chat_template=template) as llm:
        assert llm.chat(messages)[0].prompt == "Hello a!"
        assert llm.chat(messages, chat_template_kwargs={"greeting": "Bye"})[0].prompt == "Bye a!"
        assert "zoom" in llm.chat(messages, tools=tools)[0].prompt
        with pytest.raises(InvalidRequest, match="chat_template_kwargs cannot be written as JSON"):
            llm.chat(messages, chat_template_kwargs={"greeting": torch.ones(1)})


def test_half_of_an_emoji_is_served_as_a_replacement_character(llm):
    def run(half):
        params = SamplingParams(temperature=0, max_tokens=2, stop=[f"never {half}"])
        prompt = {"prompt": f"Cut {half}", "cache_salt": half}
        results = *llm.generate(prompt, params), *llm.chat([{"role": "user", "content": f"Cut {half}"}], params)
        return [(result.prompt_token_ids, result.outputs) for result in results]

    assert run("\ud83d") == run("\ufffd")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SamplingParams(n=0), "n must be between"),
        (lambda: SamplingParams(n=1.5), "n must be a whole number"),
        (lambda: SamplingParams(n=2, best_of=3), "best_of is not supported"),
        (lambda: SamplingParams(logprobs=21), "logprobs must be between 0 and 20"),
        (lambda: SamplingParams(min_tokens=17), "at most max_tokens"),
        (lambda: SamplingParams(logit_bias={"cat": 1}), "from token ids to numbers"),
        (lambda: SamplingParams(logit_bias={5: 101}), "between -100 and 100"),
        (lambda: SamplingParams(structured_outputs={"regex": "a"}), "must be a StructuredOutputsParams"),
        (lambda: StructuredOutputsParams(), "exactly one of"),
        (lambda: StructuredOutputsParams(json=SCHEMA, json_object=True), "exactly one of"),
        (lambda: StructuredOutputsParams(choice=[]), "structured_outputs.choice"),
        (lambda: StructuredOutputsParams(choice="yes"), "structured_outputs.choice"),
        (lambda: StructuredOutputsParams(json=dict), "model_json_schema"),
    ],
)
def test_bad_parameters_raise_a_value_error_that_names_the_cause(make, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        make()
    assert isinstance(caught.value, ValueError)


def test_a_grammar_that_does_not_compile_fails_only_its_call(llm, expected):
    with pytest.raises(InvalidRequest) as caught:
        answers(llm, structured_outputs=StructuredOutputsParams(regex="(a"))
    assert caught.value.param == "structured_outputs"
    assert answers(llm)[0].token_ids == expected.token_ids


def test_a_loop_ends_with_vllms_reasons_or_is_banned(llm):
    for detection in (RepetitionDetectionParams(2, 1, 3), {"max_pattern_size": 2, "min_count": 3}):
        (answer,) = answers(llm, logit_bias={500: 100}, repetition_detection=detection)
        assert answer.token_ids == [500] * 3
        assert (answer.finish_reason, answer.stop_reason) == ("repetition", "repetition_detected")
    (answer,) = answers(llm, logit_bias={500: 100}, extra_args={"ngram_size": 3, "whitelist_token_ids": {1, 2}})
    assert [token == 500 for token in answer.token_ids[:4]] == [True, True, True, False]


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"extra_args": {"custom": 1}}, "extra_args.*'custom' is not supported"),
        ({"extra_args": {"ngram_size": object()}}, "whole numbers"),
        ({"repetition_detection": {"max_pattern_size": 2}}, "min_count"),
        ({"prediction": ["a"]}, "must be a string"),
    ],
)
def test_bad_loop_controls_and_predictions_are_refused(params, words):
    with pytest.raises(InvalidRequest, match=words):
        SamplingParams(**params)


def test_a_prediction_changes_no_token_and_is_counted(llm, tiny_vlm):
    params = {"logit_bias": words_bias(tiny_vlm.tokenizer), "temperature": 2, "seed": 1, "max_tokens": 30}
    (plain,) = answers(llm, **params)
    (predicted,) = answers(llm, prediction=plain.text, **params)
    assert (predicted.token_ids, predicted.rejected_prediction_tokens) == (plain.token_ids, 0)
    assert plain.accepted_prediction_tokens == 0 < 20 < predicted.accepted_prediction_tokens
