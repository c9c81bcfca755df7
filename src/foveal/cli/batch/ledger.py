"""Matches an output's lines to the input's items, and decides which items run and which lines go.

A good answer is never removed, and answers to different questions are never mixed without a word.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from foveal.cli.batch.answers import OK, PENDING, Verdict, judge
from foveal.cli.batch.items import ID_PREFIX, Batch, Item, Json
from foveal.cli.batch.results import Asked, Line, Results
from foveal.cli.batch.schemas import Schema
from foveal.cli.errors import CommandError
from foveal.cli.terminal import say


@dataclass(slots=True, eq=False)
class Entry:
    """An item of the input, or an answer to one that has left the input or been replaced in it."""

    custom_id: str | int | None
    schema: Schema | None
    line: Line | None = None
    verdict: Verdict = PENDING
    place: Literal["present", "left", "replaced"] = "present"
    is_faulty: bool = False  # The item cannot be sent, whatever the flags.
    is_due: bool = False  # The item is yet to run in this command.

    @property
    def has_answer(self) -> bool:
        return self.line is not None and not self.line.failed


class Ledger:
    """Raises `CommandError`, and leaves the output as it is, if the output belongs to another batch."""

    def __init__(self, results: Results, batch: Batch, redo: bool) -> None:
        self.results = results
        self.batch = batch
        self._redo = redo
        self._adopted: dict[Line, Asked] = {}  # Lines that --redo matched by name, and the `asked` that they will get.
        self.entries: list[Entry] = []  # In the input's order.
        self.gone: list[Entry] = []  # Answers that no item of the input has, in the output's order.

        lines = _latest(results.lines)
        are_flags_known = self._match(lines)
        if not are_flags_known:
            if redo:
                self._adopt(lines)
            else:
                self._unmatch_errors()
        self._judge(lines)
        self._check_question()
        if not (are_flags_known or redo):
            self._check_new_flags()
        if not batch.is_folder:
            self._check_edits()
        results.repair()
        self.tidy()
        self._flags = {flags for line in results.lines if line.asked for flags in line.asked.flags}

    def _match(self, lines: list[Line]) -> bool:
        """Find each item's line. Returns whether any line shows that the output has been run with these flags."""
        by_id = {line.id: line for line in lines}
        by_input = {line.asked.input: line for line in lines if line.asked}
        names = {line.custom_id for line in lines}
        are_flags_known = any(line.asked and self.batch.flags in line.asked.flags for line in lines)
        for item in self.batch.items:
            self.entries.append(entry := Entry(item.custom_id, item.schema, is_faulty=bool(item.fault)))
            if item.custom_id in names:
                entry.line = by_input.get(item.input()) or by_id.get(item.id())
                are_flags_known |= not item.fault and item.id() in by_id
        return are_flags_known

    def _adopt(self, lines: list[Line]) -> None:
        """Under --redo with new flags, lines that have no `asked` can be matched only by name."""
        by_name = {line.custom_id: line for line in lines if not line.asked}
        found: list[tuple[Entry, Line, str]] = []
        for item, entry in self._pairs() if by_name else ():
            line = None if entry.line or item.fault else by_name.get(item.custom_id)
            if line and self.results.read(line).get("response"):
                found.append((entry, line, item.input()))
        # If a batch file was run without --fields, its ids are its lines' own hashes, and show which were edited.
        unedited = [(entry, line, own) for entry, line, own in found if line.id == ID_PREFIX + own]
        if found and not unedited:
            say(
                f"{self.results.path} does not record how {len(found)} item(s) were asked, so --redo trusts that their "
                "input, prompt and schema are the same."
            )
        for entry, line, own in unedited or found:
            entry.line = line
            self._adopted[line] = Asked(own, None, (self.batch.flags,))

    def _unmatch_errors(self) -> None:
        """New flags may mend what the server refused."""
        for entry in self.entries:
            if not (entry.has_answer or entry.is_faulty):
                entry.line = None

    def _judge(self, lines: list[Line]) -> None:
        for entry in self.entries:
            if entry.line:
                entry.verdict = judge(self.results.read(entry.line), entry.schema)
            entry.is_due = not entry.line or (self._redo and entry.verdict != OK and not entry.is_faulty)
        matched = {entry.line for entry in self.entries}
        schemas = {entry.custom_id: entry.schema for entry in self.entries}
        for line in lines:
            if not (line.failed or line in matched):
                schema = schemas.get(line.custom_id, self.batch.schema)
                verdict = judge(self.results.read(line), schema)
                place: Literal["left", "replaced"] = "replaced" if line.custom_id in schemas else "left"
                self.gone.append(Entry(line.custom_id, schema, line, verdict, place))

    def _answers(self) -> list[Entry]:
        return [entry for entry in (*self.entries, *self.gone) if entry.has_answer]

    def _check_question(self) -> None:
        for entry in self._answers():
            if entry.line and entry.line.asked and entry.line.asked.question not in (None, self.batch.question):
                raise CommandError(
                    f"{self.results.path} has answers to another prompt, system message or schema, such as the one for "
                    f"{entry.custom_id!r}. Ask as before, or give another --output."
                )

    def _check_new_flags(self) -> None:
        answers = self._answers()
        # Such an answer has only its id, and without its file nothing can be learned from that.
        unknown = sum(entry.place == "left" and not entry.line.asked for entry in answers if entry.line)
        if len(answers) > (unknown if self.batch.is_folder else 0):
            raise CommandError(
                f"{self.results.path} has answers that were asked with other flags or of another input, such as the "
                f"one for {answers[0].custom_id!r}. Ask as before, or give another --output. To run only the failed "
                "and cut items with new flags, such as a larger --max-tokens, add --redo."
            )
        if answers:
            say(
                f"{self.results.path} does not record how its {unknown} answer(s) were asked, and their files have "
                "left. New answers join them, so if the prompt has changed, stop and give another --output."
            )

    def _check_edits(self) -> None:
        """A batch file's line holds its prompt, so an edited line is another question under the same name."""
        new = {entry.custom_id for entry in self.entries if not entry.line}
        for entry in self.gone:
            if entry.custom_id in new and (entry.verdict == OK or not self._redo):
                remedy = "Give it a new custom_id" if entry.verdict == OK else "Add --redo to run it again"
                raise CommandError(
                    f"The request {entry.custom_id!r} has changed since {self.results.path} answered it. "
                    f"{remedy}, or give another --output."
                )

    def _pairs(self) -> Iterator[tuple[Item, Entry]]:
        """Read the input again. Lines that were added to a batch file meanwhile wait for the next run."""
        items = iter(self.batch.items)
        for entry in self.entries:
            if (item := next(items, None)) is None or item.custom_id != entry.custom_id:
                raise CommandError("The input was changed while the batch read it.")
            yield item, entry

    @property
    def due(self) -> int:
        return sum(entry.is_due for entry in self.entries)

    def begin(self) -> Iterator[tuple[Item, Entry]]:
        """The items to run. Call this once the server is known to work, since it may record the new flags."""
        self.results.rewrite((), self._adopted)
        if self.batch.is_folder or self._flags or self._adopted:  # A batch file's lines need no more than their ids.
            self._flags.add(self.batch.flags)
        return ((item, entry) for item, entry in self._pairs() if entry.is_due)

    def identify(self, item: Item, entry: Entry) -> tuple[str, Asked | None]:
        """The `id` and `asked` of an item's new line. A redone item keeps its id, which the first command knows."""
        asked = Asked(item.input(), self.batch.question, tuple(sorted(self._flags)))
        return entry.line.id if entry.line else item.id(), asked if self._flags and not item.fault else None

    def record(self, entry: Entry, key: str, asked: Asked | None, response: Json | None, error: Json | None) -> bool:
        """Append an item's outcome. Returns False for an error, if the item has an earlier answer to keep instead."""
        entry.is_due = False
        if error and entry.has_answer:
            return False
        entry.line = self.results.add(key, entry.custom_id, response, error, asked)
        entry.verdict = judge({"response": response, "error": error}, entry.schema)
        return True

    def tidy(self) -> None:
        """Remove the errors of items that have changed or left, and the bad answers that newer ones supersede."""
        answered = {entry.custom_id for entry in self.entries if entry.has_answer}
        self.gone = [entry for entry in self.gone if entry.verdict == OK or entry.custom_id not in answered]
        kept = {entry.line for entry in (*self.entries, *self.gone)}
        self.results.rewrite({line for line in self.results.lines if line not in kept}, {})


def _latest(lines: list[Line]) -> list[Line]:
    """One line for each id. A --redo that was killed leaves an item's new line after its old one."""
    latest: dict[str, Line] = {}
    for line in lines:
        if not line.failed or latest.get(line.id, line).failed:
            latest[line.id] = line
    return list(latest.values())
