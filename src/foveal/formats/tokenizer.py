"""Loading a Hugging Face or a Mistral tokenizer for the gateway, which only decodes."""

from typing import Protocol

from tokenizers import Tokenizer

from foveal.checkpoint import Checkpoint
from foveal.formats.tokenizer_json import TokenizerJson
from foveal.resources import startup_cache


class DecodingTokenizer(Protocol):
    """The methods of a tokenizer that detokenization needs."""

    def decode(self, ids: list[int], /, skip_special_tokens: bool) -> str: ...

    def id_to_token(self, token: int, /) -> str | None: ...

    def get_vocab(self) -> dict[str, int]: ...


def load_tokenizer(checkpoint: Checkpoint) -> DecodingTokenizer:
    if checkpoint.uses_mistral_tokenizer:
        from foveal.formats.mistral import MistralTokenizer  # Imported late, because that takes a second.

        return MistralTokenizer(checkpoint)
    if startup_cache.is_enabled():
        return Tokenizer.from_buffer(TokenizerJson.of(checkpoint).content)
    return checkpoint.tokenizer.backend_tokenizer
