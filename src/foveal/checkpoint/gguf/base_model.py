"""Finds the candidates for a GGUF model's base model, which supplies the config, the tokenizer and the processor."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from foveal.checkpoint import hub
from foveal.checkpoint.gguf.header import GgufHeader
from foveal.checkpoint.gguf.repository import Repository
from foveal.checkpoint.gguf.selection import stem

_MAX_NAMED = 4  # A merge of models may list dozens.
_HUB_ID = re.compile(r"(?:https?://(?:huggingface\.co|hf\.co)/)?(\w[\w.-]*/\w[\w.-]*)/?")
_SOURCE_KEY = re.compile(r"general\.source\.(repo_url|url|huggingface\.repository)")
_BASE_KEY = re.compile(r"general\.base_model\.\d+\.repo_url")


@dataclass(frozen=True, slots=True)
class BaseModel:
    name: str
    folder: Path | None = None  # None if it is on the hub.
    # The converter copies `base_model` from the card of the model that it converts. So the name may be that of the
    # model's parent, which has the same shapes and tokens but was not tuned to chat.
    may_be_parent: bool = False

    def fetch(self) -> Path:
        return self.folder or hub.download(self.name, None)


def candidates(repository: Repository, header: GgufHeader, given: str | None) -> Iterator[BaseModel]:
    """The likeliest first. `given` is the value of --tokenizer, which leaves no other."""
    if given:
        yield BaseModel(given, Path(given) if Path(given).is_dir() else None)
        return
    for folder in dict.fromkeys((Path(header.path).parent, repository.folder)):
        if (folder / "config.json").exists():
            yield BaseModel(repository.name if repository.is_remote else str(folder), folder)
    stored = [
        value for key in (_SOURCE_KEY, _BASE_KEY) for name, value in header.metadata.items() if key.fullmatch(name)
    ]
    found = (_HUB_ID.fullmatch(str(name)) for name in (*_in_card(repository), *stored))
    own = [stem(name) for name in (header.name, repository.name, str(header.metadata.get("general.name", "")))]
    named = [
        BaseModel(name, may_be_parent=not any(each.endswith(stem(name)) for each in own))
        for name in dict.fromkeys(each[1] for each in found if each)
    ]
    yield from sorted(named, key=lambda base: base.may_be_parent)[:_MAX_NAMED]


def _in_card(repository: Repository) -> list[object]:
    """The `base_model` of the README.md beside the files."""
    card = repository.folder / "README.md"
    if repository.is_remote and repository.has_card and not card.exists():
        hub.download_files(repository.name, repository.folder.name, [card.name])
    if not card.exists():
        return []
    from huggingface_hub import metadata_load

    try:
        names = (metadata_load(card) or {}).get("base_model") or []
    except Exception:  # A card is free text, and YAML's errors have classes of their own.
        return []
    return names if isinstance(names, list) else [names]
