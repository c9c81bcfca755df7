"""Chooses a model's files among those of a repository or a folder, by their names."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from foveal.errors import StartupError

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # As in llama.cpp.
_PROJECTOR_TAGS = ("F16", "BF16", "F32")  # Best first. A quantized mmproj file comes last.
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_DRAFT = "mtp|eagle3|dflash|dspark"  # Small models for speculation.
_DRAFT_PREFIX = re.compile(rf"({_DRAFT})-")
_DRAFT_SUFFIX_OR_FOLDER = re.compile(rf"[-._]({_DRAFT})\.gguf$|(^|/)({_DRAFT})/")
_BLOCKS = r"[it]?q\d(_[a-z0-9]+)*|mxfp4(_moe)?"
_QUANTIZATION = rf"b?fp?(16|32)|{_BLOCKS}"
_NOT_IN_STEM = re.compile(rf"(?<![a-z0-9])(mmproj|model|gguf|ud|{_QUANTIZATION})\b")


def choose_model(where: str, names: Sequence[str], tag: str | None) -> str:
    """The model's first file. `tag` is a quantization, such as Q4_K_M, or a file's name."""
    if tag and tag in names:
        return splits(tag)[0]
    models = _models(names)
    if not models:
        raise StartupError(f"{where} has no GGUF model{f', so the tag {tag} names nothing' if tag else ''}.")
    tags = [tag] if tag else _DEFAULT_TAGS
    matches = next(filter(None, ([name for name in models if _has_tag(name, each)] for each in tags)), [])
    if tag and not matches:
        raise StartupError(f"{where} has no GGUF file with the tag {tag}. It has: {', '.join(models)}.")
    matches = matches or models
    if len({stem(name) for name in matches}) > 1:
        raise StartupError(
            f"{where} has several GGUF models: {', '.join(matches)}. Choose one, as in {where}:{matches[0]}"
        )
    return min(matches, key=len)


def choose_projector(where: str, names: Sequence[str], model: str) -> str | None:
    """The mmproj file that is named after the model, or else after no model, in the best precision."""
    files = projectors(names, model)
    files = [x for x in files if stem(x) == stem(model)] or [x for x in files if not stem(x)] or files
    if len({stem(name) for name in files}) > 1:
        raise StartupError(
            f"{where} has several mmproj files, and none is named after {model}: {', '.join(files)}. "
            "Put the model and its mmproj file in a folder of their own."
        )

    def rank(name: str) -> tuple[int, int]:
        tags = (index for index, tag in enumerate(_PROJECTOR_TAGS) if _has_tag(name, tag))
        return -name.count("/"), next(tags, len(_PROJECTOR_TAGS))

    return min(files, key=rank, default=None)


def projectors(names: Sequence[str], model: str) -> list[str]:
    """The mmproj files in the model's folder and in those above it."""
    paths = (path for path in map(PurePosixPath, names) if "mmproj" in path.name.lower())
    return sorted(str(path) for path in paths if path.parent in PurePosixPath(model).parents)


def is_tag(name: str) -> bool:
    return bool(re.fullmatch(rf"(ud-)?({_QUANTIZATION})", name.lower()))


def splits(name: str) -> list[str]:
    """All the files of the model that `name` belongs to."""
    if not (found := _SPLIT.search(name)):
        return [name]
    return [f"{name[: found.start()]}-{i + 1:05}-of-{found[2]}.gguf" for i in range(int(found[2]))] or [name]


def stem(name: str) -> str:
    """The letters and digits of a model's name, from the name of its file or its repository."""
    name = _SPLIT.sub("", PurePosixPath(name).name).lower()
    return re.sub(r"[^a-z0-9]", "", _NOT_IN_STEM.sub("", name))


def _models(names: Sequence[str]) -> list[str]:
    """Each model's first file. A whole model with MTP layers may be named as a draft is, but then has no other."""
    files = sorted(name for name in names if name == splits(name)[0] and not _is_accessory(name))
    return [name for name in files if not _DRAFT_SUFFIX_OR_FOLDER.search(_SPLIT.sub(".gguf", name).lower())] or files


def _is_accessory(path: str) -> bool:
    """Whether it is a projector, a draft or an importance matrix. A model that was quantized with one may say so."""
    name = PurePosixPath(path).name.lower()
    is_matrix = "imatrix" in name and not re.search(rf"(?<![a-z0-9])({_BLOCKS})", name)
    return is_matrix or "mmproj" in name or bool(_DRAFT_PREFIX.match(name))


def _has_tag(name: str, tag: str) -> bool:
    return bool(re.search(rf"(^|[-./_]){re.escape(tag)}([-./]|$)", name, re.IGNORECASE))
