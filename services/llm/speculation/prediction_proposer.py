"""Drafting from a prediction, and from what the answer has written around the parts that it took from there.

At each token an answer either takes the prediction's next word, in one of its spellings, or writes something else, such
as markup. Counts of what it has done in the same context say which is likeliest, so a format is learned within a line
or two, and a prediction that is of no use is soon drafted from no more.
"""

from collections import Counter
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
_PRIOR_WEIGHT = 2  # How many observations a broader context counts for, in a narrower one.
_BANDS = 8
_ESTIMATE_WEIGHT = 6  # How many guesses an estimate counts for, against the record of its band.
_FIRST_TRUST = 0.5  # The share of an estimate that is believed before any guess has been tried.
_TRUST_WEIGHT = 2
_LEAST_ACCEPTANCE = 0.4  # A step's second row costs more than its later ones, so a draft starts with no long shot.
_MOST_FOLLOWED = 32  # Tokens at once. Earlier ones are skipped, so that no step waits for a long answer.
_MOST_CONTEXTS = 2**15
_LONGEST_REST = 128  # Tokens.


class _State(NamedTuple):
    place: Place = Place()
    trusted: Place = Place()  # The last place that was surely right.
    run: int = 0  # How many of the last tokens came from the prediction.
    gap: tuple[int, ...] = ()  # The tokens since the last that surely did.
    recent: tuple[int, ...] = ()


@dataclass(slots=True)
class _Counts:
    """What has followed one context. A token counts for itself, and for each spelling that would have given it."""

    total: int = 0
    by_move: dict[int, int] = field(default_factory=dict)
    likeliest_token: int = 0


class _Guess(NamedTuple):
    token: int | None = None
    acceptance: float = 0
    kind: tuple[bool, int] = (False, 0)  # Whether it is from the prediction, and the band of its first estimate.


