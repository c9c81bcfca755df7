"""Drafting from a prediction, and from what the answer has written around the parts that it took from there.

At each token an answer either takes the prediction's next word, in one of its spellings, or writes something else, such
as markup. Counts of what it has done in the same context say which is likeliest, so a format is learned within a line
or two, and a prediction that is of no use is soon drafted from no more.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from foveal.services.llm.speculation.prediction import Place, Prediction

# A move is a token, or `~index` of one of the next word's spellings.
_SPELLINGS = (~0, ~1, ~2)
_RECENT = 4  # The tokens that a context, or a search for the answer's place, may cover.
_LONGEST_RUN = 8
_LONGEST_GAP = 40
_TRUSTED_RUN = 2  # A shorter run may be an accident, such as a digit in a tag.
_PRIOR_WEIGHT = 1.5  # How many observations a broader context counts for, in a narrower one.
_MOST_FOLLOWED = 32  # Tokens at once. Earlier ones are skipped, so that no step waits for a long answer.
_MOST_CONTEXTS = 2**15
_LONGEST_REST = 128  # Tokens.


class _State(NamedTuple):
    place: Place = Place()
    trusted: Place = Place()  # The last place that was surely right.
    run: int = 0  # How many of the last tokens came from the prediction.
    gap: int = 0  # How many have come since the last that surely did.
    recent: tuple[int, ...] = ()


@dataclass(slots=True)
class _Counts:
    """What has followed one context. A token counts for itself, and for each spelling that would have given it."""

    total: int = 0
    by_move: dict[int, int] = field(default_factory=dict)
    likeliest_token: int = 0


class PredictionProposer:
    def __init__(self, prediction: Prediction, prompt_length: int) -> None:
        self._prediction = prediction
        self._followed = prompt_length
        self._state = _State()
        self._counts: dict[Hashable, _Counts] = {}
        self._guesses: list[tuple[int | None, float]] = []
        self._after_guesses = self._state
        self._lost = 0  # The tokens since the answer last followed the prediction, or a confident guess was right.
        self._rests = False

    def follow(self, token_ids: Sequence[int]) -> None:
        """Learn from the new tokens. The longer the prediction has been of no use, the more of them are skipped."""
        if not (new := len(token_ids) - self._followed):
            return
        self._rests = self._lost >= 2 * _MOST_FOLLOWED and new < min(self._lost // 2, _LONGEST_REST)
        if self._rests:
            return
        guessed, acceptance = self._guesses[0] if self._guesses else (None, 0)
        self._lost = 0 if acceptance > 0.5 and guessed == token_ids[self._followed] else self._lost + new
        if len(self._counts) > _MOST_CONTEXTS:
            self._counts.clear()
        for token in token_ids[-min(new, _MOST_FOLLOWED) :]:
            self._learn(token)
            self._state = self._next(self._state, token)
            if self._state.run > _TRUSTED_RUN:
                self._lost = 0
        self._followed = len(token_ids)
        self._guesses = []
        self._after_guesses = self._state

    def guess(self, ahead: int) -> int | None:
        return self._guessed(ahead)[0]

    def acceptance(self, ahead: int) -> float:
        return self._guessed(ahead)[1]

    def _guessed(self, ahead: int) -> tuple[int | None, float]:
        if self._rests:
            return None, 0
        while len(self._guesses) <= ahead:
            if self._guesses:
                if (last := self._guesses[-1][0]) is None:
                    return None, 0
                self._after_guesses = self._next(self._after_guesses, last)
            self._guesses.append(self._likeliest(self._after_guesses))
        return self._guesses[ahead]

    def _likeliest(self, state: _State) -> tuple[int | None, float]:
        """Each context's counts refine the estimate from the broader context before it."""
        word = self._prediction.word(state.place)
        known = [counts for context in _contexts(state, word) if (counts := self._counts.get(context))]
        tokens = {counts.likeliest_token: counts.likeliest_token for counts in known}
        spelled = dict(zip(_SPELLINGS, self._prediction.spellings(word), strict=True))
        best: tuple[int | None, float] = None, 0
        for move, token in (*spelled.items(), *tokens.items()):
            if token is not None:
                probability = _prior(state, move)
                for counts in known:
                    probability = (counts.by_move.get(move, 0) + _PRIOR_WEIGHT * probability) / (
                        counts.total + _PRIOR_WEIGHT
                    )
                if probability > best[1]:
                    best = token, probability
        return best

    def _learn(self, token: int) -> None:
        word = self._prediction.word(self._state.place)
        spelled = zip(_SPELLINGS, self._prediction.spellings(word), strict=True)
        moves = [token, *(move for move, first in spelled if first == token)]
        for context in _contexts(self._state, word):
            counts = self._counts.get(context) or self._counts.setdefault(context, _Counts())
            counts.total += 1
            for move in moves:
                counts.by_move[move] = counts.by_move.get(move, 0) + 1
            if counts.by_move[token] >= counts.by_move.get(counts.likeliest_token, 0):
                counts.likeliest_token = token

    def _next(self, state: _State, token: int) -> _State:
        prediction = self._prediction
        recent = (*state.recent[1 - _RECENT :], token)
        piece = prediction.piece(token)
        if piece.isspace() and not state.run:
            return _State(state.place, state.trusted, 0, state.gap + 1, recent)
        run = state.run + 1
        if not (place := prediction.after(state.place, piece)):
            found = prediction.find(state.trusted, [prediction.piece(each) for each in recent])
            place, run = found or (state.trusted, 0)
        if run >= _TRUSTED_RUN or (run and len(piece) > 3):
            return _State(place, place, run, 0, recent)
        return _State(place, state.trusted, run, state.gap + 1, recent)


def _contexts(state: _State, word: bytes) -> list[Hashable]:
    """From the broadest to the narrowest."""
    run = min(state.run, _LONGEST_RUN)
    gap = min(state.gap, _LONGEST_GAP)
    breaks = word[:1] in b"\r\n"
    recent = state.recent
    copying = run >= _TRUSTED_RUN
    return [
        (0, run, breaks),
        (1, copying, breaks, recent[-1:]),
        (2, copying, breaks, recent[-2:]),
        (3, gap, breaks, recent[-1:]),
        (4, gap, breaks, recent),
    ]


def _prior(state: _State, move: int) -> float:
    return (state.run + 0.3) / (state.run + 1.5) if move < 0 else 0
