"""Compiling a grammar in a child process, and matchers whose state stays there."""

import math
from collections.abc import Callable

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from foveal.formats.grammar import as_lark
from foveal.records import Grammar
from foveal.resources.process import MAX_MEMORY_MIB, Process, ProcessDied
from foveal.rpc.threads import FairThreadPool
from foveal.services.llm.sampling.grammars.matcher import Matcher, Stops, allowed_tokens, compile_lark, refusal

State = tuple[bytes, bool, bool]  # The next mask, whether the grammar can end here, and whether it must.

CRASHED = f"it is nested too deeply for llguidance, or needs more than {MAX_MEMORY_MIB} MiB."


class GrammarHost:
    """What a child process holds: first the vocabulary, in a fork of that a grammar, and in a fork of that matchers."""

    def __init__(self, load_vocabulary: Callable[[], LLTokenizer]) -> None:
        self._vocabulary = load_vocabulary()
        self._matchers: dict[int, Matcher] = {}

    def compile(self, grammar: Grammar) -> str:
        """Returns the grammar in Lark's notation."""
        lark = as_lark(grammar)
        self._start = compile_lark(lark, self._vocabulary)
        return lark

    def start(self) -> State:
        return _state(self._start)

    def advance(self, choice: int, tokens: list[int]) -> State:
        if choice not in self._matchers:
            self._matchers[choice] = self._start.copy()
        for token in tokens:
            self._matchers[choice].consume(token)
        return _state(self._matchers[choice])


def _state(matcher: Matcher) -> State:
    return matcher.compute_mask(), matcher.is_accepting, matcher.complete


class IsolatedMatcher:
    """A `Matcher` in a child process. The engine's thread only queues tokens, and `thread` fetches each mask."""

    def __init__(self, process: Process, thread: FairThreadPool, choice: int, start: State, end: int) -> None:
        self.thread = thread
        # The grammar's end is known only with the next mask, so the sequence takes one more step, for a stop token.
        self.complete = False
        self.process = process
        self._choice = choice
        self._state = start
        self._end = end
        self._unsent: list[int] = []

    @property
    def has_mask(self) -> bool:
        return not self._unsent

    @property
    def has_slow_mask_ahead(self) -> bool:
        return bool(self._unsent)

    def compute_mask(self) -> bytes:
        if self._unsent:
            try:
                self._state = self.process.call("advance", self._choice, self._unsent)
            except ProcessDied:
                raise refusal(CRASHED) from None
            self._unsent = []
        return self._state[0]

    def consume(self, token: int) -> None:
        self.complete = self._state[2] or token == self._end
        if not self.complete:
            self._unsent.append(token)

    def allowed(self, stops: Stops, early: bool) -> NDArray[np.bool_]:
        return allowed_tokens(self.compute_mask(), self._state[1], self._end, stops, early)


AnyMatcher = Matcher | IsolatedMatcher


def isolated_matchers(compiled: Process, count: int, end: int) -> list[IsolatedMatcher]:
    """One request's matchers. They share a fork of `compiled`, which ends when they are dropped."""
    process = compiled.fork()
    thread = FairThreadPool({math.inf: 1})
    start = process.call("start")
    return [IsolatedMatcher(process, thread, choice, start, end) for choice in range(count)]
