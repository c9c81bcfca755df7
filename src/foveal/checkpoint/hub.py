"""Downloading a model's files from the Hugging Face hub, with a one-line error for each way that it can fail."""

import errno
import glob
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from foveal.checkpoint.safetensors_header import TensorEntry
from foveal.checkpoint.sentence_transformers import MODULES_FILE, SUBFOLDER_FILES
from foveal.errors import StartupError

SMALL_FILES = ("*.json", "*.jinja", "*.model", "tokenizer.model.v*", "merges.txt")
_TIMEOUT_SECONDS = 60


def download(model: str, revision: str | None, weights: Sequence[str] = ()) -> Path:
    """Fetch configs, tokenizer files and the files that match `weights`. Returns a folder named by the commit hash."""
    folder = _snapshot(model, revision, [*SMALL_FILES, *weights], ["*/*"])
    if not weights and (folder / MODULES_FILE).exists():
        _snapshot(model, folder.name, list(SUBFOLDER_FILES), ["*/*/*"])
    return folder


def download_files(model: str, commit: str, names: Sequence[str]) -> None:
    """Fetch exactly these files into the commit's folder. They may be in subfolders."""
    _snapshot(model, commit, [glob.escape(name) for name in names], None)


def list_files(model: str, snapshot: Path) -> list[str]:
    """The files of the commit that `download` returned. If the hub does not answer, those in the cache."""
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(model, revision=snapshot.name)
    except Exception:  # As in `_snapshot`.
        return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*")]


def read_start(model: str, commit: str, name: str, length: int) -> tuple[bytes, int]:
    """The first `length` bytes of a file on the hub, and the size of the whole file."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(model, name, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes=0-{length - 1}", "Accept-Encoding": "identity"}
    content = bytearray()
    try:
        with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as response:
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) >= length:  # A mirror may ignore the range.
                    break
            size = response.headers.get("Content-Range", "").partition("/")[2] or response.headers["Content-Length"]
            return bytes(content[:length]), int(size)
    except Exception as error:  # As in `_snapshot`.
        raise StartupError(_failure(model, None, error)) from None


def _snapshot(model: str, revision: str | None, patterns: list[str], ignored: list[str] | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedProgressBar(tqdm):
        """A progress bar that appears after 2 s, so that a cached model or a one-line error prints no bars."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    logging.getLogger(snapshot_download.__module__).addFilter(_is_not_about_empty_match)
    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, tqdm_class=DelayedProgressBar
        )
    except Exception as error:  # The hub's library lets through the errors of whichever HTTP client it uses.
        raise StartupError(_failure(model, revision, error)) from None
    return Path(folder)


def _is_not_about_empty_match(record: logging.LogRecord) -> bool:
    """A repository of GGUF files may have none of the small files, which is no cause for a warning."""
    return not str(record.msg).startswith("No files matched")


def read_headers(model: str, commit: str, files: Sequence[str]) -> dict[str, TensorEntry]:
    """The tensors in some safetensors files on the hub. Range requests fetch only the files' headers."""
    from huggingface_hub import errors, parse_safetensors_file_metadata

    def read(file: str) -> dict[str, TensorEntry]:
        try:
            tensors = parse_safetensors_file_metadata(model, file, revision=commit).tensors
        except errors.EntryNotFoundError:
            raise StartupError(f"{model} lacks {file}. Foveal reads weights in the safetensors format.") from None
        except Exception as error:  # As in `_snapshot`.
            raise StartupError(_failure(model, None, error)) from None
        return {
            name: TensorEntry(dtype=each.dtype, shape=each.shape, data_offsets=list(each.data_offsets))
            for name, each in tensors.items()
        }

    with ThreadPoolExecutor(8) as pool:
        return {name: entry for tensors in pool.map(read, files) for name, entry in tensors.items()}


def _failure(model: str, revision: str | None, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    # This error says only that the cache lacks the files. Its cause says why the hub failed.
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    hub = constants.ENDPOINT
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError):
        return f"{model} is not a folder, nor a hub id such as HuggingFaceTB/SmolVLM-256M-Instruct. Check the path."
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Ask for access at {hub}/{model}, and set HF_TOKEN to a token of that account."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision or 'main'!r}. Give --revision one of its branches, tags or commits."
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return (
            f"{model} is not a folder, and the hub has no such model. Check the name, or set HF_TOKEN if it is private."
        )
    if status in (401, 403):
        return f"The hub refused {model} ({status}). Check the name, and set HF_TOKEN to a valid token."
    if revision:
        model = f"{model} at revision {revision!r}"
    if constants.HF_HUB_OFFLINE:
        return f"{model} is not a folder, and is not all in the cache. Unset HF_HUB_OFFLINE to download it."
    if status:
        return f"{model} is not in the cache, and {hub} answered {status}. Try again later, or give a folder."
    if isinstance(error, OSError) and error.errno in (
        errno.ENOSPC,
        errno.EDQUOT,
        errno.EACCES,
        errno.EROFS,
        errno.ENOTDIR,
    ):
        return f"{model} cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror}. Set HF_HOME to another folder."
    reason = str(error).strip().partition("\n")[0].rpartition("] ")[2].rstrip(".") or type(error).__name__
    return f"{model} is not in the cache, and {hub} cannot be reached ({reason}). Check the network, or give a folder."