class PredictionProposer:
    def __init__(self, prediction: Prediction, prompt_length: int) -> None:
        self._prediction = prediction
        self._followed = prompt_length
        self._counts: dict[Hashable, _Counts] = {}
        self._tried = Counter[tuple[bool, int]]()  # The guesses of each kind so far, drafted or not.
        self._right = Counter[tuple[bool, int]]()
        self._hits = 0  # Of all kinds.
        self._expected_hits = 0.0  # By their first estimates.
        self._states = [_State()]  # Now, and after each of `_guesses`, as far as they were needed.
        self._guesses: list[_Guess] = []
        self._lost = 0  # The tokens since a confident guess was last right.
        self._rests = False

    def follow(self, token_ids: Sequence[int]) -> None:
        """Learn from the new tokens. The longer its guesses have been of no use, the more of them are skipped."""
        if not (new := len(token_ids) - self._followed):
            return
        self._rests = self._lost >= 2 * _MOST_FOLLOWED and new < min(self._lost // 2, _LONGEST_REST)
        if self._rests:
            return
        self._lost += new
        if len(self._counts) > _MOST_CONTEXTS:
            self._counts.clear()
        for token in token_ids[-min(new, _MOST_FOLLOWED) :]:
            self._learn(token)
        self._followed = len(token_ids)
        del self._states[1:], self._guesses[:]  # They were made from fewer counts.

    def guess(self, ahead: int) -> int | None:
        return self._guessed(ahead).token

    def acceptance(self, ahead: int) -> float:
        acceptance = self._guessed(ahead).acceptance
        return acceptance if ahead or acceptance >= _LEAST_ACCEPTANCE else 0

    def _guessed(self, ahead: int) -> _Guess:
        if self._rests:
            return _Guess()
        guesses, states = self._guesses, self._states
        while len(guesses) <= ahead:
            if guesses:
                if (last := guesses[-1].token) is None:
                    return _Guess()
                states.append(self._next(states[-1], last))
            guesses.append(self._likeliest(states[-1]))
        return guesses[ahead]

    def _likeliest(self, state: _State) -> _Guess:
        """Each context's counts refine the estimate from the broader context before it.

        Contexts share their evidence, which makes that estimate too bold. So it is corrected by how often guesses with
        a like estimate have been right.
        """
        word = self._prediction.word(state.place)
        known = [counts for context in _contexts(state, word) if (counts := self._counts.get(context))]
        moves = dict(zip(_SPELLINGS, self._prediction.spellings(word), strict=True))
        moves |= {counts.likeliest_token: counts.likeliest_token for counts in known}
        best, highest = _SPELLINGS[0], 0.0
        for move, token in moves.items():
            estimate = _prior(state) if move < 0 else 0
            for counts in known:
                estimate = (counts.by_move.get(move, 0) + _PRIOR_WEIGHT * estimate) / (counts.total + _PRIOR_WEIGHT)
            if token is not None and estimate > highest:
                best, highest = move, estimate
        kind = best < 0, int(highest * _BANDS)
        prior = highest * min((self._hits + _FIRST_TRUST * _TRUST_WEIGHT) / (self._expected_hits + _TRUST_WEIGHT), 1)
        acceptance = (self._right[kind] + _ESTIMATE_WEIGHT * prior) / (self._tried[kind] + _ESTIMATE_WEIGHT)
        return _Guess(moves[best], acceptance, kind)

    def _learn(self, token: int) -> None:
        state = self._states[0]
        guess = self._guessed(0)
        right = guess.token == token
        self._tried[guess.kind] += 1
        self._right[guess.kind] += right
        self._hits += right
        self._expected_hits += (guess.kind[1] + 0.5) / _BANDS
        if right and guess.acceptance > 0.5:
            self._lost = 0
        word = self._prediction.word(state.place)
        spelled = zip(_SPELLINGS, self._prediction.spellings(word), strict=True)
        moves = [token, *(move for move, first in spelled if first == token)]
        for context in _contexts(state, word):
            counts = self._counts.get(context) or self._counts.setdefault(context, _Counts())
            counts.total += 1
            for move in moves:
                counts.by_move[move] = counts.by_move.get(move, 0) + 1
            if counts.by_move[token] >= counts.by_move.get(counts.likeliest_token, 0):
                counts.likeliest_token = token
        if right and len(self._states) > 1:
            del self._states[0], self._guesses[0]
        else:
            self._states = [self._next(state, token)]
            self._guesses = []

    def _next(self, state: _State, token: int) -> _State:
        prediction = self._prediction
        recent = (*state.recent[1 - _RECENT :], token)
        gap = (*state.gap[1 - _LONGEST_GAP :], token)
        piece = prediction.piece(token)
        if piece.isspace() and not state.run:
            return _State(state.place, state.trusted, 0, gap, recent)
        run = state.run + 1
        if not (place := prediction.after(state.place, piece)):
            found = prediction.find(state.trusted, [prediction.piece(each) for each in recent])
            place, run = found or (state.trusted, 0)
        if run >= _TRUSTED_RUN or (run and len(piece) > 3):
            return _State(place, place, run, (), recent)
        return _State(place, state.trusted, run, gap, recent)


def _contexts(state: _State, word: bytes) -> list[Hashable]:
    """From the broadest to the narrowest.

    Some leave out the last token, which may be a number that has not come before. Some count how often a token has come
    in this gap, which tells the last of a tag's like fields from the others.
    """
    copying = state.run >= _TRUSTED_RUN
    space = word[:1] if copying and word[:1].isspace() else b""  # Markup is likelier where a word or a line ends.
    *_, before, last = -1, -1, *state.recent
    times = state.gap.count(last)
    narrower = [
        (before,),
        (before, state.gap.count(before)),
        (last,),
        (last, times),
        (before, last),
        (state.recent, times),
    ]
    broadest = min(state.run, _LONGEST_RUN), space
    return [broadest, *((index, copying, space, *context) for index, context in enumerate(narrower))]


def _prior(state: _State) -> float:
    return (state.run + 0.3) / (state.run + 1.5)
