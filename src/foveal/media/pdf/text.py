"""Turns the text that PDFium finds on a page into the text that a model would write for it."""

import re
import unicodedata

_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")  # granite-docling writes curly quotes as straight ones.
# PDFium joins the halves of a word that was hyphenated at a line's end, and leaves U+0002 or U+FFFE between them.
_HYPHENATION = re.compile("[\x02\ufffe]")
_SOFT_HYPHEN = "\xad"
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\u200b\ufeff\ufffd\uffff\ue000-\uf8ff]")
_LIST_ITEM = re.compile(r"[•◦▪■●*\u2013-] |\(?(\d{1,3}|[a-z])[.)] ")
_UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")  # Chinese and Japanese put no space between words.

_NARROWEST_COLUMN = 25  # In characters. A shorter line is a heading, a table's row or a line of code.
_FULL = 0.9  # A line that wrapped, with the word that did not fit, is at least this share of the longest near it.


def clean_text(text: str) -> str:
    """One line for each paragraph, with ligatures spelled out, straight quotes and no control characters."""
    text = _HYPHENATION.sub(f"{_SOFT_HYPHEN}\n", text.replace("\r\n", "\n").translate(_LIGATURES | _QUOTES))
    lines = [line for each in _INVISIBLE.sub("", text).splitlines() if (line := " ".join(each.split()))]
    pieces = lines[:1]
    for index in range(1, len(lines)):
        pieces += [_separator(lines, index), lines[index]]
    return "".join(pieces).replace(_SOFT_HYPHEN, "")


def _separator(lines: list[str], index: int) -> str:
    """What goes before a line: a new line, unless the one before it seems to have wrapped."""
    before, after = lines[index - 1], lines[index]
    if before.endswith(_SOFT_HYPHEN):
        return ""
    if _width(before) < _NARROWEST_COLUMN or _LIST_ITEM.match(after):
        return "\n"
    is_unspaced = _UNSPACED.match(before[-1]) and _UNSPACED.match(after)
    next_word = after[0] if is_unspaced else after.partition(" ")[0]
    column = max(map(_width, lines[max(index - 3, 0) : index + 2]))
    if after[0].islower() or _width(f"{before} {next_word}") >= _FULL * column:
        return "" if is_unspaced else " "
    return "\n"


def _width(line: str) -> int:
    return len(line) + len(_UNSPACED.findall(line))
