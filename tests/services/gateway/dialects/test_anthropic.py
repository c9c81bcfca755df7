import json
import re
from itertools import groupby

import anthropic
import pytest

from foveal.errors import DeadlineExceeded, Unavailable
from support.dialects import BUSY, CHAT, CHAT_TOOLS, FIRST, LEFT, RIGHT, SCHEMA, SECOND, ZOOM, Verdict, call
from support.images import text_part as text

CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": "zoom", "description": ZOOM["description"], "input_schema": SCHEMA, **CACHED}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
GREEDY = {"extra_body": {"temperature": 0}}


def picture(url):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


HELLO = [{"role": "user", "content": "Hello"}]
MESSAGES = [
    *user(picture(FIRST)),
    *user(text("What is it?") | CACHED),
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "It is small.", "signature": "x"},
            {"type": "redacted_thinking", "data": "x"},
            text("I will look."),
            {"type": "tool_use", "id": "a", "name": "zoom", "input": {"side": "left"}},
            {"type": "tool_use", "id": "b", "name": "zoom", "input": {"side": "right"}},
        ],
    },
    *user(
        {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": [text("Here:"), {"type": "image", "source": {"type": "url", "url": SECOND}}],
        },
        {"type": "tool_result", "tool_use_id": "b", "content": "no right side", "is_error": True},
        text("Well?"),
    ),
]
BEGUN = [*HELLO, {"role": "assistant", "content": "Once upon a"}]


def create(clients, **options):
    return clients.messages.create(**{"model": clients.model, "messages": HELLO, "max_tokens": 200} | GREEDY | options)


def both_ways(clients, **options):
    """Request a message both whole and streamed, and check that the two agree. Returns it with the stream's events."""
    options = {"model": clients.model, "messages": HELLO, "max_tokens": 200} | GREEDY | options
    whole = clients.messages.create(**options)
    with clients.messages.stream(**options) as stream:
        events, streamed = list(stream), stream.get_final_message()
    ids = {"id": True, "content": {"__all__": {"id"}}}
    assert streamed.model_dump(exclude=ids, exclude_none=True) == whole.model_dump(exclude=ids, exclude_none=True)
    return whole, [event for event in events if event.type.startswith(("message", "content_block"))]


@pytest.mark.parametrize(
    ("ours", "chat"),
    [
        ({"messages": HELLO, "system": "Be brief."}, {"messages": [CHAT[0], *HELLO]}),
        (
            {"messages": MESSAGES, "system": [text("Be brief.") | CACHED], "tools": TOOLS},
            {"messages": CHAT, "tools": CHAT_TOOLS},
        ),
        ({"messages": MESSAGES, "tools": TOOLS, "tool_choice": {"type": "none"}}, {"messages": CHAT[1:]}),
        ({"messages": BEGUN}, {"messages": BEGUN, "extra_body": {"continue_final_message": True}}),
        ({"messages": [*HELLO, {"role": "assistant", "content": ""}]}, {"messages": HELLO}),
        ({"messages": [*HELLO, {"role": "assistant", "content": [text("")]}]}, {"messages": HELLO}),
        ({"messages": [*BEGUN, *user()]}, {"messages": [*BEGUN, *user()]}),
    ],
)
def test_the_prompt_and_the_answer_are_those_of_chat_completions(tiny, ours, chat):
    expected = tiny.chat.create(model=tiny.model, temperature=0, max_tokens=8, **chat)
    message, _ = both_ways(tiny, max_tokens=8, **ours)
    usage, tokens = message.usage, expected.usage.prompt_tokens
    assert [block.text for block in message.content] == [expected.choices[0].message.content]
    assert (message.stop_reason, usage.output_tokens) == ("max_tokens", 8)
    assert usage.cache_read_input_tokens == tokens - usage.input_tokens
    assert usage.cache_read_input_tokens // 16 == (tokens - 1) // 16
    assert tiny.messages.count_tokens(model=tiny.model, **ours).input_tokens == tokens


