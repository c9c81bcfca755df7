"""A transformers tokenizer, made to work on stretches from the middle of a prompt."""

import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any

from tokenizers import Tokenizer

from foveal.errors import InvalidRequest
from foveal.placeholders.budget import current_budget
from foveal.placeholders.repeats import encode_repeats_once
from foveal.placeholders.rules import Content, Ids
from foveal.placeholders.windows import WINDOW, Tokens, encode_in_windows

_WORD_END = re.compile("[A-Za-z] ")
_WORD_END_IN_TOKEN = re.compile("[A-Za-z][ Ġ▁]")  # Byte-level and SentencePiece vocabularies spell a space so.
_PROBE_WORDS = 64


class Codec:
    """Encodes and decodes fragments of a prompt, without the effects of the start of a text. It is thread-safe."""

    def __init__(self, tokenizer: Any) -> None:
        self.full: Tokenizer = tokenizer.backend_tokenizer
        if self.full.truncation or self.full.padding:  # transformers sets these afresh in each call of its own.
            self.full.no_truncation()
            self.full.no_padding()
        self.plain = Tokenizer(self.full.model)  # The same tokenizer without its added tokens, for literal text.
        self.plain.normalizer = self.full.normalizer
        self.plain.pre_tokenizer = self.full.pre_tokenizer
        added = self.full.get_added_tokens_decoder().items()
        # Added tokens that are only white space merge with their neighbours as text does, so they are not controls.
        self.controls = {number: token.content for number, token in added if token.content.strip()}
        self._plain_repeats: dict[str, bool] = {}
        self.newline = self.full.encode("\n", add_special_tokens=False).ids

        probe = self.full.encode("a", add_special_tokens=True)
        first, count = probe.sequence_ids.index(0), probe.sequence_ids.count(0)
        # The special tokens that the tokenizer puts around a text, such as BOS and EOS.
        self.before, self.after = tuple(probe.ids[:first]), tuple(probe.ids[first + count :])
        self._word = probe.ids[first : first + count]
        self._word_length = len(self.full.decode(self._word, skip_special_tokens=False))

    def encode_prompt(self, text: str, opening: bool = False, literal: bool = False) -> Tokens:
        """Like `encode`, but counts against the prompt's budget, and raises as soon as the prompt cannot fit."""
        if len(text) > WINDOW:
            self._check_words(text)
        encode = partial(encode_in_windows, partial(self.encode, literal=literal), opening=opening)
        return encode(text) if literal else encode_repeats_once(encode, text, self._repeats_plainly)

    def _repeats_plainly(self, text: str) -> bool:
        """Whether `text` is a control token, of which a run is just that token again and again."""
        if text not in self._plain_repeats and (token := self.full.token_to_id(text)) in self.controls:
            self._plain_repeats[text] = self.encode(text * 4).ids == (token,) * 4
        return self._plain_repeats.get(text, False)

    def _check_words(self, text: str) -> None:
        """Refuse a text that has too many words to fit. Counting them is far quicker than tokenizing them."""
        budget = current_budget()
        words = 0
        for start in range(0, len(text), WINDOW):
            words += len(_WORD_END.findall(text, start, start + WINDOW))
            if budget.tokens + words >= budget.limit and self._words_per_token:
                budget.check_tokens(words // self._words_per_token)

    @cached_property
    def _words_per_token(self) -> int | None:
        """The most words that can end in one token, or None if the tokenizer's normalizer or its model joins words."""
        spanning = filter(_WORD_END_IN_TOKEN.search, self.full.get_vocab())
        most = 1 + max((len(_WORD_END_IN_TOKEN.findall(token)) for token in spanning), default=0)
        text = " ".join("a" * _PROBE_WORDS)
        normalized = self.full.normalizer.normalize_str(text) if self.full.normalizer else text
        keeps_spaces = len(_WORD_END_IN_TOKEN.findall(normalized)) == _PROBE_WORDS - 1
        return most if keeps_spaces and most * len(self.encode(text).ids) >= _PROBE_WORDS else None

    def encode(self, text: str, opening: bool = False, literal: bool = False) -> Tokens:
        """Tokenize a fragment. `opening` says that it starts the prompt. `literal` text has no control tokens."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequest("The prompt is not valid Unicode: it has half of a surrogate pair.") from None
        tokenizer = self.plain if literal else self.full
        # SentencePiece puts a space before a text's first word. In the middle of a prompt that is wrong, so a newline
        # is put first to absorb the space, and its tokens are dropped.
        lead, skipped = ("", 0) if opening else ("\n", len(self.newline))
        # `encode_batch` releases the GIL.
        (encoding,) = tokenizer.encode_batch([lead + text], add_special_tokens=False)
        if lead and encoding.ids[:skipped] != self.newline:  # The newline merged with the text.
            return self.encode(text, opening=True, literal=literal)
        offsets = [(start - len(lead), end - len(lead)) for start, end in encoding.offsets[skipped:]]
        return Tokens(tuple(encoding.ids[skipped:]), offsets)

    def ids(self, content: Content) -> Ids:
        return self.encode(content).ids if isinstance(content, str) else content

    def text(self, content: Content) -> str:
        """Return content as text. Token ids give "" if the tokenizer lacks any of them."""
        if isinstance(content, str):
            return content
        if not all(map(self._knows, content)):
            return ""
        return "".join(text for text, _ in self.spell(content, self.controls.__getitem__))

    def spell(self, ids: Ids, symbol: Callable[[int], str]) -> Iterator[tuple[str, Ids]]:
        """Yield (text, token ids) for each token, or for each group of tokens that share a character.

        `symbol` gives the text for control tokens and for ids that the tokenizer lacks.
        """
        decode = cache(self._decode)
        pending: Ids = ()
        for token in ids:
            is_text = token not in self.controls and self._knows(token)
            if is_text:
                pending += (token,)
            # Hold tokens back while they end inside a character, but at most 16, since the bytes may never form one.
            if pending and not (is_text and decode(pending).endswith("\ufffd") and len(pending) < 16):
                yield decode(pending), pending
                pending = ()
            if not is_text:
                yield symbol(token), (token,)
        if pending:
            yield decode(pending), pending

    def _decode(self, ids: Ids) -> str:
        """Decode `ids` after a dummy word, because a decoder may drop the space at the start of a text."""
        return self.full.decode([*self._word, *ids], skip_special_tokens=False)[self._word_length :]

    def _knows(self, token: int) -> bool:
        return 0 <= token < 2**32 and self.full.id_to_token(token) is not None
