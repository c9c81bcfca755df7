"""Published chat templates on tiny vocabularies: the prompts' ids, and the formats that Foveal reads from them.

A published template is tested only where its file is at hand. The last tests, and test_native_formats.py for Qwen3.5
and Gemma 4, have small templates of the same kinds, and always run.
"""

import json
import re
from dataclasses import replace

import pytest
import transformers

from foveal.formats.grammar import compose
from foveal.formats.marks import reasoning_marks
from foveal.records import Chat, Message, Part, RenderRequest, ToolCall, ToolChoice
from foveal.services.renderer.renderer import Renderer
from support import chats
from support.grammars import local_matchers
from support.images import photo
from support.published import MODELS
from support.published_runs import write_files
from support.templates import MINISTRAL, PUBLISHED

# For each folder with a template: the model that lends its other files, its format for calls, and its reasoning mark.
TEMPLATES = {
    "Qwen3.5-0.8B": ("Qwen3.5-4B", "qwen3_xml", "<think>"),
    "Qwen3.5-35B-A3B": ("Qwen3.5-35B-A3B", "qwen3_xml", "<think>"),
    "Qwen3.6": ("Qwen3.5-4B", "qwen3_xml", "<think>"),
    "Qwen3-30B-A3B": ("Qwen3-30B-A3B", "hermes", "<think>"),
    "Qwen3-VL-30B-A3B-Instruct": ("Qwen3-VL-30B-A3B-Instruct", "hermes", None),
    "MiniCPM-V-4.6": ("MiniCPM-V-4.6", "qwen3_xml", "<think>"),
    "gemma-4-E2B-it": ("gemma-4-E2B-it", "gemma4", "<|channel>"),
    "gemma-4-31B-it": ("gemma-4-26B-A4B-it", "gemma4", "<|channel>"),
    "Ministral-3-14B-Reasoning": ("Ministral-3-3B", "mistral-args", "[THINK]"),
    "LightOnOCR-2-1B": ("LightOnOCR-2-1B", None, None),
    "PaddleOCR-VL": ("PaddleOCR-VL", None, None),
}
CONTROL_TOKEN = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{3,}]')
IMAGE = photo("chelsea", (90, 60))
CHATS = {
    "text": [("user", "Hello")],
    "an image": [("user", IMAGE, "What is it?")],
    "an image alone": [("user", IMAGE)],
    "turns": [("system", "Be brief."), ("user", "See", IMAGE, "and", IMAGE), ("assistant", "Cats."), ("user", "Sure?")],
}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    },
}


class Model:
    def __init__(self, stated, template, folder, calls=None, thinks_with=None):
        self.calls, self.thinks_with = calls, thinks_with
        tokens = dict.fromkeys([*MODELS[stated].tokens, *CONTROL_TOKEN.findall(template), "<bos>"])
        checkpoint = write_files(replace(MODELS[stated], tokens=tuple(tokens)), folder)
        (folder / "chat_template.jinja").write_text(template)
        if "bos_token" in template:
            named = checkpoint.json("tokenizer_config.json") | {"bos_token": "<bos>"}
            (folder / "tokenizer_config.json").write_text(json.dumps(named))
        self.takes_images = bool(MODELS[stated].placeholders)
        self.renderer = Renderer(checkpoint)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)

    def their_ids(self, messages, **options):
        options |= {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.processor.apply_chat_template(messages, **options)["input_ids"][0].tolist()

    def content(self, text):
        return [{"type": "text", "text": text}] if self.takes_images else text


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, tmp_path_factory):
    if not (path := PUBLISHED / request.param / "chat_template.jinja").exists():
        pytest.skip(f"The published template of {request.param} is not on this machine.")
    stated, *formats = TEMPLATES[request.param]
    return Model(stated, path.read_text(), tmp_path_factory.mktemp("template"), *formats)


def test_a_chat_has_the_ids_of_transformers(model):
    for name, turns in CHATS.items():
        if model.takes_images:
            messages = chats.for_transformers(turns)
        elif not chats.images_of(turns):
            messages = [{"role": role, "content": text} for role, text in turns]
        else:
            continue
        ours = model.renderer.render(chats.for_renderer(turns)).prompt.token_ids
        assert list(ours) == model.their_ids(messages), name


@pytest.mark.parametrize("thinking", [True, False])
def test_tools_and_thinking_are_in_the_templates_own_format(model, thinking):
    assert model.renderer.tokens.format.calls == model.calls
    if not model.calls:
        return
    arguments = {"city": "Oslo", "days": 2}
    call = {"id": "a12345678", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    theirs = [
        {"role": "user", "content": model.content("Rain?")},
        {"role": "assistant", "content": model.content("Wait."), "tool_calls": [call]},
        {"role": "tool", "content": "No.", "tool_call_id": call["id"]},
    ]
    messages = (
        Message("user", (Part("Rain?"),)),
        Message("assistant", (Part("Wait."),), tool_calls=(ToolCall(call["id"], "weather", json.dumps(arguments)),)),
        Message("tool", (Part("No."),), tool_call_id=call["id"]),
    )
    chat = Chat(messages, tools=(json.dumps(TOOL),), template_variables={"enable_thinking": thinking})
    response = model.renderer.render(RenderRequest(chat))
    ours, theirs = response.prompt.token_ids, model.their_ids(theirs, tools=[TOOL], enable_thinking=thinking)
    decode = model.renderer.checkpoint.tokenizer.decode
    assert decode(ours) == decode(theirs)
    assert list(ours) == theirs
    assert "'text'" not in decode(ours)  # A template that wants a string prints a list of parts as Python does.
    if thinking:
        syntax = response.syntax
        assert (reasoning_marks(syntax.calls, syntax.marks).start if syntax.may_think else None) == model.thinks_with


# Like PaddleOCR-VL's, it reads every role's content as a list of parts, and would silently drop a string.
PARTS_ONLY = """{% for m in messages %}{{ m.role }}: {% for part in m.content %}
{{- "IMAGE" if part.type == "image" else part.text }}{% endfor %}{% endfor %}"""


@pytest.mark.parametrize("name", ["GLM-OCR", "PaddleOCR-VL", "LightOnOCR-2-1B", "DeepSeek-OCR-2"])
def test_an_ocr_models_template_is_given_parts(tmp_path, name):
    model = Model(name, PARTS_ONLY.replace("IMAGE", MODELS[name].placeholders["image"]), tmp_path)
    ours = model.renderer.render(chats.for_renderer(CHATS["turns"])).prompt.token_ids
    assert list(ours) == model.their_ids(chats.for_transformers(CHATS["turns"]))
    assert "Be brief." in model.renderer.checkpoint.tokenizer.decode(ours)


def test_ministral_may_think_in_its_own_marks_before_a_required_call(tmp_path):
    renderer = Model("Ministral-3-3B", MINISTRAL, tmp_path).renderer
    chat = Chat((Message("user", (Part("Rain?"),)),), tools=(json.dumps(TOOL),))
    syntax, tokenizer = renderer.render(RenderRequest(chat)).syntax, renderer.checkpoint.tokenizer
    assert (syntax.calls, syntax.may_think, syntax.thinking) == ("mistral-args", True, False)
    grammar = compose(None, chat.tools, ToolChoice(required=True), syntax)
    (matcher,) = local_matchers(renderer.checkpoint, len(tokenizer), grammar, 1)
    answer = tokenizer.encode('[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}')
    for token in (*answer, tokenizer.eos_token_id):
        assert matcher.allowed([tokenizer.eos_token_id], False)[token], tokenizer.decode([token])
        matcher.consume(token)