def test_a_template_with_tools_and_thinking_gets_the_same_prompt_too(scripted):
    scripted.script.say("Yes.")
    scripted.chat.create(model="", messages=CHAT, tools=CHAT_TOOLS)
    expected = scripted.script.request.prompt
    create(scripted, messages=MESSAGES, system="Be brief.", tools=TOOLS, thinking=THINKING)
    assert scripted.script.request.prompt == expected


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "zoom"}]
)
def test_a_tool_loop_of_two_turns(tiny, choice):
    messages = user(picture(FIRST), text("Look."))
    first = create(tiny, messages=messages, tools=TOOLS, tool_choice=choice)
    (use,) = first.content
    assert (first.stop_reason, use.name) == ("tool_use", "zoom")
    assert json.dumps(use.input) in (LEFT, RIGHT)

    result = {"type": "tool_result", "tool_use_id": use.id, "content": [picture(SECOND)]}
    messages += [{"role": first.role, "content": first.content}, *user(result)]
    second = create(tiny, messages=messages, tools=TOOLS, max_tokens=4)
    assert second.content[0].text
    assert second.usage.cache_read_input_tokens > 0


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner_falls_back_from_a_thread_to_the_whole_conversation(scripted, stream):
    @anthropic.beta_tool
    def zoom(side: str) -> str:
        """Look closer."""
        scripted.script.say("A cat.")
        return f"Whiskers on the {side}"

    scripted.script.say(call(LEFT))
    runner = scripted.anthropic.beta.messages.tool_runner(
        model="scripted", max_tokens=99, tools=[zoom], messages=HELLO, stream=stream
    )
    assert runner.until_done().content[0].text == "A cat."
    assert re.search("Look closer.*<user>Hello.*<tool_call>.*Whiskers on the left", scripted.script.prompt)


def test_parse_gives_an_object_whole_or_streamed(tiny):
    options = {"model": tiny.model, "messages": user(picture(FIRST)), "output_format": Verdict, "max_tokens": 99}
    whole = tiny.messages.parse(**options, **GREEDY)
    assert isinstance(whole.parsed_output, Verdict)
    assert whole.stop_reason == "end_turn"
    with tiny.messages.stream(**options, **GREEDY) as stream:
        assert stream.get_final_message().parsed_output == whole.parsed_output


@pytest.mark.parametrize("group", [1, 7, 1000])
def test_thinking_text_and_calls_are_blocks_however_tokens_are_grouped(scripted, group):
    scripted.script.say(BUSY, group)
    message, events = both_ways(scripted, tools=TOOLS, thinking=THINKING)
    thought, prose, *uses = message.content
    assert (thought.thinking, prose.text, message.stop_reason) == ("Both sides.", "I will look 🙂", "tool_use")
    assert [json.dumps(use.input) for use in uses] == [LEFT, RIGHT]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    order = [name for name, _ in groupby(event.type for event in events)]
    assert order == ["message_start", *block * 4, "message_delta", "message_stop"]


def test_there_is_no_thinking_and_no_second_call_if_none_is_wanted(scripted):
    scripted.script.say(BUSY)
    message, _ = both_ways(scripted, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [block.type for block in message.content] == ["text", "tool_use"]
    assert scripted.script.prompt.endswith("<think></think>")


def test_a_call_that_is_cut_off_anywhere_has_an_object_as_its_input(scripted):
    scripted.script.say(call('{"side": "left", "at": [1.5, true, "\\u00e9"]}'))
    inputs = []
    for limit in range(10, len(scripted.script.ids) + 1):
        message, _ = both_ways(scripted, tools=TOOLS, max_tokens=limit)
        assert message.stop_reason == "max_tokens"
        inputs += [block.input for block in message.content if block.type == "tool_use"]
    assert {"side": "left"} in inputs
    assert (inputs[0], inputs[-1]) == ({}, {"side": "left", "at": [1.5, True, "é"]})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("{side: left}", {}), ('{"a": NaN, "b": 1e999}', {"a": None, "b": None}), ('{"a": "\\ud800"}', {})],
)
def test_so_has_one_that_the_model_spoiled(scripted, arguments, expected):
    scripted.script.say(call(arguments))
    assert both_ways(scripted, tools=TOOLS)[0].content[0].input == expected


