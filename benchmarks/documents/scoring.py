"""Character error. A converter's Markdown and a page's text are both reduced to the characters that a reader sees."""

import html
import re
import unicodedata
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

_COMMENTS_AND_FENCES = re.compile(r"<!--.*?-->|^```\w*$", re.DOTALL | re.MULTILINE)
# White space, Markdown's marks, and the bullets, dashes and quotes that have several spellings.
_IGNORED = re.compile("[\\s|#*_`\\\\'\"\\-\xad\u2010-\u2015\u2018-\u201f\u2022\u2212]")
# Two things among those count: the gap between two numbers, which may be a table's cells, and a number's sign.
_GAP = re.compile(r"(?<=\d)[\s|]+(?=\d)")
_SIGN = re.compile(r"(?<![^\s|])[-\u2013\u2212](?=\d)")
_LEADERS = re.compile(r"[.\xb7]{3,}")
_HEADER_LINES = 2  # At each end of a page.


@dataclass(frozen=True, slots=True)
class Score:
    errors: int = 0
    characters: int = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(self.errors + other.errors, self.characters + other.characters)

    @property
    def rate(self) -> float:
        return self.errors / max(self.characters, 1)


def score(markdown: str, text: str, has_headers: bool = False) -> Score:
    """The edit distance, but at most the page's length, so that one loop cannot outweigh every other page.

    Running headers and footers may be kept or left out, so with `has_headers` the outermost lines are optional.
    """
    read = _reduce(html.unescape(_COMMENTS_AND_FENCES.sub("", markdown)))
    lines = [line for line in text.splitlines() if line.strip()]
    spare = range(_HEADER_LINES + 1 if has_headers and len(lines) > 4 * _HEADER_LINES else 1)
    whole, *shorter = (_reduce("\n".join(lines[top : len(lines) - bottom])) for top in spare for bottom in spare)
    errors = min(Levenshtein.distance(read, known) for known in (whole, *shorter))
    return Score(min(errors, len(whole)), len(whole))


def _reduce(text: str) -> str:
    marked = _GAP.sub(";", _SIGN.sub("~", unicodedata.normalize("NFKC", text)))
    return _LEADERS.sub("", _IGNORED.sub("", marked))
