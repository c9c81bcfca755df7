"""Ending a stream of text at a stop string, wherever the tokens cut that string."""

from bisect import bisect_left
from collections.abc import Sequence


class StopStrings:
    """Holds back text that could begin a stop string. `found` is the stop string that matched, once one has."""

    def __init__(self, stops: Sequence[str], keep: bool = False) -> None:
        """With `keep`, the text ends after the stop string, and not before it."""
        self._keep = keep
        self._stops = sorted(stop for stop in stops if stop)
        self._held = ""
        self.found = ""

    def add(self, text: str, last: bool) -> str:
        """The text that is now known to come before any stop string."""
        text = self._held + text
        if starts := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.found = min(starts)
            return text[: start + self._keep * len(self.found)]
        safe = 0 if self._stops and not last else len(text)
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
