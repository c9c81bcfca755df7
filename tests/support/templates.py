"""Checkpoints without weights, for tests of chat formats: a byte-level vocabulary, added tokens and a template."""

import json
import os
import shutil
from pathlib import Path

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from foveal.checkpoint import Checkpoint

PUBLISHED = Path(os.environ.get("PUBLISHED_CHECKPOINTS") or Path(__file__).parents[3] / "shared" / "checkpoints")

CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|box_start|>", "<|box_end|>", "<|vision_start|>"]
CHATML_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n"

LLAMA_TOKENS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"]
# Like Llama 3.1's and 3.2's, it writes a call as bare JSON and refuses two in one message.
LLAMA = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages -%}
    <|start_header_id|>{{ "ipython" if m.role == "tool" else m.role }}<|end_header_id|>{{ "\\n\\n" }}
    {%- if m.tool_calls is undefined %}{{ m.content }}
    {%- elif m.tool_calls[1:] %}{{ raise_exception("One call at a time.") }}
    {%- else %}{% set f = m.tool_calls[0].function %}{{ {"name": f.name, "parameters": f.arguments} | tojson }}
    {%- endif %}<|eot_id|>
{%- endfor %}<|start_header_id|>assistant<|end_header_id|>"""

# Like Qwen3.5's, it writes calls as XML, keeps only the current turn's reasoning, and opens <think> for the answer.
QWEN_XML = """{% if tools %}<|im_start|>system{{ "\\n" }}{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages -%}
    <|im_start|>{{ m.role }}{{ "\\n" }}
    {%- if m.role == "assistant" and "user" not in messages[loop.index:] | map(attribute="role") -%}
        {{ "<think>\\n" ~ m.reasoning_content ~ "\\n</think>\\n\\n" }}
    {%- endif %}{{ "<tool_response>" ~ m.content ~ "</tool_response>" if m.role == "tool" else m.content }}
    {%- for call in m.tool_calls -%}
        {{ "\\n" if not loop.first }}{{ "<tool_call>\\n<function=" ~ call.function.name ~ ">\\n" }}
        {%- for key, value in call.function.arguments | items -%}
            {{ "<parameter=" ~ key ~ ">\\n" }}
            {{- value | tojson if value is iterable and value is not string else value }}
            {{- "\\n</parameter>\\n" }}
        {%- endfor %}{{ "</function>\\n</tool_call>" }}
    {%- endfor %}<|im_end|>
{%- endfor %}{{ "<|im_start|>assistant\\n<think>\\n" }}{{ "\\n</think>\\n\\n" if enable_thinking is false }}"""

GEMMA4_TOKENS = ["<bos>", "<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>']
GEMMA4_TOKENS += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"]
# Like Gemma 4's, it has its own notation for values, and puts results inside the model's turn. It closes the thought
# channel for an answer without thinking, and opens it for an answer with thinking that follows a result.
GEMMA4 = """{% macro show(x) -%}
    {% if x is string %}<|"|>{{ x }}<|"|>
    {%- elif x is mapping %}{{ "{" }}{% for k, v in x | dictsort %}{{ k }}:{{ show(v) }}{{ "," if not loop.last }}
        {%- endfor %}{{ "}" }}
    {%- elif x is sequence %}[{% for v in x %}{{ show(v) }}{{ "," if not loop.last }}{% endfor %}]
    {%- else %}{{ x | tojson }}{% endif %}
{%- endmacro %}<bos>{{ "<|think|>" if enable_thinking }}
{%- for tool in tools or [] %}<|tool>declaration:{{ show(tool.function) }}<tool|>{% endfor %}
{%- for m in messages -%}
    {% if m.role == "tool" %}<|tool_response>response:{{ show({"value": m.content}) }}<tool_response|>
    {%- else %}<|turn>{{ "model" if m.role == "assistant" else m.role }}{{ "\\n" }}
        {%- if m.reasoning_content %}{{ "<|channel>thought\\n" ~ m.reasoning_content ~ "\\n<channel|>" }}{% endif %}
        {%- for call in m.tool_calls -%}
            <|tool_call>call:{{ call.function.name }}{{ show(call.function.arguments) }}<tool_call|>
        {%- else %}{{ m.content }}<turn|>{% endfor %}
    {%- endif %}
{%- endfor %}
{%- if messages[-1].role != "tool" %}{{ "<|turn>model\\n" }}
    {{- "<|channel>thought\\n<channel|>" if not enable_thinking }}
{%- elif enable_thinking %}{{ "<|channel>thought\\n" }}{% endif %}"""

GLM_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
GLM_TAGS = [*CHATML_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
# Like GLM-OCR's, it has a newline after a call's name and after each key and value, and only strings are not JSON.
GLM = """{% set gap = "\\n" %}{% if tools %}<|system|>{{ tools | tojson }}{% endif %}
{%- for m in messages -%}
    <|{{ "observation" if m.role == "tool" else m.role }}|>{{ gap }}
    {%- if m.role == "assistant" %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
    {%- for call in m.tool_calls %}{{ gap }}<tool_call>{{ call.function.name ~ gap }}
        {%- for key, value in call.function.arguments | items -%}
            <arg_key>{{ key }}</arg_key>{{ gap -}}
            <arg_value>{{ value if value is string else value | tojson }}</arg_value>{{ gap }}
        {%- endfor %}</tool_call>
    {%- endfor %}
{%- endfor %}<|assistant|>{{ gap }}{{ "<think></think>" ~ gap if enable_thinking is false }}"""

# Like the template of Ministral 3's reasoning models, it names each call before [ARGS], and asks for [THINK].
MINISTRAL = """[SYSTEM_PROMPT]Draft between [THINK] and [/THINK].[/SYSTEM_PROMPT]
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in messages %}[INST]{{ m.content }}[/INST]
    {%- for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
    {%- endfor %}
{%- endfor %}"""


def text_checkpoint(folder, template, special, ordinary=(), **named):
    """`named` has the tokenizer's `eos_token` and its like."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)
    tokenizer.save_pretrained(folder)
    transformers.LlamaConfig(max_position_embeddings=16384).save_pretrained(folder)
    return Checkpoint(folder)


def native_checkpoint(calls, folder):
    """A checkpoint whose template writes calls in the format `qwen3_xml`, `gemma4`, `glm45` or `glm47`."""
    if calls in ("glm45", "glm47"):
        template = GLM if calls == "glm45" else GLM.replace('gap = "\\n"', 'gap = ""')
        return text_checkpoint(folder, template, GLM_TOKENS, GLM_TAGS, eos_token="<|user|>")
    if calls == "gemma4":
        return text_checkpoint(folder, GEMMA4, GEMMA4_TOKENS, eos_token="<turn|>")
    return text_checkpoint(folder, QWEN_XML, CHATML_TOKENS, CHATML_TAGS, eos_token="<|im_end|>")


def published_checkpoint(name, folder):
    """A published model's configs, template and added tokens. The test is skipped where those files are absent."""
    if not (PUBLISHED / name).exists():
        pytest.skip(f"The published files of {name} are not on this machine.")
    config = json.loads((PUBLISHED / name / "tokenizer_config.json").read_text())
    added = config["added_tokens_decoder"].values()
    special, ordinary = ([token["content"] for token in added if token["special"] is flag] for flag in (True, False))
    named = {key: config[key] for key in ("bos_token", "eos_token", "pad_token", "unk_token") if config.get(key)}
    vocabulary = text_checkpoint(folder, config.get("chat_template"), special, ordinary, **named).tokenizer.get_vocab()
    for path in (PUBLISHED / name).glob("*"):
        if path.name.startswith("chat_template"):
            (folder / "chat_template.jinja").unlink(missing_ok=True)
    for pattern in ("config.json", "*processor_config.json", "chat_template.*"):
        for path in (PUBLISHED / name).glob(pattern):
            shutil.copyfile(path, folder / path.name)

    def renumbered(number):
        return vocabulary[config["added_tokens_decoder"][str(number)]["content"]]

    eos = Checkpoint(PUBLISHED / name).generation.get("eos_token_id", [])
    stops = [renumbered(number) for number in (eos if isinstance(eos, list) else [eos])]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    declared = json.loads((folder / "config.json").read_text())
    if "image_token_index" in declared:
        declared["image_token_index"] = renumbered(declared["image_token_index"])
        (folder / "config.json").write_text(json.dumps(declared))
    return Checkpoint(folder)
