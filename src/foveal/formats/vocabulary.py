"""Loading a Hugging Face or a Mistral tokenizer in llguidance's form, which has the bytes of each token."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from foveal.checkpoint import Checkpoint
from foveal.errors import InvalidRequest
from foveal.formats.tokenizer_files import TokenizerFiles
from foveal.formats.tokenizer_json import TokenizerJson


def vocabulary_loader(checkpoint: Checkpoint, size: int = 0) -> Callable[[], LLTokenizer]:
    """Return a function that calls `load_vocabulary` later, and does not need the model's folder by then."""
    if "tokenizer" in vars(checkpoint) and not checkpoint.uses_mistral_tokenizer:  # The tokenizer is loaded already.
        return partial(_from_transformers, checkpoint.tokenizer, size)
    return partial(_from_files, TokenizerFiles(checkpoint), size)


def portable_loader(checkpoint: Checkpoint, size: int) -> Callable[[], LLTokenizer]:
    """As `vocabulary_loader`, but the function can be pickled, and another process runs it without `transformers`."""
    if not checkpoint.has_tokenizer or checkpoint.uses_mistral_tokenizer:
        return partial(_from_files, TokenizerFiles(checkpoint), size)
    return partial(_from_json, TokenizerJson.of(checkpoint), size)


def load_vocabulary(checkpoint: Checkpoint, size: int = 0) -> LLTokenizer:
    """Build llguidance's tokenizer, which takes up to a second.

    `size` is the model's vocabulary size, which may be larger than the tokenizer's.
    """
    if not checkpoint.has_tokenizer:
        raise InvalidRequest("This needs the model's tokenizer, and its folder has none.")
    if checkpoint.uses_mistral_tokenizer:
        from foveal.formats.mistral import MistralTokenizer  # Imported late, because that takes a second.

        return LLTokenizer(TokenizerWrapper(MistralTokenizer(checkpoint).for_llguidance(size)))
    return _from_json(TokenizerJson.of(checkpoint), size)


def _from_files(files: TokenizerFiles, size: int) -> LLTokenizer:
    with files.restored() as restored:
        return load_vocabulary(restored, size)


def _from_transformers(tokenizer: Any, size: int) -> LLTokenizer:
    return _from_json(TokenizerJson.from_transformers(tokenizer), size)


def _from_json(tokenizer: TokenizerJson, size: int) -> LLTokenizer:
    return LLTokenizer(tokenizer.content.decode(), max(size, tokenizer.size), tokenizer.eos_token_id)
