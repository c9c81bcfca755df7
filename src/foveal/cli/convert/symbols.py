"""Splits a model's output, or a PDF's text layer, into words, numbers and markup. It needs no tokenizer."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Each character of Chinese and Japanese counts as a word.
_SYMBOL = re.compile(
    r"(?P<place><loc_\d{1,4}>|\[\[\d{1,4}(?:, ?\d{1,4}){3}\]\])"
    r"|(?P<markup></?[|a-zA-Z][^<>\n]{0,40}>|(?<=<\|ref\|>)\w+|\\[a-zA-Z]{1,20})"
    r"|(?P<number>\d{1,9})"
    rf"|(?P<word>[{_UNSPACED}]|[^\W\d_{_UNSPACED}]{{1,24}})"
    r"|(?P<other>(?P<rule>[-_=*~\u2500])(?P=rule){0,7}|(?P<mark>\S)(?P=mark)?|\n|[^\S\n]{2})"
)
_UNFINISHED = re.compile(r"(<[^<>\n]{0,42}|\[\[[\d, ]{0,22}\]?)\Z")
_LONGEST_UNFINISHED = 43
_SENTENCE_END = re.compile(r"(?<=[^\W\d]{3}[.!?]) (?=[A-Z])")


class Symbol(NamedTuple):
    kind: str  # The name of a group in `_SYMBOL`. A place is a box, or one of its coordinates.
    text: str
    start: int
    end: int

    @property
    def word(self) -> str:
        """A word or a number in the form in which it is compared, and otherwise empty."""
        return unicodedata.normalize("NFKC", self.text).casefold() if self.kind in ("word", "number") else ""

    @property
    def tokens(self) -> int:
        """A guess, on the high side, at how many tokens a model spends on this symbol."""
        match self.kind:
            case "place":
                return len(self.text) * 2 // 3 - 1
            case "markup":
                return 3 if self.text.startswith(("<t", "</t")) else min(len(self.text) // 4 + 1, 3)
            case "number":
                return len(self.text)
            case "other":
                return 1
        return len(self.text.encode(errors="replace")) // 6 + 1


def split(text: str, start: int = 0) -> Iterator[Symbol]:
    for found in _SYMBOL.finditer(text, start):
        yield Symbol(found.lastgroup or "", found[0], *found.span())


def split_finished(text: str, start: int) -> Iterator[Symbol]:
    """The symbols that stay as they are however the text goes on."""
    unfinished = _UNFINISHED.search(text, max(len(text) - _LONGEST_UNFINISHED, start))
    limit = unfinished.start() if unfinished else len(text) - 1
    return (symbol for symbol in split(text, start) if symbol.end <= limit)


def words(text: str) -> list[str]:
    return [word for symbol in split(text) if (word := symbol.word)]


def text_not_in(text_layer: str, transcript: str) -> str:
    """The sentences and lines of a text layer that a transcript mostly lacks, in whatever order it has the rest."""
    unmatched = Counter(words(transcript))
    lines = []
    for line in text_layer.splitlines():
        lacking = []
        for sentence in _SENTENCE_END.split(line):
            wanted = Counter(words(sentence))
            if (wanted & unmatched).total() >= 0.8 * wanted.total():
                unmatched -= wanted
            else:
                lacking.append(sentence)
        lines.append(" ".join(lacking))
    return "\n".join(filter(None, lines))
