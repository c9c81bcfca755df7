"""From what the user typed to the folder that stands for a GGUF model."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from foveal.checkpoint import hub
from foveal.checkpoint.folder import Checkpoint
from foveal.checkpoint.gguf import base_model, selection
from foveal.checkpoint.gguf.architectures import DECODERS
from foveal.checkpoint.gguf.assembly import Assembly, MissingProjector
from foveal.checkpoint.gguf.header import GgufHeader
from foveal.checkpoint.gguf.repository import Repository, check_encoding
from foveal.checkpoint.gguf.store import GgufStore
from foveal.errors import StartupError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class GgufModel:
    repository: Repository
    file: str  # The model's first file.

    @classmethod
    def named(cls, model: str, revision: str | None) -> "GgufModel | None":
        """The model, if `model` is a GGUF file, a folder with no other weights, or a folder or hub id with a tag."""
        path = Path(model)
        if path.is_dir():
            is_other = any(path.glob("*.safetensors"))
            return None if is_other or not (found := Repository.in_folder(path)).files else cls._tagged(found, None)
        if path.is_file() and path.suffix == ".gguf":
            # In a download of a whole repository, the mmproj file is above a subfolder such as Q4_K_M.
            is_nested = selection.is_tag(path.parent.name)
            folder = path.parent.parent if is_nested else path.parent
            return cls(Repository.in_folder(folder), selection.splits(str(path.relative_to(folder)))[0])
        if tagged := re.fullmatch(r"(.+):(\w[\w./-]*)", model):
            name, tag = tagged.groups()
            if Path(name).is_dir():
                return cls._tagged(Repository.in_folder(Path(name)), tag)
            snapshot = hub.download(name, revision)
            return cls._tagged(_on_hub(name, snapshot, hub.list_files(name, snapshot)), tag)
        if path.suffix == ".gguf" and (path.parent.is_dir() or len(path.parts) != 2):  # A hub id may end so too.
            raise StartupError(f"{model} is not a file. Check the path. A file on the hub is named REPOSITORY:FILE.")
        return None

    @classmethod
    def in_snapshot(cls, model: str, snapshot: Path) -> "GgufModel | None":
        """The default model of a repository on the hub, if that has no other weights than GGUF files."""
        if any(snapshot.glob("*.safetensors")):  # Saves a cached model the call to the hub.
            return None
        names = hub.list_files(model, snapshot)
        repository = _on_hub(model, snapshot, names)
        is_other = any(name.endswith(".safetensors") and "/" not in name for name in names)
        return None if is_other or not repository.files else cls._tagged(repository, None)

    @classmethod
    def _tagged(cls, repository: Repository, tag: str | None) -> "GgufModel":
        return cls(repository, selection.choose_model(repository.name, repository.files, tag))

    def open(
        self,
        store: GgufStore,
        tokenizer: str | None,
        needs_tokenizer: bool,
        check: Callable[[Checkpoint], None],
        fetch_weights: bool,
    ) -> Checkpoint:
        """Everything that can refuse the model, `check` included, runs before its files are downloaded."""
        first = self.repository.header(self.file, store)
        if first.architecture == "clip":
            raise StartupError(f"{first.name} is an mmproj file. Give the model's own GGUF file, which is beside it.")
        if first.metadata.get("general.type") == "adapter":
            raise StartupError(f"{first.name} holds a LoRA adapter. --lora-modules takes adapters in PEFT's format.")
        if first.metadata.get("general.type") == "imatrix":
            raise StartupError(f"{first.name} holds an importance matrix. Give the model's own GGUF file.")
        if first.architecture not in DECODERS:
            raise StartupError(
                f"{first.name} has the GGUF architecture {first.architecture!r}, which is not supported. "
                f"These are: {', '.join(DECODERS)}."
            )
        headers = [first, *(self.repository.header(name, store) for name in selection.splits(self.file)[1:])]
        if (count := first.metadata.get("split.count") or 1) != len(headers):
            raise StartupError(
                f"{first.name} is one of {count} files. Keep their names, which end as in -00001-of-{count:05}.gguf."
            )
        for header in headers:
            check_encoding(header)
        checkpoint = self._with_base(store, headers, tokenizer, needs_tokenizer)
        if not checkpoint.has_weights:
            check(checkpoint)
            if fetch_weights:
                self.repository.download(checkpoint.gguf_headers)
        return checkpoint

    def _with_base(
        self, store: GgufStore, headers: list[GgufHeader], tokenizer: str | None, needs_tokenizer: bool
    ) -> Checkpoint:
        """Every service prefers a base model with a tokenizer, so that those that start apart choose the same one."""
        find_projector = cache(partial(self._projector, store))
        refusals = []
        fitting = []
        for base in base_model.candidates(self.repository, headers[0], tokenizer):
            assembly = Assembly(base, headers)
            try:
                checkpoint = Checkpoint(assembly.folder(store, find_projector))
            except MissingProjector:
                raise
            except StartupError as refusal:
                refusals.append(f"Tried {base.name}: {refusal}")
                continue
            if checkpoint.has_tokenizer:
                return self._announced(assembly, checkpoint)
            refusals.append(f"Tried {base.name}: It has no tokenizer.json.")
            fitting.append((assembly, checkpoint))
        if fitting and not needs_tokenizer:
            return self._announced(*fitting[0])
        raise StartupError(
            f"{headers[0].name} needs the config, tokenizer and processor of the model that it was made from. "
            f"{' '.join(refusals) or 'Neither the file nor a README.md beside it names that model.'} "
            "Give that model's hub id or folder in --tokenizer, or put its JSON and Jinja files beside the GGUF file."
        )

    def _projector(self, store: GgufStore) -> GgufHeader | None:
        if not (name := selection.choose_projector(self.repository.name, self.repository.files, self.file)):
            return None
        header = self.repository.header(name, store)
        check_encoding(header)
        if selection.stem(name) not in ("", selection.stem(self.file)):
            log.warning(
                "%s is used for %s, but is named after another model. If their towers differ, answers about images "
                "will be wrong. Put the model's own mmproj file beside it.",
                *(name, self.file),
            )
        return header

    def _announced(self, assembly: Assembly, checkpoint: Checkpoint) -> Checkpoint:
        names = ", ".join(header.name for header in assembly.headers)
        log.info("Reading %s, with the config and tokenizer of %s", names, assembly.base.name)
        projectors = selection.projectors(self.repository.files, self.file)
        if projectors and "vision_config" not in checkpoint.declared:
            log.warning("%s is not used, because %s has no vision tower.", projectors[0], assembly.base.name)
        for warning in assembly.warnings:
            log.warning("%s", warning)
        return checkpoint


def _on_hub(model: str, snapshot: Path, names: list[str]) -> Repository:
    files = [name for name in names if name.endswith(".gguf")]
    return Repository(model, snapshot, files, is_remote=True, has_card="README.md" in names)
