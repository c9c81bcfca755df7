"""How much of a repeat the picture has room for, in the box around it or, without a box, on the whole page."""

from itertools import pairwise, takewhile

from foveal.cli.convert.alike import Run
from foveal.cli.convert.ink import PAGE, Ink
from foveal.cli.convert.pages import Box
from foveal.cli.convert.repeats import CELL, Repeat, characters, filled_cells, tokens
from foveal.cli.convert.symbols import Symbol

_SPARE_TOKENS = 100  # What an answer may have beyond the room that is counted in the picture.
_SPARE_ROW_TOKENS = 150  # The same for a count of all lines, which misses some in a skewed scan.
_MOST_PHRASE_TOKENS = 200  # How long a phrase may repeat in one paragraph, with no evidence for it.
_TOKENS_ACROSS_THE_PAGE = 180  # In one line of small print, with a token for each character.
_LISTING_LINE, _WIDE_LINE = 100, 250  # Widths in pixels, of which the page has 1,000.
_FEWEST_ROWS = 3  # Fewer short lines may be a heading and a page number.


class Room:
    """`box` is that of the table or the paragraph in which the repeat is, with the index of the box's last symbol."""

    def __init__(self, repeat: Repeat, line_starts: list[int], box: tuple[int, Box] | None, ink: Ink) -> None:
        self._repeat = repeat
        self._symbols = repeat.symbols
        self._line_starts = line_starts
        self._ink = ink
        box = box if box and ink.lines_in(box[1]) else None  # A box with nothing in it is misplaced.
        self._box_end = box[0] if box else None
        self._box = box[1] if box else PAGE

    def overrun(self) -> int | None:
        """The index of the symbol at which the picture's lines are used up, if the answer is well past it."""
        if self._repeat.has_lines:
            return self._if_past(self._end_of_rows(), _SPARE_ROW_TOKENS)
        return None if self._repeat.has_cells else self._paragraph_overrun()

    def unseen(self) -> int | None:
        """The index of the first repeat that the picture does not show, if the answer is well past it.

        This is stricter than `overrun`, but wrong for handwriting, in which equal lines do not look alike.
        """
        if self._repeat.has_lines:
            return self._if_past(self._end_of_repeats(), _SPARE_TOKENS)
        if self._repeat.has_cells:
            return self._if_past(self._repeat.end_of(self._ink.most_cells), _SPARE_TOKENS)
        return None

    def has_table(self) -> bool:
        """Whether the repeat may be part of a table that is on the page."""
        if not self._repeat.has_lines:
            return self._repeat.has_cells
        return self._box_end is not None or self._has_columns()

    def _has_columns(self) -> bool:
        """Whether the page has columns as narrow as the repeat's cells."""
        widest = max(map(_width, filled_cells(self._repeat.unit)), default=0)
        return self._ink.rows_like(1, widest) >= _FEWEST_ROWS

    def _if_past(self, end: int | None, spare: int) -> int | None:
        return end if end and tokens(self._symbols[end:]) > spare else None

    def _end_of_repeats(self) -> int | None:
        """Blank rows show as rules, and rows that hardly change as lines that look alike."""
        repeat = self._repeat
        if not characters(repeat.unit):
            rules = self._ink.rules_in(self._box)
            # A row may have only signs, such as dashes, or boxes to tick.
            has_signs = any(_width([symbol]) and not CELL.fullmatch(symbol.text) for symbol in repeat.unit)
            return repeat.end_of(max(rules, self._ink.lines_in(self._box) if has_signs else 1))
        # Rows that only count may change too much to look alike, but they do look like a table.
        if not (alike := repeat.alike_tail() or (None if self._has_columns() else repeat.regular_tail())):
            return None
        cells = len(filled_cells(repeat.unit)) if repeat.has_cells else 1
        run = self._run_of(alike.is_exact)
        times = run.times * (self._ink.side_by_side(run, cells) if self._box_end is None else 1)
        # A passage may come twice without looking alike, since its lines may break elsewhere.
        return alike.end_of(max(times, 2))

    def _run_of(self, is_exact: bool) -> Run:
        unit = self._repeat.unit
        longest = max(map(characters, filled_cells(unit)), default=0)
        # Lines are compared in strips of a third of the page, and the smallest print takes three pixels a character.
        width = max(characters(unit), min(longest * 5 // 2, _WIDE_LINE))
        return self._ink.run_in(self._box, width, is_exact)

    def _end_of_rows(self) -> int | None:
        """Each row takes a line of the picture, whatever it has in it."""
        if self._box_end is not None:
            rows, room = self._rows_from(self._box_end), self._ink.lines_in(self._box)
        elif rows := self._rows_like_the_repeat():
            room = self._ink.rows_like(min(len(filled_cells(row)) for row in rows), max(map(_width, rows)))
            room = room if room >= _FEWEST_ROWS else self._ink.lines_in(PAGE)
        else:
            return None
        if 0 < room < len(rows):  # Large print may have been taken for prose.
            room = max(room, self._run_of(is_exact=False).times)
        return self._symbols.index(rows[room][0]) if 0 < room < len(rows) else None

    def _rows_like_the_repeat(self) -> list[list[Symbol]]:
        """The rows that repeat, and those before them in their table that fill as many cells."""
        rows = self._rows_from(self._repeat.end_of(0))
        if not (rows and self._repeat.has_cells):
            return rows
        cells = min(len(filled_cells(row)) for row in rows)
        before = (row for row in reversed(self._rows_from(0)) if row[0].start < rows[0][0].start)
        table = takewhile(lambda row: any(CELL.fullmatch(symbol.text) for symbol in row), before)
        return [*reversed([row for row in table if len(filled_cells(row)) == cells]), *rows]

    def _rows_from(self, start: int) -> list[list[Symbol]]:
        """The finished lines that are not blank. The first begins at `start`."""
        starts = [start, *(index for index in self._line_starts if index > start)]
        return [row for begin, end in pairwise(starts) if characters(row := self._symbols[begin:end])]

    def _paragraph_overrun(self) -> int | None:
        """In one paragraph, only figures truly repeat for long, as in a listing, whose box then has alike lines."""
        regular, (left, _, right, _) = self._repeat.regular_tail(), self._box
        lines = 0
        if not regular:
            lines = self._ink.lines_in(self._box)
        elif self._box_end is not None and any(symbol.kind == "number" for symbol in regular.unit):
            lines = self._ink.run_in(self._box, _LISTING_LINE, regular.is_exact).times
        room = int(lines * (right - left) * _TOKENS_ACROSS_THE_PAGE) if lines >= _FEWEST_ROWS else 0
        return self._if_past((regular or self._repeat).end_of(1), max(room + _SPARE_TOKENS, _MOST_PHRASE_TOKENS))


def _width(symbols: list[Symbol]) -> int:
    """The characters that are printed, with signs but without spaces."""
    texts = (symbol.text.strip() for symbol in symbols if symbol.kind not in ("markup", "place"))
    return len("".join(texts).encode(errors="replace"))
