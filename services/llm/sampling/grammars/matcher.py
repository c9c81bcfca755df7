"""A sequence's state in its grammar, computed in this process."""

import copy
import math
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from foveal.errors import InvalidRequest
from foveal.formats.schemas import MAX_SYMBOLS

Stops = Sequence[int] | NDArray[np.int64]

# Errors of llguidance's that do not say which limit was passed.
_UNNAMED_LIMITS = {
    "grammar.symbols.len()": f"it is too large. It may compile to at most {MAX_SYMBOLS} symbols.",
    "Current row has": "too many things may come next, such as over 500 optional properties in a row. The parser may "
    f"have at most {LLParserLimits().max_items_in_row} items in a row.",
    "too many expressions": "a pattern is too complex. The lexer may build at most "
    f"{LLParserLimits().initial_lexer_fuel} expressions at first, and {LLParserLimits().step_lexer_fuel} for a token.",
}
SLOW_MASK_SECONDS = 0.002  # Most masks take a tenth of this. An ambiguous grammar's can take ten times as long.
# Lexemes with these options need llguidance to take bytes back, and some of their paths make it panic.
_FRAGILE = re.compile(r"\b(stop|max_tokens)\s*[=#/]")
_ALLOWED = 200  # A token's byte in llguidance's mask.


@dataclass(frozen=True, slots=True)
class MatcherState:
    """What a grammar allows at one position."""

    mask: bytes
    is_accepting: bool
    end: int  # The token with which llguidance ends a text.

    @property
    def forced(self) -> int | None:
        """The only token that may come next, if there is one. llguidance masks each fast-forward token in this way."""
        first = self.mask.find(_ALLOWED)
        return first if first not in (-1, self.end) and self.mask.find(_ALLOWED, first + 1) < 0 else None

    def allows(self, token: int) -> bool:
        return token != self.end and bool(self.mask[token])

    def allowed(self, stops: Stops, early: bool) -> NDArray[np.bool_]:
        return allowed_tokens(self.mask, self.is_accepting, self.end, stops, early)


class Matcher:
    """One sequence's state in its grammar.

    Copies share llguidance's lexer and its lock, so a panic in one breaks them all.
    """

    def __init__(self, matcher: LLMatcher, end: int, is_fragile: bool = False) -> None:
        self.is_fragile = is_fragile  # Whether a token that its mask allows may cause a panic.
        self._matcher = matcher
        self._end = end
        self._mask: bytes | None = None  # For the next token, once it is computed.
        self.seconds = 0.0  # The CPU time that the latest mask took.
        self._computing = threading.Lock()
        self.has_mask = False  # Whether `compute_mask` would return at once.
        self.rest = math.inf if is_fragile else 0.0  # The tokens to let pass before it looks ahead for a draft.

    def copy(self) -> "Matcher":
        with self._computing:
            twin = copy.copy(self)
            twin._matcher = self._matcher.deep_copy()
        twin._computing = threading.Lock()
        return twin

    def is_broken(self) -> bool:
        """Whether one of its copies has panicked. Validating a token is the cheapest call that takes their lock."""
        probe = self.copy()._matcher
        probe.validate_tokens([0])
        return probe.is_error()

    @property
    def has_slow_mask_ahead(self) -> bool:
        """Whether the next mask is likely to take too long for a whole batch to wait for it."""
        return self._mask is None and self.seconds > SLOW_MASK_SECONDS

    def compute_mask(self) -> bytes:
        """A byte for each token, which is zero if the grammar forbids it next. llguidance releases the GIL for it."""
        with self._computing:
            if self._mask is None:
                began = time.thread_time()
                self._mask = self._matcher.compute_logit_bias()
                self.seconds = time.thread_time() - began
            if self._matcher.is_error():
                raise refusal(self._matcher.get_error())
            self.has_mask = True
            return self._mask

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def consume(self, token: int) -> None:
        with self._computing:
            self._matcher.consume_token(token)
            self._mask = None
            self.has_mask = False
            self.rest -= 1

    @property
    def is_accepting(self) -> bool:
        return self._matcher.is_accepting()

    def state(self) -> MatcherState:
        return MatcherState(self.compute_mask(), self.is_accepting, self._end)

    def allowed(self, stops: Stops, early: bool) -> NDArray[np.bool_]:
        return self.state().allowed(stops, early)


def allowed_tokens(mask: bytes, is_accepting: bool, end: int, stops: Stops, early: bool) -> NDArray[np.bool_]:
    """The next token's mask. Stop tokens need a point where the grammar can end or, if `early`, where it must."""
    allowed = np.frombuffer(mask, np.uint8) != 0
    allowed[end] = False
    if is_accepting and not (early and allowed.any()):
        allowed[stops if len(stops) or allowed.any() else end] = True
    return allowed


def compile_lark(lark: str, vocabulary: LLTokenizer) -> Matcher:
    """The state at a grammar's start. This cannot be interrupted, and some grammars take minutes or crash it."""
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    if matcher.is_error():
        raise refusal(matcher.get_error())
    start = Matcher(matcher, vocabulary.eos_token, bool(_FRAGILE.search(lark)))
    start.compute_mask()  # Every copy then has it.
    return start


def refusal(error: str) -> InvalidRequest:
    """Only the first line of llguidance's error is used, because the rest quote the grammar."""
    reason = error.splitlines()[0][:300]
    reason = next((named for sign, named in _UNNAMED_LIMITS.items() if sign in reason), reason)
    return InvalidRequest(f"The schema or grammar cannot be used: {reason}", "grammar")
