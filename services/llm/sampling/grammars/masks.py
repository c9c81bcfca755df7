"""Computing masks off the engine's thread, since any of a grammar's masks may take llguidance seconds."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from foveal.errors import InvalidRequest
from foveal.rpc.threads import FairThreadPool
from foveal.services.llm.sampling.grammars.isolated import AnyMatcher, IsolatedMatcher
from foveal.services.llm.sampling.grammars.lookahead import Guess, Lookahead, look_ahead, next_guess
from foveal.services.llm.sampling.grammars.matcher import SLOW_MASK_SECONDS, Matcher

_HANDOFF_SECONDS = 0.01  # Another thread may need this long to get a core and the GIL.
_SLOW_SHARE = 0.25  # Slow masks may make a step this much longer.


class MaskThreads:
    def __init__(self) -> None:
        self._quick = ThreadPoolExecutor(4, "foveal-masks")  # One works, unless others are held by slow masks.
        self._slow = FairThreadPool({math.inf: 1})

    def compute_quick(self, matchers: list[AnyMatcher], step_seconds: float) -> None:
        """Compute the masks that should be quick, but wait only as long as that should take. See `has_mask` after."""
        quick = [matcher for matcher in matchers if not matcher.has_slow_mask_ahead]
        seconds = _HANDOFF_SECONDS + SLOW_MASK_SECONDS * len(quick)
        spare = _SLOW_SHARE * step_seconds
        for matcher in matchers:  # After a long step, waiting for a slow mask costs less than skipping the next step.
            if isinstance(matcher, Matcher) and matcher.has_slow_mask_ahead and matcher.seconds <= spare:
                quick.append(matcher)
                spare -= matcher.seconds
                seconds += matcher.seconds
        if not quick:
            return
        late = threading.Event()

        def compute() -> None:
            for matcher in quick:
                if not late.is_set():
                    with suppress(InvalidRequest):  # `compute_slow` raises it again, for its own sequence alone.
                        matcher.compute_mask()

        wait([self._quick.submit(compute)], seconds)
        late.set()

    def look_ahead(self, proposed: dict[Matcher, list[Guess]], most: int) -> dict[Matcher, Lookahead]:
        """The drafts of matchers that have their masks, from the guesses for each. Any that come late are left out."""
        if not (starting := [matcher for matcher in proposed if next_guess(matcher.state(), proposed[matcher])]):
            return {}
        found: dict[Matcher, Lookahead] = {}
        late = threading.Event()

        def compute() -> None:
            for matcher in starting:
                if not late.is_set():
                    found[matcher] = look_ahead(matcher, proposed[matcher], most)

        wait([self._quick.submit(compute)], _HANDOFF_SECONDS + SLOW_MASK_SECONDS * len(starting))
        late.set()
        return found.copy()

    async def compute_slow(self, matcher: AnyMatcher) -> None:
        thread = matcher.thread if isinstance(matcher, IsolatedMatcher) else self._slow
        await thread.run(0, matcher.compute_mask)

    def close(self) -> None:
        self._quick.shutdown()
