"""What a batch is made of: the lines of a file, or the files and pages of a folder."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from foveal.cli.batch.schemas import Schema, schema_of
from foveal.cli.errors import CommandError
from foveal.cli.files import Attachment, Locked, NotMedia, attachments, file_hash, is_named_as_media, walk
from foveal.cli.sampling import prediction_field
from foveal.cli.terminal import say

Json = dict[str, Any]

ID_PREFIX = "batch_req_"
_CHAT = "/v1/chat/completions"
# The fields that say what is asked. The others, such as max_tokens, say how, and --redo may change them.
_QUESTION_FIELDS = (
    *("messages", "prompt", "input", "system", "instructions"),
    *("response_format", "structured_outputs", "guided_json", "text", "output_config", "output_format"),
)


@dataclass(frozen=True, slots=True)
class Item:
    """One request, and so one line of the output. Its hashes and body are lazy, since each may read a file."""

    custom_id: str | int | None
    id: Callable[[], str]  # A hash of the whole request, by which a resumed run recognizes it.
    input: Callable[[], str] = str  # A hash of the file or the line alone, without the flags.
    url: str = ""
    body: Callable[[], Json] = dict
    schema: Schema | None = None
    fault: str = ""  # If not empty, why the item is invalid and cannot be sent.


@dataclass(frozen=True, slots=True)
class Batch:
    """The items, which can be read more than once, and hashes of what the command line asks of them all."""

    items: Iterable[Item]
    is_folder: bool
    flags: str  # Covers every flag that reaches a request.
    question: str  # Covers only the prompts and the schema.
    schema: Schema | None = None  # Of a folder's answers.


def _digest(*asked: Any) -> str:
    """Stored outputs are resumed by these hashes, so neither this function nor what it is given may change."""
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:32]


def _id(*asked: Any) -> str:
    return ID_PREFIX + _digest(*asked)


def _question_digest(fields: Json, *prompts: str | None) -> str:
    return _digest(*prompts, {name: fields[name] for name in _QUESTION_FIELDS if name in fields})


def _faulty(custom_id: str | int | None, fault: str) -> Item:
    return Item(custom_id, partial(_id, custom_id, fault), fault=fault)


def _without_streaming(body: Json) -> Json:
    return {name: value for name, value in body.items() if name not in ("stream", "stream_options")}


@dataclass(frozen=True, slots=True)
class Lines:
    """A file in OpenAI's batch form. Each pass reads it again, so it may be larger than memory."""

    path: Path
    fields: Json

    def __iter__(self) -> Iterator[Item]:
        seen: dict[str, int] = {}
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    yield self._item(line.removeprefix("\ufeff"), number, seen)  # Concatenated files have a BOM each.

    def batch(self) -> Batch:
        return Batch(self, False, _digest(self.fields), _question_digest(self.fields))

    def is_one_document(self) -> bool:
        """Whether the file starts like a JSON array of requests or an indented JSON object, instead of JSONL."""
        with self.path.open(encoding="utf-8-sig", errors="replace") as file:
            return bool(re.match(r'\s*(\[\s*\{|\{ *\n\s+")', file.read(1000)))

    def _item(self, line: str, number: int, seen: dict[str, int]) -> Item:
        try:
            line.encode()
            given = json.loads(line)
        except UnicodeError:
            return _faulty(None, f"Line {number} is not UTF-8. Save the file as UTF-8.")
        except json.JSONDecodeError as error:
            return _faulty(None, f"Line {number} is not JSON ({error.msg}: column {error.pos + 1}).")
        except (ValueError, RecursionError):
            return _faulty(None, f"Line {number} is nested too deeply, or has too long a number.")
        if not isinstance(given, dict):
            return _faulty(None, f"Line {number} is not a JSON object.")
        custom_id = given.get("custom_id")
        url = given.get("url")
        body = given.get("body")
        if type(custom_id) not in (str, int) or custom_id == "":
            return _faulty(None, f"Line {number} needs a custom_id that is a string.")
        if (first := seen.setdefault(str(custom_id), number)) != number:
            return _faulty(None, f"Line {number} repeats the custom_id {str(custom_id)[:80]!r} of line {first}.")
        if (method := str(given.get("method") or "POST")).upper() != "POST":
            return _faulty(custom_id, f"Line {number} has the method {method[:20]!r}, where it needs POST.")
        if not (isinstance(url, str) and re.fullmatch(r"(/[\w-]{1,64}){1,8}", url, re.ASCII)):
            return _faulty(custom_id, f"Line {number} needs a url such as {_CHAT}.")
        if not isinstance(body, dict):
            return _faulty(custom_id, f"Line {number} needs a body that is a JSON object.")
        own = cache(partial(_digest, custom_id, url, _without_streaming(body)))
        body = _without_streaming(body | self.fields)
        return Item(custom_id, cache(partial(_id, custom_id, url, body)), own, url, body.copy, schema_of(body))


@dataclass(frozen=True, slots=True)
class Question:
    """What is asked of each file or page."""

    prompt: str
    system: str | None
    detail: str | None
    fields: Json

    def body(self, attachment: Attachment) -> Json:
        system = [{"role": "system", "content": self.system}] if self.system else []
        content = [attachment.part(self.detail), {"type": "text", "text": self.prompt}]
        messages = [*system, {"role": "user", "content": content}]
        return prediction_field(attachment.text()) | _without_streaming(self.fields) | {"messages": messages}

    def item(self, custom_id: str, attachment: Attachment, content: Callable[[], str], schema: Schema | None) -> Item:
        """`content` gives the hash of the attachment's file."""
        return Item(
            custom_id,
            lambda: _id(custom_id, content(), self.prompt, self.system, self.detail, self.fields),
            lambda: _digest(custom_id, content()),
            _CHAT,
            partial(self.body, attachment),
            schema,
        )


def folder_batch(source: Path, question: Question, written: Collection[Path]) -> Batch:
    """An item for each media file or PDF page under `source`, which may also be a single file.

    Other files, such as labels, are skipped, and those in `written` are skipped without a note. An unreadable file with
    a media extension becomes a failed item.
    """
    root = source if source.is_dir() else source.parent
    schema = schema_of(question.fields)
    items: list[Item] = []
    others: list[str] = []
    for path in walk(source):
        name = path.relative_to(root).as_posix()
        try:
            found = attachments(path)
        except Locked as error:
            items.append(_faulty(name, f"{error.message} Save an unlocked copy."))
            continue
        except CommandError as error:
            if not isinstance(error, NotMedia) or is_named_as_media(path):
                items.append(_faulty(name, error.message))
            elif not any(ours.exists() and path.samefile(ours) for ours in written):
                others.append(name)
            continue
        content = cache(partial(_content_hash, path))
        for attachment in found:
            custom_id = f"{name}#page={attachment.page}" if attachment.page else name
            items.append(question.item(custom_id, attachment, content, schema))
    if others:
        say(f"Passing over {len(others)} file(s) that are not media or PDFs, such as {others[0]}.")
    flags = _digest(question.prompt, question.system, question.detail, question.fields)
    return Batch(items, True, flags, _question_digest(question.fields, question.prompt, question.system), schema)


def _content_hash(path: Path) -> str:
    try:
        return file_hash(path)
    except OSError:
        return ""  # Building the item's body will fail too, and report the reason.
