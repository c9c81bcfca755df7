"""The part of an answer that repeats, and what kind of text it is."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import groupby, pairwise

from foveal.cli.convert.symbols import Symbol

CELL = re.compile(r"<([felux]cel|[cr]hed|srow|t[dh]\b.*)>|\|+|&")
LINE_END = re.compile(r"\n|<nl>|\\\\|<br ?/?>|</(?!t[dh]>|[biu]>|su[bp]>).*>")
_REPEATS_COMPARED = 12
_FEWEST_REGULAR_TOKENS = 100
# Repeats with this share of their characters in common should look alike. A table's rows may have less, since
# a third reading saves them if they do not.
_UNCHANGED_IN_LINES, _UNCHANGED_IN_ROWS = 0.7, 0.6


@dataclass(frozen=True, slots=True)
class Repeat:
    """From `start + period` to the answer's end, each symbol is like the one that is `period` before it."""

    symbols: list[Symbol]  # The whole answer.
    start: int
    period: int
    is_exact: bool  # If not, the numbers change.

    @property
    def unit(self) -> list[Symbol]:
        return self.symbols[self.start : self.start + self.period]

    @property
    def times(self) -> int:
        return (len(self.symbols) - self.start) // self.period

    @property
    def has_cells(self) -> bool:
        return any(CELL.fullmatch(symbol.text) for symbol in self.unit)

    @property
    def has_lines(self) -> bool:
        return any(LINE_END.fullmatch(symbol.text) for symbol in self.unit)

    def regular_tail(self) -> "Repeat | None":
        """The last repeats, if their numbers stay the same or count, which a model can do without the page."""
        if self.is_exact:
            return self
        numbers = (self._numbers(self.start + time * self.period) for time in reversed(range(self.times)))
        steps = ([a - b for a, b in zip(after, before, strict=False)] for after, before in pairwise(numbers))
        times = next((len(list(same)) + 1 for _, same in groupby(steps)), 0)
        start = self.start + (self.times - times) * self.period
        is_long = times > 2 and tokens(self.symbols[start:]) >= _FEWEST_REGULAR_TOKENS
        return replace(self, start=start) if is_long else None

    def alike_tail(self) -> "Repeat | None":
        """The last repeats that would look alike in a picture. An exact repeat may have such rows before it."""
        if not self.is_exact:
            # Rows that are mostly zeros, with other figures here and there, need not look alike.
            end = self if self._is_mostly_words else self.regular_tail()
            least = _UNCHANGED_IN_ROWS if self.has_cells else _UNCHANGED_IN_LINES
            return end if end and end._unchanged_share >= least else None
        start = self.start
        while start and _is_like(self.symbols[start - 1], self.symbols[start - 1 + self.period]):
            start -= 1
        before = Repeat(self.symbols[: self.start + self.period], start, self.period, is_exact=False)
        if before.times > 1 and (alike := before.alike_tail()):
            return replace(alike, symbols=self.symbols)
        return self

    def end_of(self, times: int) -> int:
        """The index of the symbol after so many repeats, which are counted from the start of a line."""
        line_starts = (
            index
            for index in range(self.start, min(self.start + self.period, len(self.symbols) - self.period))
            if index == 0 or LINE_END.fullmatch(self.symbols[index - 1].text)
        )
        return next(line_starts, self.start) + times * self.period

    @property
    def _is_mostly_words(self) -> bool:
        return characters(symbol for symbol in self.unit if symbol.kind == "word") >= 0.6 * characters(self.unit) > 0

    @property
    def _unchanged_share(self) -> float:
        """The share of the characters that match those of the repeat before, if one is laid over the other."""
        matching = total = 0
        first = max(self.start + self.period, len(self.symbols) - _REPEATS_COMPARED * self.period)
        for start in range(first, len(self.symbols), self.period):
            by_shift: Counter[int] = Counter()
            shift = 0
            for symbol, twin in zip(self.symbols[start:], self.symbols[start - self.period : start], strict=False):
                if symbol.word:
                    by_shift[shift] += sum(a == b for a, b in zip(symbol.text, twin.text, strict=False))
                    shift += len(symbol.text) - len(twin.text)
                    total += len(symbol.text)
            matching += max(by_shift.values(), default=0)
        return matching / total if total else 1

    def _numbers(self, start: int) -> list[Decimal]:
        """The numbers that end in one repeat. A decimal is one number, although it is three symbols."""
        numbers = []
        for index in range(start, start + self.period):
            if self.symbols[index].kind == "number" and not self._is_point(index + 1):
                first = index - 2 if self._is_point(index - 1) else index
                numbers.append(Decimal("".join(symbol.text for symbol in self.symbols[first : index + 1])))
        return numbers

    def _is_point(self, index: int) -> bool:
        around = self.symbols[max(index - 1, 0) : index + 2]
        return [symbol.kind for symbol in around[::2]] == ["number", "number"] and around[1].text == "."


def _is_like(symbol: Symbol, other: Symbol) -> bool:
    return symbol.text == other.text or symbol.kind == other.kind == "number"


def tokens(symbols: Iterable[Symbol]) -> int:
    return sum(symbol.tokens for symbol in symbols)


def characters(symbols: Iterable[Symbol]) -> int:
    """The length of the words and numbers, in UTF-8 so that Chinese and Japanese count as wide."""
    return sum(len(symbol.text.encode(errors="replace")) for symbol in symbols if symbol.kind in ("word", "number"))


def filled_cells(row: list[Symbol]) -> list[list[Symbol]]:
    """The cells that have a word or a number. A line of text is one cell."""
    cells = (list(cell) for _, cell in groupby(row, lambda symbol: bool(CELL.fullmatch(symbol.text))))
    return [cell for cell in cells if characters(cell)]
