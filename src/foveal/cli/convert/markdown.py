"""Reads the answers of models that write Markdown, and writes text so that Markdown or HTML shows it as it is."""

import html
import re
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from foveal.cli.convert.pages import Box, PageBlock

_GRID = 999  # DeepSeek-OCR's coordinates run from 0 to this.
_GROUNDING = re.compile(r"<\|ref\|>([^<]*)<\|/ref\|>\s*<\|det\|>([^<]*)<\|/det\|>")
_LABELS = {"sub_title": "section_header", "image": "picture", "figure": "picture", "equation": "formula"}
_WRAPPER = re.compile(r"(`{3,})(?:markdown|md)[ \t]*\n(.*?)(?:\n\1)?", re.DOTALL)
_FRONT_MATTER = re.compile(r"\A---\nprimary_language:.*?\n---(\n|\Z)", re.DOTALL)  # olmOCR's notes about the page.
_FORMULA = re.compile(r"\$\$.{1,4000}?\$\$|\$[^$\n]{1,400}\$(?!\d)|\\\(.{1,400}?\\\)|\\\[.{1,4000}?\\\]", re.DOTALL)
_INLINE_MATH = re.compile(r"(\$(?!\s)[^$\n]{1,400}(?<!\s)\$(?!\w))")  # Not prices, nor a shell's variables.
_TAG_START = re.compile(r"<(?=[A-Za-z/!?])")
_ALWAYS_MARKUP = re.compile(r"~(?=~)|<(?=[A-Za-z/!?])|&(?=#?\w+;)|(?<=\])\(|\\(?=[!-/:-@\[-`{-~])")
_PAIRED_MARKUP = (re.compile(r"(?<![^\W_])_|_(?![^\W_])"), re.compile(r"(?<=\S)\*|\*(?=\S)"), re.compile("`"))
_LINE_MARKUP = re.compile(r"^( *)(#(?=#{0,5}(?: |$))|>|[-+*](?= )|[-=](?=[-= ]*$)|\[(?=[^\]\n]+\]:))", re.MULTILINE)
_SAFE_TAG = re.compile(r"<(/?(?:table|thead|tbody|tfoot|tr|td|th|caption|br|sub|sup|b|i|u|center))\b([^<>]*)>", re.I)
_SPAN = re.compile(r"\b(colspan|rowspan)=[\"']?(\d{1,3})", re.IGNORECASE)


def escape(text: str, is_cell: bool = False) -> str:
    """Escape only what Markdown would take for markup, so that `snake_case` and `a < b` stay easy to read and find."""
    pieces = _INLINE_MATH.split(text)
    paired = [pattern for pattern in _PAIRED_MARKUP if len(pattern.findall(" ".join(pieces[::2]))) > 1]
    markup = re.compile("|".join(pattern.pattern for pattern in (_ALWAYS_MARKUP, *paired)))
    pieces[::2] = [markup.sub(r"\\\g<0>", piece) for piece in pieces[::2]]
    pieces[1::2] = [escape_formula(piece, is_cell) for piece in pieces[1::2]]
    return "".join(pieces) if is_cell else _LINE_MARKUP.sub(r"\1\\\2", "".join(pieces))


def escape_formula(latex: str, is_cell: bool = False) -> str:
    """The same formula, with nothing that starts an HTML tag or ends a cell."""
    latex = _TAG_START.sub("< ", latex)
    return latex.replace("\\|", "\\Vert{}").replace("|", "\\vert{}") if is_cell else latex


def plain_block(label: str, text: str, as_html: bool) -> PageBlock:
    """A paragraph for each line of text that has no markup."""
    lines = [f"<p>{html.escape(line)}</p>" if as_html else escape(line) for line in text.splitlines()]
    return PageBlock(label, ("\n" if as_html else "\n\n").join(lines))


def blocks(answer: str, as_html: bool) -> list[PageBlock]:
    """The whole answer as one block, since such a model gives no boxes."""
    text = answer.strip()
    if wrapper := _WRAPPER.fullmatch(text):
        text = wrapper[2]
    text = _FRONT_MATTER.sub("", text).strip()
    return [PageBlock("page", _written(text, as_html))] if text else []


def grounded_blocks(answer: str, as_html: bool) -> list[PageBlock]:
    """DeepSeek-OCR writes a label and a box before each piece of Markdown."""
    before, *rest = _GROUNDING.split(answer)
    found = blocks(before, as_html)
    for name, coordinates, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        label = _LABELS.get(name, name)
        if text := text.partition("<|ref|>")[0].strip():
            found.append(PageBlock(label, _written(text, as_html), _box(coordinates)))
        elif label == "picture":
            found.append(PageBlock(label, "<!-- image -->", _box(coordinates)))
    return found


def _box(coordinates: str) -> Box | None:
    values = [min(int(digits) / _GRID, 1) for digits in re.findall(r"\d{1,4}", coordinates)]
    return (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])) if len(values) >= 4 else None


def _written(text: str, as_html: bool) -> str:
    """A fence or a table that the text leaves open is closed, or it would swallow the pages after it."""
    last = _RENDERER.parse(f"{text}\n\n.")[-1]
    if last.type == "fence":
        text += f"\n{last.markup}"
    elif text.rfind("<table") > text.rfind("</table>") and text.rfind("<td") > text.rfind("`"):
        text += "</table>"
    return _RENDERER.render(text).strip() if as_html else text


def _formula(state: StateInline, silent: bool) -> bool:
    """Keep a formula as it is. Markdown would take its backslashes and underscores for markup."""
    if not (found := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _display_formula(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """Keep a formula of several lines together. Markdown would take a line such as `=` or `- b` for markup."""
    start = state.bMarks[line] + state.tShift[line]
    found = _FORMULA.match(state.src, start)
    if not found or not (breaks := found[0].count("\n")) or line + breaks >= end_line or "\n\n" in found[0]:
        return False
    if not silent:
        state.line = line + breaks + 1
        state.push("paragraph_open", "p", 1)
        inline = state.push("inline", "", 0)
        inline.content = state.getLines(line, state.line, state.blkIndent, False).strip()
        inline.children = []
        state.push("paragraph_close", "p", -1)
    return True


def _raw_html(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """Let through the tags of tables and simple styles, with no attributes but spans. Any other HTML becomes text."""
    pieces = _SAFE_TAG.split(tokens[index].content)
    pieces[::3] = [html.escape(html.unescape(text)) for text in pieces[::3]]
    pieces[1::3] = [f"<{name}" for name in pieces[1::3]]
    pieces[2::3] = ["".join(f' {name}="{span}"' for name, span in _SPAN.findall(rest)) + ">" for rest in pieces[2::3]]
    return "".join(pieces)


def _picture(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """A model's picture has only a description. Its address is made up, or is the page's text."""
    return html.escape(tokens[index].content)


_RENDERER = MarkdownIt("commonmark").enable("table")
_RENDERER.block.ruler.before("table", "formula", _display_formula, {"alt": ["paragraph"]})
_RENDERER.inline.ruler.before("escape", "formula", _formula)
_RENDERER.add_render_rule("html_block", _raw_html)
_RENDERER.add_render_rule("html_inline", _raw_html)
_RENDERER.add_render_rule("image", _picture)
