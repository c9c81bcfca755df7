"""Watches an answer as it streams, and tells a model that loops from a page that truly repeats.

An answer is suspect when its last tokens were written before, apart from their boxes and perhaps their numbers. It is
then judged by the best evidence there is: its boxes, the PDF's text layer, and the picture.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise, takewhile
from statistics import fmean

from foveal.cli.convert.ink import Ink
from foveal.cli.convert.pages import Box
from foveal.cli.convert.symbols import Symbol, split_finished, words

_SUSPECT_TOKENS = 150
_CHECK_TOKENS = 12  # Tokens between checks.
_BOXES_COMPARED = 6
_MOST_COLUMNS = 100
_MOST_ROWS = 200  # From the top of a page to its bottom.
_TOKENS_IN_A_LINE = 20  # Of the lowest lines, of which a real one takes several.
_TOKENS_ACROSS_THE_PAGE = 180  # In one line of small print, with a token for each character.
_SPARE_TOKENS = 150  # What an element may have beyond the lines that are counted in the picture.
_MOST_PHRASE_TOKENS = 250  # How long a phrase may repeat in one paragraph, with no evidence for it.
_FEWEST_ROWS = 3  # Fewer short lines may be a heading and a page number, beside rows that look like prose.
_GROWING_LINES = 6  # Hardly any outline is so deep.
# What leaders and rules are drawn with. In a table, a leader may run on through cell after cell.
_FILLER = re.compile(r"[\s.·•∙⋅…‥_=~*\u2010-\u2015\u2500-]+|<fcel>")
_CELL = re.compile(r"<([felux]cel|[cr]hed|srow|t[dh]\b.*)>|\|+|&")
_LINE_END = re.compile(r"\n|<nl>|\\\\|<br ?/?>|</(?!t[dh]>|[biu]>|su[bp]>).*>")
_PLACE_KEY, _NUMBER_KEY = "\0", "\1"


@dataclass(frozen=True, slots=True)
class Loop:
    start: int  # The good text ends at this character.
    is_filler: bool = False  # Endless dots, dashes or blanks, after which the answer could go on.
    is_certain: bool = True  # If not, nothing shows whether the page repeats.


@dataclass(frozen=True, slots=True)
class _Repeat:
    """From `start + period` on, each symbol is like the one that is `period` before it."""

    start: int
    period: int
    is_exact: bool  # If not, the numbers change.


class PageLoopDetector:
    """`is_patient` lets a repeat that has no evidence either way run for as long as the page has room for it."""

    def __init__(self, text_layer: str, ink: Ink, is_patient: bool = False) -> None:
        self.text = ""
        self._ink = ink
        self._is_patient = is_patient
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
        trigrams = zip(["", "", *layer], ["", *layer], layer, strict=False)
        self._unused: Counter[str | tuple[str, ...]] = Counter([*layer, *trigrams])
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
        if _LINE_END.fullmatch(symbol.text) and not self._is_in_row:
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
        tokens = 0
        while tokens < _SUSPECT_TOKENS:
            if tail == 0:
                return None
            tail -= 1
            tokens += self._symbols[tail].tokens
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
                return self._judge(_Repeat(earlier, period, keys is self._keys), tail)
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

    def _judge(self, repeat: _Repeat, tail: int) -> Loop | None:
        unit = self._symbols[repeat.start : repeat.start + repeat.period]
        has_cells = any(_CELL.fullmatch(symbol.text) for symbol in unit)
        boxes = self._repeated_boxes(repeat)
        if boxes and fmean(not _advances(box, before) for box, before, _ in boxes) > 0.5:
            return self._loop(repeat)
        in_order = repeat.is_exact and not has_cells  # A text layer may give a table column by column.
        if self._layer_has_start_of(repeat, has_cells, in_order):
            share = self._share_in_layer(tail, len(self._symbols), in_order)
            return None if share > 0.5 else self._loop(repeat, by_layer=True, in_order=in_order)
        if boxes and fmean(self._ink.looks_alike(box, twin) for box, _, twin in boxes) >= 0.5:
            self._vouched = tail
            return None
        is_regular = repeat.is_exact or self._counts_evenly(repeat, tail)
        if boxes and is_regular:
            return self._loop(repeat)
        lines = sum(bool(_LINE_END.fullmatch(symbol.text)) for symbol in unit)
        is_figures = not is_regular and lines and (has_cells or not any(symbol.kind == "word" for symbol in unit))
        if not boxes and (loop := self._past_its_room(repeat, has_cells, bool(lines), is_regular)):
            return loop
        if is_figures:
            room = 3 * self._ink.most_lines  # A page may have three tables side by side.
        elif lines:
            room = self._ink.most_lines
        elif has_cells:
            room = _MOST_COLUMNS
        else:
            room = self._ink.most_lines * _TOKENS_IN_A_LINE // _tokens(unit)
        if (len(self._symbols) - repeat.start) // repeat.period > room:
            return self._loop(repeat)
        # Any table of figures has rows of one shape. It is in doubt only if a text layer that has the rest lacks it.
        if is_figures and self._share_in_layer(0, repeat.start, in_order=False) < 0.7:
            return None
        return None if self._is_patient else Loop(self._loop(repeat).start, is_certain=False)

    def _past_its_room(self, repeat: _Repeat, has_cells: bool, has_lines: bool, is_regular: bool) -> Loop | None:
        """A loop if the table or the paragraph that repeats has outgrown its box or, without one, the page."""
        box = self._boxes[-1] if self._boxes and self._boxes[-1][0] < repeat.start else None
        if has_lines:
            return self._rows_past_box(*box) if box else self._rows_past_page(repeat, has_cells)
        if has_cells:
            return None
        repeats = self._symbols[repeat.start + repeat.period :]
        # In one paragraph, only figures truly repeat for long, as in a listing, and only a box can vouch for them.
        is_listing = box and any(symbol.kind == "number" for symbol in repeats)
        if is_regular and not is_listing and _tokens(repeats) > _MOST_PHRASE_TOKENS:
            return self._loop(repeat)
        if box and (room := self._ink.lines_in(box[1])):
            start, (left, _, right, _) = box
            if _tokens(self._symbols[start:]) > room * (right - left) * _TOKENS_ACROSS_THE_PAGE + _SPARE_TOKENS:
                return self._loop(repeat)
        return None

    def _rows_past_box(self, start: int, box: Box) -> Loop | None:
        if not (room := self._ink.lines_in(box)):
            return None
        rows = self._rows_from(start)
        # A blank row leaves no line in the picture, so only the box's height bounds those.
        most_rows = int(abs(box[3] - box[1]) * _MOST_ROWS) + 1
        return _too_many([row for row in rows if _filled_cells(row)][room:]) or _too_many(rows[most_rows:])

    def _rows_past_page(self, repeat: _Repeat, has_cells: bool) -> Loop | None:
        """Count the rows that repeat, and those before them in their table that fill as many cells."""
        rows = [row for row in self._rows_from(repeat.start)[1:] if _filled_cells(row)]
        if not rows:
            return None
        cells = min(map(_filled_cells, rows))
        if has_cells:
            before = [row for row in self._rows_from(0) if row[0].start < rows[0][0].start]
            table = takewhile(lambda row: any(_CELL.fullmatch(symbol.text) for symbol in row), reversed(before))
            rows[:0] = reversed([row for row in table if _filled_cells(row) == cells])
        # In UTF-8, so that Chinese and Japanese count as wide.
        texts = ("".join(symbol.text.strip() for symbol in row if symbol.kind != "markup") for row in rows)
        room = self._ink.rows_like(cells, max(len(text.encode(errors="replace")) for text in texts))
        if room < _FEWEST_ROWS:
            room = self._ink.lines_in((0, 0, 1, 1))
        return _too_many(rows[room:]) if room else None

    def _rows_from(self, start: int) -> list[list[Symbol]]:
        """The finished lines. The first begins at `start`."""
        starts = [start, *(index for index in self._line_starts if index > start)]
        return [self._symbols[begin:end] for begin, end in pairwise(starts)]

    def _repeated_boxes(self, repeat: _Repeat) -> list[tuple[Box, list[Box], Box]]:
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

    def _layer_has_start_of(self, repeat: _Repeat, has_cells: bool, in_order: bool) -> bool:
        """Whether the text layer can judge. It may be garbled or a mere stamp, and a table may be a pasted picture."""
        end = repeat.start + repeat.period
        if not any(index in self._in_layer for index in range(repeat.start, end)):
            return False
        # The second time counts too, since the words before the first may have been misread.
        if any(self._share_in_layer(at, at + repeat.period, in_order) >= 0.7 for at in (repeat.start, end)):
            return True
        return not has_cells and self._share_in_layer(0, repeat.start, in_order=False) >= 0.7

    def _counts_evenly(self, repeat: _Repeat, tail: int) -> bool:
        """Whether each number goes up by the same step from one repeat to the next."""
        steady = []
        for index in range(max(tail, repeat.start + 2 * repeat.period), len(self._symbols)):
            if self._symbols[index].kind == "number":
                last, before, first = (int(self._symbols[index - back * repeat.period].text) for back in range(3))
                steady.append(last - before == before - first)
        return bool(steady) and fmean(steady) >= 0.9

    def _loop(self, repeat: _Repeat, by_layer: bool = False, in_order: bool = False) -> Loop:
        """Keep the first of the repeats and those that the evidence vouches for, up to the end of a line."""
        count = len(self._symbols)
        period = repeat.period
        line_starts = (
            index
            for index in range(repeat.start, min(repeat.start + period, count - period))
            if index == 0 or _LINE_END.fullmatch(self._symbols[index - 1].text)
        )
        end = next(line_starts, repeat.start) + period
        while end + period < count and (
            self._share_in_layer(end, end + period, in_order) > 0.5 if by_layer else end < self._vouched
        ):
            end += period
        return Loop(self._symbols[end].start)


def _tokens(symbols: Iterable[Symbol]) -> int:
    return sum(symbol.tokens for symbol in symbols)


def _filled_cells(row: list[Symbol]) -> int:
    """How many of a row's cells have a word or a number. A line of text is one cell."""
    cells = groupby(row, lambda symbol: bool(_CELL.fullmatch(symbol.text)))
    return sum(any(symbol.kind in ("word", "number") for symbol in cell) for _, cell in cells)


def _too_many(extra_rows: list[list[Symbol]]) -> Loop | None:
    return Loop(extra_rows[0][0].start) if sum(map(_tokens, extra_rows)) > _SPARE_TOKENS else None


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