def test_an_eager_tools_input_comes_as_it_is_written(scripted):
    scripted.script.say(call(LEFT))
    _, events = both_ways(scripted, tools=[TOOLS[0] | {"eager_input_streaming": True}])
    pieces = [event.delta.partial_json for event in events if event.type == "content_block_delta"]
    assert len(pieces) > 3
    assert "".join(pieces) == LEFT


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("One. Two. Three.", ("One. ", "stop_sequence", "Two")),
        ("One.", ("One.", "end_turn", None)),
        ("", ("", "end_turn", None)),
    ],
)
def test_stop_reasons(scripted, answer, expected):
    scripted.script.say(answer)
    message, _ = both_ways(scripted, stop_sequences=["Three", "Two"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_max_tokens_may_be_more_than_the_context_has_room_for(scripted):
    scripted.script.say(" more" * 1200, group=100)
    message, _ = both_ways(scripted, max_tokens=4096)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == 1024


@pytest.mark.parametrize(
    ("error", "status", "kind"), [(Unavailable, 503, "api_error"), (DeadlineExceeded, 504, "timeout_error")]
)
def test_a_failure_is_raised_whole_or_in_a_stream(scripted, error, status, kind):
    scripted.script.say("So far so", then=error("It is gone."))
    with pytest.raises(anthropic.APIStatusError) as whole:
        create(scripted)
    with pytest.raises(anthropic.APIStatusError) as streamed:
        list(create(scripted, stream=True))
    assert (whole.value.status_code, streamed.value.status_code) == (status, 200)
    assert (
        whole.value.body == streamed.value.body == {"type": "error", "error": {"type": kind, "message": "It is gone."}}
    )


def test_a_wrong_key_and_a_wrong_model_are_the_sdks_own_errors(scripted, tiny):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        scripted.anthropic.with_options(api_key="wrong").messages.count_tokens(model="", messages=HELLO)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        create(tiny, model="another")


def form(schema):
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


def result(*blocks):
    return user({"type": "tool_result", "tool_use_id": "a", "content": list(blocks)})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "messages: "),
        ({"messages": result(*[text("")] * 10_000)}, "more than 10000"),
        ({"messages": result({"type": "text"})}, "messages[0].content[0].content[0].text: Field required"),
        ({"messages": result(picture(",AAAA"))}, "The image at messages[0].content[0].content[0] "),
        ({"messages": user({"type": "image", "source": {"type": "file", "file_id": "f"}})}, "[0].source.file_id: "),
        ({"messages": user({"type": "search_result"})}, "messages[0].content[0]: Input tag 'search_result'"),
        ({"messages": user(MESSAGES[2]["content"][-1])}, "messages[0].content[0]: A tool_use block belongs"),
        ({"messages": user(text("word " * 9000))}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type: "),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema: Field required"),
        ({"tool_choice": {"type": "any"}}, "tool_choice asks for a call"),
        ({"mcp_servers": [{"name": "m"}]}, "mcp_servers: This is not supported"),
        ({"thread": {"type": "continue", "previous_message_id": "m"}}, "thread: This is not supported"),
        ({"stop_sequences": ["x"] * 65}, "stop_sequences takes at most"),
        (form({"type": "x"}), "output_config.format: The schema or grammar cannot be used"),
        (form(SCHEMA) | {"messages": BEGUN}, "output_config.format: A format covers"),
    ],
)
def test_a_refusal_names_the_clients_own_field(tiny, fields, words):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        create(tiny, stream=True, extra_body=fields)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    assert words in refusal.value.body["error"]["message"]
