"""Answers that repeat themselves: `repetition_detection` ends them, and the n-gram ban steers them away.

Both keep one count for each distance, so a token costs one pass over an array, whatever the answer holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foveal.records import NgramBan, RepetitionDetection


@dataclass(frozen=True, slots=True)
class _Repeats:
    """Index d - 1 of each array is for a distance of d tokens."""

    recent: NDArray[np.int32]  # The answer's last tokens, the latest first, and -1 before its start.
    lengths: NDArray[np.int32]  # How many of its last tokens each equal the token that distance before.

    @classmethod
    def none(cls, distances: int) -> "_Repeats":
        return cls(np.full(distances, -1, np.int32), np.zeros(distances, np.int32))

    def after(self, tokens: Sequence[int]) -> "_Repeats":
        recent, lengths = self.recent, self.lengths
        for token in tokens:
            lengths = (lengths + 1) * (recent == token)
            recent = np.concatenate(([token], recent), dtype=np.int32)[:-1]
        return _Repeats(recent, lengths)


class LoopDetector:
    """A pattern of p tokens has come n times once the last p * (n - 1) tokens each equal the token p before."""

    def __init__(self, detection: RepetitionDetection, answer: Sequence[int]) -> None:
        sizes = np.arange(1, detection.max_pattern_size + 1)
        self._needed = np.where(sizes < detection.min_pattern_size, np.inf, sizes * (detection.min_count - 1))
        self._repeats = _Repeats.none(len(sizes)).after(answer[-len(sizes) * detection.min_count :])

    def add(self, token: int) -> None:
        self._repeats = self._repeats.after((token,))

    @property
    def found(self) -> bool:
        return bool((self._repeats.lengths >= self._needed).any())


class NgramBanner:
    """The tokens that would complete an n-gram which the window already has."""

    def __init__(self, ban: NgramBan, answer: Sequence[int]) -> None:
        self._prefix = ban.ngram_size - 1
        self._whitelist = frozenset(ban.whitelist_token_ids)
        self._repeats = _Repeats.none(max(ban.window_size - self._prefix, 0)).after(answer[-ban.window_size :])
        self._drafted: tuple[int, ...] = ()  # The last that was asked about. Each row of a draft adds one token.
        self._after_draft = self._repeats

    def add(self, token: int) -> None:
        self._repeats = self._after_draft = self._repeats.after((token,))
        self._drafted = ()

    def banned(self, drafted: tuple[int, ...]) -> NDArray[np.int64]:
        """For the token that follows the answer and then `drafted`."""
        known = len(self._drafted)
        if drafted[:known] == self._drafted:
            repeats = self._after_draft.after(drafted[known:])
        else:
            repeats = self._repeats.after(drafted)
        self._drafted = drafted
        self._after_draft = repeats
        tokens = set(repeats.recent[repeats.lengths >= self._prefix].tolist())
        return np.fromiter(tokens - self._whitelist - {-1}, np.int64)
