import json
from itertools import groupby

import httpx
import openai
import pytest

from foveal.errors import Unavailable
from support.dialects import BUSY, CHAT, CHAT_TOOLS, FIRST, LEFT, RIGHT, SECOND, ZOOM, Verdict, call
from support.images import image_part, text_part

TOOLS = [{"type": "function", **ZOOM}]
WAVE = {"type": "function", "name": "wave", "parameters": {"type": "object", "properties": {}}}


def text(words):
    return {"type": "input_text", "text": words}


def picture(url, **fields):
    return {"type": "input_image", "image_url": url, **fields}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


INPUT = [
    {"type": "message", "role": "user", "content": [picture(FIRST), text("What is it?")]},
    {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "It is small."}]},
    {"role": "assistant", "content": [{"type": "output_text", "text": "I will look.", "annotations": []}]},
    {"type": "function_call", "call_id": "a", "name": "zoom", "arguments": LEFT},
    {"type": "function_call", "call_id": "b", "name": "zoom", "arguments": RIGHT},
    {"type": "function_call_output", "call_id": "a", "output": [text("Here:"), picture(SECOND)]},
    {"type": "function_call_output", "call_id": "b", "output": "Error: no right side"},
    {"role": "user", "content": "Well?"},
]


def create(clients, given="Hello", **options):
    return clients.responses.create(model=clients.model, input=given, **{"temperature": 0, **options})


def said(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True, warnings=False) for item in response.output]


@pytest.mark.parametrize(
    ("ours", "chat"),
    [
        ({"input": "Hello"}, {"messages": [{"role": "user", "content": "Hello"}]}),
        (
            {"input": [{"role": "developer", "content": "Be brief."}, *user(picture(FIRST, detail="low"), text("Hm"))]},
            {"messages": [CHAT[0], *user(image_part(FIRST, "low"), text_part("Hm"))]},
        ),
        ({"input": INPUT, "instructions": "Be brief.", "tools": TOOLS}, {"messages": CHAT, "tools": CHAT_TOOLS}),
        ({"input": INPUT, "tools": TOOLS, "tool_choice": "none"}, {"messages": CHAT[1:]}),
    ],
)
def test_the_prompt_and_the_answer_are_those_of_chat_completions(tiny, ours, chat):
    expected = tiny.chat.create(model=tiny.model, temperature=0, max_tokens=8, **chat)
    response = tiny.responses.create(model=tiny.model, temperature=0, max_output_tokens=8, **ours)
    assert response.output_text == expected.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.usage.prompt_tokens, 8)
    assert response.usage.input_tokens_details.cached_tokens // 16 == (expected.usage.prompt_tokens - 1) // 16
    assert tiny.responses.input_tokens.count(model=tiny.model, **ours).input_tokens == expected.usage.prompt_tokens
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    with tiny.responses.stream(model=tiny.model, temperature=0, max_output_tokens=8, **ours) as stream:
        events = list(stream)
    assert events[-1].type == "response.incomplete"
    assert said(events[-1].response) == said(response)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text


def test_a_template_with_tools_and_thinking_gets_the_same_prompt_too(scripted):
    scripted.script.say("Yes.")
    scripted.chat.create(model="", messages=CHAT, tools=CHAT_TOOLS)
    expected = scripted.script.request.prompt
    create(scripted, INPUT, instructions="Be brief.", tools=TOOLS)
    assert scripted.script.request.prompt == expected
    assert "<think>It is small.</think>" in scripted.script.prompt
    create(scripted, reasoning={"effort": "none"})
    assert scripted.script.prompt.endswith("<think></think>")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"zoom", "wave"}),
        ({"type": "function", "name": "zoom"}, {"zoom"}),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "wave"}]}, {"wave"}),
    ],
)
def test_a_tool_loop_of_two_turns(tiny, choice, names):
    items, tools = user(picture(FIRST), text("Look.")), [*TOOLS, WAVE]
    first = create(tiny, items, tools=tools, tool_choice=choice, parallel_tool_calls=False, max_output_tokens=200)
    (made,) = first.output
    assert (first.status, first.to_dict()["tool_choice"]) == ("completed", choice)
    assert made.name in names
    assert made.arguments in ((LEFT, RIGHT) if made.name == "zoom" else ("{}",))

    items += [*first.output, {"type": "function_call_output", "call_id": made.call_id, "output": [picture(SECOND)]}]
    second = create(tiny, items, tools=tools, max_output_tokens=4)
    assert second.output_text
    assert second.usage.input_tokens > first.usage.total_tokens


