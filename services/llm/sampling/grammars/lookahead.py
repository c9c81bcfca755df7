"""Drafts under a grammar: the tokens that it forces or allows next, with the mask that follows each."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from foveal.errors import InvalidRequest
from foveal.services.llm.sampling.grammars.matcher import SLOW_MASK_SECONDS, Matcher, MatcherState

Guess = tuple[int, float]  # A token, and the estimated probability that it is accepted.
_REST_SECONDS = 0.001  # After a walk, a matcher lets one token pass for each of these that its copy and last mask took.


@dataclass(frozen=True, slots=True)
class Lookahead:
    """The tokens that a grammar lets a sequence draft at one position. The scheduler reads them as from a proposer."""

    guesses: list[Guess]
    states: list[MatcherState]  # The grammar's state after each guess.

    def guess(self, ahead: int) -> int | None:
        return self.guesses[ahead][0] if ahead < len(self.guesses) else None

    def acceptance(self, ahead: int) -> float:
        return self.guesses[ahead][1] if ahead < len(self.guesses) else 0


def next_guess(state: MatcherState, proposed: Sequence[Guess]) -> Guess | None:
    """A forced token is certain. Otherwise it is the first of `proposed`, if the grammar allows that."""
    if (forced := state.forced) is not None:
        return forced, 1
    return proposed[0] if proposed and state.allows(proposed[0][0]) else None


def look_ahead(matcher: Matcher, proposed: Sequence[Guess], most: int) -> Lookahead:
    """Walk a copy of the matcher along at most `most` tokens.

    The matcher itself needs no rollback, and stays sound if a wrong guess takes the copy past a limit of the parser.
    """
    found = Lookahead([], [])
    matcher.rest = math.inf  # No second walk starts while this one runs, so slow ones cannot take all the threads.
    began = time.thread_time()
    twin = matcher.copy()
    copying = time.thread_time() - began  # It grows with the answer.
    twin.seconds = 0
    with suppress(InvalidRequest):
        state = twin.state()
        while (
            len(found.guesses) < most and twin.seconds <= SLOW_MASK_SECONDS and (guess := next_guess(state, proposed))
        ):
            proposed = proposed[1:] if proposed and proposed[0][0] == guess[0] else ()
            twin.consume(guess[0])
            if twin.complete:  # The row before gives this token, and none comes after it.
                break
            state = twin.state()
            found.guesses.append(guess)
            found.states.append(state)
    matcher.rest = (copying + twin.seconds) // _REST_SECONDS
    return found
