"""A Hugging Face tokenizer as transformers builds it, in a form that the start-up cache can keep.

Some of transformers' classes depart from tokenizer.json. This is the JSON of what they end up with, which is all that
the gateway and the LLM need.
"""

from importlib.metadata import version
from typing import Any, NamedTuple

from foveal.checkpoint import Checkpoint
from foveal.formats.tokenizer_files import TokenizerFiles
from foveal.records import digest
from foveal.resources import startup_cache
from foveal.resources.cache_dir import code_fingerprint


class TokenizerJson(NamedTuple):
    content: bytes
    size: int  # One more than the highest token id.
    eos_token_id: int | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "TokenizerJson":
        if not startup_cache.is_enabled():
            return cls.from_transformers(checkpoint.tokenizer)
        fields: tuple[Any, ...] = startup_cache.get(
            tokenizer_key(checkpoint), lambda: tuple(cls.from_transformers(checkpoint.tokenizer))
        )
        return cls(*fields)

    @classmethod
    def from_transformers(cls, tokenizer: Any) -> "TokenizerJson":
        size = max(tokenizer.get_vocab().values()) + 1
        return cls(tokenizer.backend_tokenizer.to_str().encode(), size, tokenizer.eos_token_id)


def tokenizer_key(checkpoint: Checkpoint) -> bytes:
    """The key of `TokenizerJson.of` in the start-up cache."""
    libraries = f"tokenizer {version('transformers')} {version('tokenizers')}".encode()
    return digest(libraries, code_fingerprint("foveal.checkpoint", __name__), TokenizerFiles(checkpoint).digest())
