"""Watches an answer as it streams, and tells a model that loops from a page that truly repeats.

An answer is suspect when its last tokens were written before, apart from their boxes and perhaps their numbers. It is
then judged by the best evidence there is: its boxes, the PDF's text layer, and the picture.
"""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import fmean

from foveal.cli.convert.ink import Ink
from foveal.cli.convert.pages import Box
from foveal.cli.convert.repeats import LINE_END, Repeat, tokens
from foveal.cli.convert.room import Room
from foveal.cli.convert.symbols import Symbol, split_finished, words

_SUSPECT_TOKENS = 150
_CHECK_TOKENS = 12  # Tokens between checks.
_BOXES_COMPARED = 6
_MOST_COLUMNS = 100
_TOKENS_IN_A_LINE = 20  # Of the lowest lines, of which a real one takes several.
_GROWING_LINES = 6  # Hardly any outline is so deep.
# What leaders and rules are drawn with. In a table, a leader may run on through cell after cell.
_FILLER = re.compile(r"[\s.·•∙⋅…‥_=~*\u2010-\u2015\u2500-]+|<fcel>")
_PLACE_KEY, _NUMBER_KEY = "\0", "\1"


@dataclass(frozen=True, slots=True)
class Loop:
    start: int  # The good text ends at this character.
    is_filler: bool = False  # Endless dots, dashes or blanks, after which the answer could go on.
    is_certain: bool = True  # If not, the page may truly repeat.


