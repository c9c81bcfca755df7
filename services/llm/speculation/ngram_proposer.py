"""N-gram speculation, or prompt lookup: drafting what followed the last few tokens earlier."""

from array import array
from collections.abc import Iterable, Sequence

from foveal.records import Span

_MEDIA = -1  # Replaces each token of an image, video or sound. A draft ends before it.
_KEY = 2  # The length of the n-grams in the index, and so of the shortest match.
_LONGEST_MATCH = 24  # A longer match does not raise the estimated acceptance any further.
_INDEXED_AT_ONCE = 1024  # A long prompt is indexed over several steps, so that no stream waits for it.
_INITIAL_MISS_WEIGHT = 16.0


class NgramProposer:
    """Tracks the earlier position that a sequence seems to be copying from, and how often that predicts well."""

    def __init__(self, token_ids: Iterable[int], spans: Iterable[Span]) -> None:
        self._tokens = array("q", token_ids)
        for span in spans:
            start, end = span.embedded[0].offset, span.embedded[-1].end
            self._tokens[start:end] = array("q", [_MEDIA]) * (end - start)
        self._after: dict[int, int] = {}  # From an n-gram's hash to the position after its last occurrence.
        self._indexed = _KEY  # The first position that `_after` does not cover.
        self._source = self._matched = 0  # The `_matched` tokens before `_source` equal the sequence's last.
        self._miss_weight = _INITIAL_MISS_WEIGHT  # Rises with wrong predictions, and lowers `acceptance`.

    def follow(self, token_ids: Sequence[int]) -> None:
        """Catch up with the sequence. Each new token tests a prediction, drafted or not, so learning is free."""
        tokens = self._tokens
        for token in token_ids[len(tokens) :]:
            if self._matched:
                right = tokens[self._source] == token
                self._miss_weight *= 2 ** (self.acceptance(0) - right)
                self._source += 1
                self._matched = self._matched + 1 if right else 0
            tokens.append(token)
        if not self._matched:
            self._search()

    def acceptance(self, ahead: int) -> float:
        """The estimated probability that a drafted token is accepted, if the `ahead` tokens before it are."""
        evidence = min(self._matched + ahead, _LONGEST_MATCH) ** 2
        return evidence / (evidence + self._miss_weight)

    def guess(self, ahead: int) -> int | None:
        """The token `ahead` places after the next. A copy that reaches the sequence's end repeats, as a loop would."""
        token = self._tokens[self._source + ahead % (len(self._tokens) - self._source)]
        return token if self._matched and token != _MEDIA else None

    def _search(self) -> None:
        """Index more of the sequence, and find the latest earlier occurrence of its last tokens."""
        tokens = self._tokens
        start = self._indexed
        end = self._indexed = max(start, min(len(tokens), start + _INDEXED_AT_ONCE))
        keys = zip(*(tokens[start - back : end - back] for back in range(_KEY, 0, -1)), strict=False)
        self._after.update(zip(map(hash, keys), range(start, end), strict=False))
        self._source = source = self._after.get(hash(tuple(tokens[-_KEY:])), 0)
        while (
            self._matched < min(source, _LONGEST_MATCH) and tokens[source - 1 - self._matched] == tokens[~self._matched]
        ):
            self._matched += 1
