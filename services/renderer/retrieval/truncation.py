"""Shortening a caller's text, so that media and the model's own words stay whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from foveal.placeholders.budget import uncounted
from foveal.placeholders.codec import Codec
from foveal.placeholders.rules import Ids
from foveal.records import Message
from foveal.services.renderer.chat.escaping import Escaper, split_literals

_CHARACTERS_PER_TOKEN = 4  # A first guess at how much of a text has to be read.
_MARGIN = 256  # Tokens that are read beyond the cut, because those at the edge of an excerpt depend on where it ends.


@dataclass(frozen=True, slots=True)
class Cut:
    messages: tuple[Message, ...]
    tokens: int  # Of the text that is left.


class Truncator:
    """Cuts between tokens. Its work follows what is kept, and not the length of what is dropped."""

    def __init__(self, codec: Codec, escaper: Escaper) -> None:
        self._codec = codec
        self._escaper = escaper

    def cut(self, messages: Sequence[Message], most: int, left: bool) -> Cut:
        """Keep the first `most` tokens of the messages' texts, or with `left` the last. System messages are kept."""
        step = -1 if left else 1
        room = most
        kept = []
        for message in messages[::step]:
            parts = []
            for part in message.parts[::step]:
                if not part.text or message.role == "system":
                    parts.append(part)
                    continue
                text, tokens = self._cut_text(part.text, room, left) if room else ("", 0)
                room -= tokens
                parts.append(replace(part, text=text))
            kept.append(replace(message, parts=tuple(parts[::step])))
        return Cut(tuple(kept[::step]), most - room)

    def _cut_text(self, text: str, most: int, left: bool) -> tuple[str, int]:
        """The text that is kept, and the tokens that it uses up. A character that the cut would split is dropped."""
        length = _CHARACTERS_PER_TOKEN * (most + _MARGIN)
        while True:
            excerpt = text[-length:] if left else text[:length]
            offsets = self._offsets(excerpt)
            if length >= len(text) or len(offsets) > most + _MARGIN:
                break
            length *= 2
        if len(offsets) <= most:
            return text, len(offsets)
        return excerpt[offsets[-most - 1][1] :] if left else excerpt[: offsets[most][0]], most

    def _offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters that each token covers, with typed control tokens as the plain text that they become."""
        offsets = []
        done = 0
        with uncounted():
            for piece in split_literals(self._escaper.escape(text)):
                tokens = self._codec.encode_prompt(piece.text, literal=piece.literal)
                offsets += [(done + start, done + end) for start, end in tokens.offsets]
                done += len(piece.text)
        return offsets


def cut_ids(ids: Ids, most: int, left: bool, ending: Ids) -> Ids:
    """Keep `most` tokens of a finished prompt, among them its `ending` if it has that."""
    if len(ids) <= most or left:
        return ids[-most:]
    kept = ending[-most:] if ids[len(ids) - len(ending) :] == ending else ()
    return ids[: most - len(kept)] + kept


def shares(lengths: Sequence[int], total: int) -> list[int]:
    """Divide `total` tokens between one or two texts, taking from the longer first."""
    if len(lengths) == 1:
        return [total]
    first = min(lengths[0], max(total - lengths[1], (total + 1) // 2))
    return [first, total - first]