def test_parse_gives_an_object_whole_or_streamed(tiny):
    options = {"model": tiny.model, "input": user(picture(FIRST)), "text_format": Verdict, "temperature": 0}
    whole = tiny.responses.parse(**options)
    assert isinstance(whole.output_parsed, Verdict)
    with tiny.responses.stream(**options) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    free = create(tiny, text={"format": {"type": "json_object"}}, max_output_tokens=3)
    assert free.output_text.startswith("{")


def test_logprobs_are_those_of_chat_completions(tiny):
    options = {"model": tiny.model, "temperature": 0, "top_logprobs": 2}
    expected = tiny.chat.create(messages=user(text_part("Hello")), logprobs=True, max_tokens=5, **options)
    options |= {"input": "Hello", "include": ["message.output_text.logprobs"], "max_output_tokens": 5}
    found, wanted = tiny.responses.create(**options).output[0].content[0].logprobs, expected.choices[0].logprobs.content
    assert [[top.bytes for top in each.top_logprobs] for each in found] == [
        [top.bytes for top in each.top_logprobs] for each in wanted
    ]
    events = tiny.responses.create(stream=True, **options)
    streamed = [place for event in events if event.type == "response.output_text.delta" for place in event.logprobs]
    assert [each.logprob for each in streamed] == pytest.approx([each.logprob for each in wanted], abs=1e-4)


