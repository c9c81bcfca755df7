"""A request's prediction: finding the answer's place in it, and spelling what comes next as tokens.

The same words get other tokens after a tag than after a space, and a page breaks its lines where an answer does not. So
the two are aligned by their bytes, with white space and hyphens left out, and never by their tokens.
"""

import re
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

_BLANKS = b" \t\r\n\f-"
_SPACES = re.compile(rb"\s{0,64}")
_WORD = re.compile(rb"\s{0,64}(?:-\r?\n|\S){1,64}\n{0,4}")  # With the space before it, and any line breaks inside.
_BROKEN_WORD = re.compile(rb"(?<=[a-z])-\r?\n(?=[a-z])|^-\r?\n(?=[a-z])")
_WHITE_SPACE = re.compile(rb"\s+")
_CACHED_WORDS = 4096
_SURE_BYTES = 4  # A match of this length is seldom an accident.
_FARTHEST = 2**15  # Bytes. No search goes further.


class Vocabulary(Protocol):
    """llguidance's tokenizer."""

    def decode_bytes(self, tokens: list[int]) -> bytes: ...

    def tokenize_bytes(self, utf8bytes: bytes, *, parse_special: bool = False) -> list[int]: ...


class Place(NamedTuple):
    """Where an answer is in the prediction."""

    offset: int = 0  # In the text.
    letters: int = 0  # The bytes before it that are not blank.


class Prediction:
    """It is shared by a request's choices. Making one takes time in proportion to the text."""

    def __init__(self, text: str, vocabulary: Vocabulary, vocabulary_size: int) -> None:
        """The tokenizer may have more tokens than the model, whose `vocabulary_size` bounds the drafts."""
        self._text = text.encode(errors="replace")
        self._letters = self._text.translate(None, _BLANKS)
        (kept,) = np.isin(np.frombuffer(self._text, np.uint8), list(_BLANKS), invert=True).nonzero()
        self._offsets = array("i", np.append(0, kept + 1).astype(np.intc).tobytes())  # After so many letters.
        self._vocabulary = vocabulary
        self._size = vocabulary_size
        self._spellings: dict[bytes, tuple[int | None, ...]] = {}

    def piece(self, token: int) -> bytes:
        return self._vocabulary.decode_bytes([token])

    def word(self, place: Place) -> bytes:
        """The next word, or the rest of this one."""
        return found[0] if (found := _WORD.match(self._text, place.offset)) else b""

    def spellings(self, word: bytes) -> tuple[int | None, ...]:
        """A word's first token: as it is written, with its lines joined, and also without the space before it."""
        if word not in self._spellings:
            if len(self._spellings) >= _CACHED_WORDS:
                self._spellings.clear()
            joined = _WHITE_SPACE.sub(b" ", _BROKEN_WORD.sub(b"", word.rstrip()))
            forms = word, joined, joined.lstrip()
            first = {form: self._vocabulary.tokenize_bytes(form, parse_special=True)[:1] for form in set(forms)}
            self._spellings[word] = tuple(next((t for t in first[form] if t < self._size), None) for form in forms)
        return self._spellings[word]

    def after(self, place: Place, piece: bytes) -> Place | None:
        """The place after a token's bytes, if they are what comes next."""
        if not (letters := piece.translate(None, _BLANKS)):
            return self._past_blanks(place, piece)
        if not self._letters.startswith(letters, place.letters):
            return None
        return self._ending(place.letters + len(letters), piece)

    def find(self, place: Place, pieces: Sequence[bytes]) -> tuple[Place, int] | None:
        """The nearest place that follows the most of these last tokens, and how many those are.

        The shorter a match is, the nearer it must be. An answer goes back less often than it skips ahead.
        """
        for first in range(len(pieces)):
            letters = b"".join(pieces[first:]).translate(None, _BLANKS)
            if not letters:
                break
            reach = min(3 ** min(len(letters), 10), _FARTHEST)
            start = place.letters - len(b"".join(pieces[first:-1]).translate(None, _BLANKS))
            start = max(start, 0)
            ahead = self._letters.find(letters, start, start + reach + len(letters))
            behind = -1
            if len(letters) >= _SURE_BYTES:
                back = (reach if ahead < 0 else ahead - start) // 4
                behind = self._letters.rfind(letters, max(start - back, 0), start + len(letters) - 1)
            if (found := ahead if behind < 0 else behind) >= 0:
                return self._ending(found + len(letters), pieces[-1]), len(pieces) - first
        return None

    def _ending(self, letters: int, piece: bytes) -> Place:
        """The place after so many letters, and after the blanks with which the token that has the last ends."""
        place = Place(self._offsets[letters], letters)
        blanks = piece[len(piece.rstrip(_BLANKS)) :]
        return (blanks and self._past_blanks(place, blanks)) or place

    def _past_blanks(self, place: Place, blanks: bytes) -> Place | None:
        if self._text.startswith(blanks, place.offset):
            return Place(place.offset + len(blanks), place.letters)
        start = spaces.end() if (spaces := _SPACES.match(self._text, place.offset)) else place.offset
        hyphens = blanks.strip()
        if (end := start + len(hyphens)) > place.offset and self._text.startswith(hyphens, start):
            return Place(end, place.letters)
        return None
