"""Each family's own format for calls and reasoning, for the tiny checkpoints of `conformance.py`."""

from dataclasses import dataclass

import transformers
from tokenizers import AddedToken

from foveal.checkpoint import Checkpoint
from support import templates
from support.conformance import BUILDERS
from support.gemma4 import VOCABULARY


@dataclass(frozen=True)
class CallFormat:
    template: str
    special: list  # Tokens.
    ordinary: list  # Added tokens that are not special.
    think: str
    think_end: str
    call: str
    head: str  # What follows `call`, with {} for the tool's name.
    answer: str  # It thinks "Hm.", and then calls the weather for Zürich and the clock for UTC.


QWEN_XML = CallFormat(
    templates.QWEN_XML,
    ["<|im_start|>"],
    templates.CHATML_TAGS,
    *("<think>", "</think>", "<tool_call>", "\n<function={}>\n"),
    "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n</function>\n"
    "</tool_call>\n<tool_call>\n<function=clock>\n<parameter=utc>\ntrue\n</parameter>\n</function>\n</tool_call>",
)
GEMMA4 = CallFormat(
    templates.GEMMA4,
    templates.GEMMA4_TOKENS,
    [],
    *("<|channel>", "<channel|>", "<|tool_call>", "call:{}{{"),
    '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>Zürich<|"|>}<tool_call|>'
    "<|tool_call>call:clock{utc:true}<tool_call|>",
)
MINISTRAL = CallFormat(
    templates.MINISTRAL,
    [f"[{end}{name}]" for name in ("SYSTEM_PROMPT", "AVAILABLE_TOOLS", "INST", "THINK") for end in ("", "/")]
    + ["[TOOL_CALLS]", "[ARGS]"],
    [],
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "{}[ARGS]"),
    '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Zürich"}[TOOL_CALLS]clock[ARGS]{"utc": true}',
)
GLM = CallFormat(
    templates.GLM,
    templates.GLM_TOKENS,
    templates.GLM_TAGS,
    *("<think>", "</think>", "<tool_call>", "{}"),
    "<think>Hm.</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Zürich</arg_value>\n</tool_call>\n"
    "<tool_call>clock\n<arg_key>utc</arg_key>\n<arg_value>true</arg_value>\n</tool_call>",
)
# By the keys of `BUILDERS`. The other models write Hermes' JSON, or know no tools.
FORMATS = {name: QWEN_XML for name in BUILDERS if name.startswith(("qwen3_5", "minicpmv"))}
FORMATS |= {name: GEMMA4 for name in BUILDERS if name.startswith("gemma4")}
FORMATS |= {"ministral3": MINISTRAL, "glm_ocr": GLM}

_CONTENT = (
    "{% macro content(m) %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}"
    "{{ part.text if part.type == 'text' else placeholders[part.type] }}{% endfor %}{% endif %}{% endmacro %}"
)


def with_own_format(name, folder):
    """The checkpoint of `BUILDERS[name]`, with the template and the tokens of its format if it has one."""
    if name not in FORMATS:
        return BUILDERS[name](folder=folder)
    own, path = FORMATS[name], folder / "chat_template.jinja"
    if own is GEMMA4:
        size = VOCABULARY + 16
        BUILDERS[name](folder=folder, vocab_size=size)
        placeholders = {kind: f"<|{kind}|>" for kind in ("image", "video", "audio")}
        preamble = f"{{% set placeholders = {placeholders} %}}"
    else:
        BUILDERS[name](folder=folder)
        preamble = "".join(path.read_text().partition("%}")[:2])  # The statement that sets the placeholders.
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)
    tokenizer.add_tokens(own.special, special_tokens=True)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in own.ordinary])
    tokenizer.save_pretrained(folder)
    path.write_text(preamble + _CONTENT + own.template.replace("m.content", "content(m)"))
    return Checkpoint(folder)
