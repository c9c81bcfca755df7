"""Lays out a batch's answers as a table, with a row for each item and a column for each field of the schema."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from foveal.cli.batch.answers import answer_text
from foveal.cli.batch.ledger import Entry, Ledger
from foveal.cli.batch.schemas import Field, parse_json
from foveal.cli.batch.spreadsheet import Cell

_LAST_COLUMNS = ("answer", "status", "problem", "input")


def rows(ledger: Ledger) -> Iterator[list[Cell]]:
    """The header, the input's items in order, and then the answers to items that are no longer in the input."""
    entries = [*ledger.entries, *ledger.gone]
    schemas = dict.fromkeys([ledger.batch.schema, *(entry.schema for entry in entries)])
    fields = dict.fromkeys(field for schema in schemas if schema for field in schema.fields)
    yield [*_header(list(fields))]
    for entry in entries:
        text = answer_text(ledger.results.read(entry.line)) if entry.line else ""
        cells, is_whole = _cells(entry, text)
        verdict = entry.verdict
        last = [None if is_whole else text or None, verdict.status, verdict.problem or None, entry.place]
        yield [entry.custom_id, *map(cells.get, fields), *last]


def _header(fields: list[Field]) -> list[str]:
    """The schema's fields keep their names. A later name that is taken, in any case, gets underscores before it."""
    taken: set[str] = set()

    def unique(name: str) -> str:
        while name.casefold() in taken:
            name = "_" + name
        taken.add(name.casefold())
        return name

    names = [unique(".".join(field)) for field in fields]
    return [unique("custom_id"), *names, *map(unique, _LAST_COLUMNS)]


def _cells(entry: Entry, text: str) -> tuple[dict[Field, Cell], bool]:
    """The answer's value for each field, and whether these show all of a good answer."""
    if entry.schema and entry.schema.fields:
        with suppress(ValueError, RecursionError):
            values = dict(_flatten(parse_json(text), (), entry.schema.fields))
            cells = {field: _cell(values.pop(field)) for field in entry.schema.fields if field in values}
            return cells, entry.verdict.status == "ok" and all(value is None for value in values.values())
    return {}, False


def _flatten(value: Any, keys: Field, fields: tuple[Field, ...]) -> Iterator[tuple[Field, Any]]:
    if isinstance(value, dict) and keys not in fields:
        for name, member in value.items():
            yield from _flatten(member, (*keys, name), fields)
    else:
        yield keys, value


def _cell(value: Any) -> Cell:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