class PageLoopDetector:
    """`doubted` has the page's earlier readings that were stopped at a repeat which may be true.

    After one of them, a repeat runs for as long as the picture shows it, and figures that are in no table go on if that
    reading had them too. After two that had the same rows, those rows go on for as long as their table has room.
    """

    def __init__(self, text_layer: str, ink: Ink, doubted: Sequence[str] = ()) -> None:
        self.text = ""
        self._ink = ink
        self._doubted = [set(_trigrams(words(reading))) for reading in doubted]
        self._has_confirmed_figures = False
        self._symbols: list[Symbol] = []
        # A character for each symbol, so that `str.rfind` does the search. In `_shapes` all numbers are the same.
        self._keys = self._shapes = ""
        self._alphabet: dict[str, str] = {}
        self._boxes: list[tuple[int, Box]] = []  # Each with the index of its last symbol.
        self._coordinates: list[float] = []
        self._line_starts = [0]
        self._is_in_row = False
        self._unchecked = 0
        self._vouched = 0  # The evidence has shown that the symbols before this one are on the page.
        layer = words(text_layer)
        self._unused: Counter[str | tuple[str, ...]] = Counter([*layer, *_trigrams(layer)])
        self._trigram = ("", "", "")
        # By a word's index: whether the layer had it left, and whether it had it left after the same two words.
        self._in_layer: dict[int, tuple[bool, bool]] = {}

    @property
    def finished_text(self) -> str:
        """The text without a tag or a word that the answer may have stopped in."""
        return self.text[: self._symbols[-1].end] if self._symbols else ""

    def add(self, text: str) -> Loop | None:
        self.text += text
        for symbol in split_finished(self.text, self._symbols[-1].end if self._symbols else 0):
            self._append(symbol)
            self._unchecked += symbol.tokens
            if self._unchecked >= _CHECK_TOKENS:
                self._unchecked = 0
                if loop := self._check():
                    return loop
        return None

    def _append(self, symbol: Symbol) -> None:
        index = len(self._symbols)
        self._symbols.append(symbol)
        key = _PLACE_KEY
        if symbol.kind == "place":
            scale = 500 if symbol.text.startswith("<") else 999
            self._coordinates += [int(digits) / scale for digits in re.findall(r"\d+", symbol.text)]
            if len(self._coordinates) >= 4:
                left, top, right, bottom = self._coordinates[-4:]
                self._boxes.append((index, (left, top, right, bottom)))
                self._coordinates = []
        else:
            self._coordinates = []
            key = self._alphabet.setdefault(symbol.text, chr(min(len(self._alphabet) + 2, sys.maxunicode)))
        if symbol.text.startswith(("<tr", "</tr")):  # HTML may spread a row over many lines.
            self._is_in_row = symbol.text[1] != "/"
        if LINE_END.fullmatch(symbol.text) and not self._is_in_row:
            if self._line_starts[-1] == index:  # Such as the new line after a closing tag.
                self._line_starts.pop()
            self._line_starts.append(index + 1)
        self._keys += key
        self._shapes += _NUMBER_KEY if symbol.kind == "number" else key
        if word := symbol.word:
            self._trigram = (*self._trigram[1:], word)
            self._in_layer[index] = (self._unused[word] > 0, self._unused[self._trigram] > 0)
            self._unused.subtract((word, self._trigram))

    def _check(self) -> Loop | None:
        tail = len(self._symbols)
        length = 0
        while length < _SUSPECT_TOKENS:
            if tail == 0:
                return None
            tail -= 1
            length += self._symbols[tail].tokens
        texts = [symbol.text for symbol in self._symbols[tail:]]
        if all(map(_FILLER.fullmatch, texts)) and texts.count("<fcel>") < len(texts) / 5:
            while tail and _FILLER.fullmatch(self._symbols[tail - 1].text):
                tail -= 1
            return Loop(self._symbols[tail].start, is_filler=True)
        for keys in (self._keys, self._shapes):
            if (earlier := keys.rfind(keys[tail:], 0, -1)) >= 0:
                period = tail - earlier
                while earlier and keys[earlier - 1] == keys[earlier - 1 + period]:
                    earlier -= 1
                return self._judge(Repeat(self._symbols, earlier, period, keys is self._keys), tail)
        return self._growing_lines(tail)

    def _growing_lines(self, tail: int) -> Loop | None:
        """Lines that are each the one before with more of the same in it, such as `1.1`, `1.1.1` and `1.1.1.1`."""
        starts = self._line_starts
        lines = (self._keys[start:end] for end, start in pairwise(reversed(starts)))
        grown = sum(1 for _ in takewhile(lambda pair: _has_grown(*pair), pairwise(lines)))
        if grown < _GROWING_LINES or starts[-grown - 1] > tail:
            return None
        # A figure that is drawn with signs has no words for the text layer to vouch for.
        has_words = any(symbol.word for symbol in self._symbols[tail:])
        if not has_words or self._share_in_layer(tail, len(self._symbols), in_order=True) > 0.5:
            return None
        return Loop(self._symbols[starts[-grown - 1]].start)

    def _judge(self, repeat: Repeat, tail: int) -> Loop | None:
        has_cells = repeat.has_cells
        boxes = self._repeated_boxes(repeat)
        if boxes and fmean(not _advances(box, before) for box, before, _ in boxes) > 0.5:
            return self._loop(repeat)
        in_order = repeat.is_exact and not has_cells  # A text layer may give a table column by column.
        if self._layer_has_start_of(repeat, in_order):
            share = self._share_in_layer(tail, len(self._symbols), in_order)
            return None if share > 0.5 else self._loop(repeat, by_layer=True, in_order=in_order)
        if boxes and fmean(self._ink.looks_alike(box, twin) for box, _, twin in boxes) >= 0.5:
            self._vouched = tail
            return None
        is_regular = repeat.regular_tail() is not None
        if boxes and is_regular:
            return self._loop(repeat)
        has_words = any(symbol.kind == "word" for symbol in repeat.unit)
        is_figures = not is_regular and repeat.has_lines and (has_cells or not has_words)
        if not boxes and (loop := self._judge_by_room(repeat, tail, is_regular)):
            return loop
        if repeat.times > self._most_times(repeat, is_figures):
            return self._loop(repeat)
        # Any table of figures has rows of one shape. It is in doubt only if a text layer that has the rest lacks it.
        if self._doubted or (is_figures and self._share_in_layer(0, repeat.start, in_order=False) < 0.7):
            return None
        return Loop(self._loop(repeat).start, is_certain=False)

    def _judge_by_room(self, repeat: Repeat, tail: int, is_regular: bool) -> Loop | None:
        room = Room(repeat, self._line_starts, self._box_around(repeat), self._ink)
        if end := room.overrun():
            return Loop(self._symbols[end].start)
        if end := room.unseen():
            may_be_true = repeat.has_cells and room.has_table()
            if not (may_be_true and self._readings_with(tail) >= 2):
                return Loop(self._symbols[end].start, is_certain=not may_be_true)
        if is_regular or room.has_table():
            return None
        # Figures that a model makes up differ with the picture. If some were true, the page may have many more.
        self._has_confirmed_figures = self._has_confirmed_figures or self._readings_with(tail) > 0
        return None if self._has_confirmed_figures else Loop(self._loop(repeat).start, is_certain=False)

    def _most_times(self, repeat: Repeat, is_figures: bool) -> int:
        """A loose bound, which holds even if the picture's lines cannot be told apart."""
        if repeat.has_lines:
            return self._ink.most_lines * (3 if is_figures else 1)  # A page may have three tables side by side.
        return _MOST_COLUMNS if repeat.has_cells else self._ink.most_lines * _TOKENS_IN_A_LINE // tokens(repeat.unit)

    def _box_around(self, repeat: Repeat) -> tuple[int, Box] | None:
        """The last box before the repeat, unless its element has ended, as a table's caption may have."""
        if not self._boxes or (index := self._boxes[-1][0]) >= repeat.start:
            return None
        is_doctags = self._symbols[index].text.startswith("<")
        has_ended = is_doctags and any(symbol.text.startswith("</") for symbol in self._symbols[index : repeat.start])
        return None if has_ended else self._boxes[-1]

    def _readings_with(self, tail: int) -> int:
        """How many of the doubted readings have much the same words as the answer's tail."""
        found = _trigrams([symbol.word for symbol in self._symbols[tail:] if symbol.word])[2:]
        return sum(sum(each in reading for each in found) > len(found) / 3 for reading in self._doubted)

    def _repeated_boxes(self, repeat: Repeat) -> list[tuple[Box, list[Box], Box]]:
        """The last few boxes of repeated text, each with all the boxes before it and the box of the text's twin."""
        boxes = [box for _, box in self._boxes]
        by_index = dict(self._boxes)
        found = [
            (box, boxes[:count], by_index[index - repeat.period])
            for count, (index, box) in enumerate(self._boxes)
            if index - repeat.period >= repeat.start and index - repeat.period in by_index
        ]
        return found[-_BOXES_COMPARED:]

    def _share_in_layer(self, start: int, end: int, in_order: bool) -> float:
        found = [self._in_layer[index][in_order] for index in range(start, end) if index in self._in_layer]
        return fmean(found) if found else 0

    def _layer_has_start_of(self, repeat: Repeat, in_order: bool) -> bool:
        """Whether the text layer can judge. It may be garbled or a mere stamp, and a table may be a pasted picture."""
        end = repeat.start + repeat.period
        if not any(index in self._in_layer for index in range(repeat.start, end)):
            return False
        # The second time counts too, since the words before the first may have been misread.
        if any(self._share_in_layer(at, at + repeat.period, in_order) >= 0.7 for at in (repeat.start, end)):
            return True
        return not repeat.has_cells and self._share_in_layer(0, repeat.start, in_order=False) >= 0.7

    def _loop(self, repeat: Repeat, by_layer: bool = False, in_order: bool = False) -> Loop:
        """Keep the first of the repeats and those that the evidence vouches for, up to the end of a line."""
        period, end = repeat.period, repeat.end_of(1)
        while end + period < len(self._symbols) and (
            self._share_in_layer(end, end + period, in_order) > 0.5 if by_layer else end < self._vouched
        ):
            end += period
        return Loop(self._symbols[end].start)


