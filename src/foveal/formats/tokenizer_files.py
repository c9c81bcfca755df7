"""A copy in memory of the files that a tokenizer is built from.

Some services build a tokenizer only for the first request that needs one, since that takes a second and much memory.
The model's folder may have been moved or rewritten by then, so its files are read at start-up, in a few milliseconds.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from foveal.checkpoint import Checkpoint
from foveal.records import digest

_PATTERNS = (
    "*config.json",
    "params.json",
    "tokenizer.*",
    "tekken.json",
    "*.model",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
)


class TokenizerFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.has_tokenizer = checkpoint.has_tokenizer
        self._mode = checkpoint.tokenizer_mode
        self._mistral_layout = checkpoint.is_consolidated
        paths = {path for pattern in _PATTERNS for path in checkpoint.folder.glob(pattern) if path.is_file()}
        self._files = {path.relative_to(checkpoint.folder): path.read_bytes() for path in paths}

    def digest(self) -> bytes:
        return digest(*(part for name in sorted(self._files) for part in (bytes(name), self._files[name])))

    @contextmanager
    def restored(self) -> Iterator[Checkpoint]:
        """The checkpoint as it was at start-up, without its weights, in a temporary folder."""
        with tempfile.TemporaryDirectory(prefix="foveal-") as folder:
            for name, content in self._files.items():
                path = Path(folder, name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
            yield Checkpoint(Path(folder), self._mode, self._mistral_layout)