@pytest.mark.parametrize("group", [1, 7, 1000])
def test_thinking_text_and_calls_are_items_however_tokens_are_grouped(scripted, group):
    scripted.script.say(BUSY, group)
    whole = create(scripted, tools=TOOLS)
    thought, message, *calls = whole.output
    assert (thought.content[0].text, message.content[0].text) == ("Both sides.", "I will look 🙂")
    assert [each.arguments for each in calls] == [LEFT, RIGHT]
    assert len({item.id for item in whole.output} | {each.call_id for each in calls}) == 6
    spent = scripted.script.tokenizer.encode("<think>\nBoth sides.\n</think>")
    assert whole.usage.output_tokens_details.reasoning_tokens == len(spent)

    events = list(create(scripted, tools=TOOLS, stream=True))
    assert said(events[-1].response) == said(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    assert [name.removeprefix("response.") for name, _ in groupby(event.type for event in events)] == [
        *("created", "in_progress"),
        *(
            name
            for kind in ("reasoning_text", "output_text")
            for name in (
                *("output_item.added", "content_part.added", f"{kind}.delta"),
                *(f"{kind}.done", "content_part.done", "output_item.done"),
            )
        ),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done") * 2,
        "completed",
    ]
    deltas = groupby((event for event in events if event.type.endswith(".delta")), lambda event: event.item_id)
    assert ["".join(event.delta for event in run) for _, run in deltas] == [
        "Both sides.",
        "I will look 🙂",
        LEFT,
        RIGHT,
    ]


def test_parsed_output_can_be_sent_back_as_it_is(scripted):
    scripted.script.say(BUSY)
    with scripted.responses.stream(model="", input="Hello", tools=TOOLS) as stream:
        output = stream.get_final_response().output
    create(scripted, [*output, {"type": "function_call_output", "call_id": output[2].call_id, "output": "ok"}])
    assert scripted.script.prompt.startswith("<assistant><think>Both sides.</think>I will look 🙂<tool_call>call_")
    assert scripted.script.prompt.endswith(f"</tool_call><tool {output[2].call_id}>ok<assistant>")


def test_only_the_item_that_was_cut_off_is_incomplete(scripted):
    scripted.script.say(f"Look.\n{call(LEFT)}")
    response = create(scripted, tools=TOOLS, max_output_tokens=len(scripted.script.ids) - 9)
    assert [item.status for item in response.output] == ["completed", "incomplete"]
    assert LEFT.startswith(response.output[1].arguments)


def test_an_empty_answer_is_still_a_message(scripted):
    scripted.script.say("")
    assert create(scripted).output[0].content[0].text == ""


def test_a_failure_in_a_stream_is_raised_and_ends_the_response(scripted):
    scripted.script.say("So far so", then=Unavailable("The LLM is gone."))
    with pytest.raises(openai.APIError, match="The LLM is gone"):
        list(create(scripted, stream=True))
    with scripted.responses.with_streaming_response.create(model="", input="Hello", stream=True) as raw:
        last = json.loads(raw.text().split("data: ")[-1])
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
    with pytest.raises(openai.InternalServerError, match="503"):
        create(scripted)


def test_a_number_that_json_lacks_is_not_echoed(scripted):
    scripted.script.say("Yes.")
    body = '{"input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": {"maximum": 1e999}}]}'
    reply = httpx.post(f"{scripted.root}/v1/responses", content=body, headers={"x-api-key": "secret"})
    assert reply.json()["tools"][0]["parameters"] == {"maximum": None}


def result(*parts):
    return [{"type": "function_call_output", "call_id": "a", "output": list(parts)}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
        ({"prompt": {"id": "p"}}, "prompt", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stores nothing"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "web_search_call"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        ({"input": []}, "input", "at least one"),
        ({"input": user(*[text("")] * 10_000)}, "input", "more than 10000"),
        ({"input": user({"type": "input_image", "file_id": "f"})}, "input[0].content[0].file_id", "no files"),
        ({"input": user({"type": "input_audio", "file_id": "f"})}, "input[0].content[0].file_id", "no files"),
        ({"input": user({"type": "input_audio"})}, "input[0].content[0]", "The audio at .* no data"),
        ({"input": user({"type": "input_file", "file_id": "f"})}, "input[0].content[0].file_id", "no files"),
        ({"input": user(text("a"), {"type": "input_image"})}, "input[0].content[1]", "no data"),
        ({"input": result({"type": "input_text"})}, "input[0].output[0].text", "required"),
        ({"input": result(picture("data:image/png;base64,AAAA"))}, "input[0].output[0]", "The image at"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "function"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "function"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "not among"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice.tools", "required"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format", "cannot be used"),
        ({"max_output_tokens": 8191}, "max_output_tokens", "max_output_tokens is"),
        ({"temperature": -1}, "temperature", "between"),
    ],
)
def test_a_refusal_names_the_clients_own_field(tiny, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        create(tiny, stream=True, extra_body=fields)
    assert refusal.value.param == param


def test_fields_that_change_nothing_are_accepted(tiny):
    idle = {"store": True, "background": False, "previous_response_id": None, "truncation": "disabled", "user": "u"}
    response = create(tiny, max_output_tokens=1, include=["reasoning.encrypted_content"], metadata={"a": "b"}, **idle)
    assert response.metadata == {"a": "b"}


def test_a_seed_and_a_salt_are_obeyed(tiny):
    options = {"given": "Some words. " * 20, "temperature": 1, "max_output_tokens": 6}
    first, second, third = (
        create(tiny, extra_body={"seed": seed, "cache_salt": salt}, **options)
        for seed, salt in [(1, "responses"), (1, "responses again"), (2, "responses")]
    )
    assert first.output_text == second.output_text != third.output_text
    assert second.usage.input_tokens_details.cached_tokens == 0 < third.usage.input_tokens_details.cached_tokens