def _trigrams(text: list[str]) -> list[tuple[str, ...]]:
    """Each word, after the two before it."""
    return list(zip(["", "", *text], ["", *text], text, strict=False))


def _has_grown(line: str, before: str) -> bool:
    """Whether a line is the one before it, with a piece of that written once more."""
    extra = len(line) - len(before)
    same = next((index for index, (a, b) in enumerate(zip(line, before, strict=False)) if a != b), len(before))
    return 0 < extra <= same and line == before[:same] + before[same - extra :]


def _advances(box: Box, before: list[Box]) -> bool:
    """Whether a box is on the page, and in a place that no single box before it has mostly covered."""
    left, top, right, bottom = box
    if not (left < right <= 1 and top < bottom <= 1):
        return False
    area = (right - left) * (bottom - top)
    for other in before:
        width = min(right, other[2]) - max(left, other[0])
        height = min(bottom, other[3]) - max(top, other[1])
        is_container = (other[2] - other[0]) * (other[3] - other[1]) > 4 * area  # Such as a picture around its labels.
        if width > 0 and height > 0 and width * height > 0.6 * area and not is_container:
            return False
    return True


def has_close_repeats(text_layer: str) -> bool:
    """Whether three words come again within a few dozen, as in a table that an n-gram ban would falsify."""
    layer = words(text_layer)
    last_seen: dict[tuple[str, ...], int] = {}
    for index in range(len(layer) - 2):
        if index - last_seen.get(ngram := tuple(layer[index : index + 3]), -sys.maxsize) <= 25:
            return True
        last_seen[ngram] = index
    return False
