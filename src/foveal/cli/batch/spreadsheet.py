"""Writes rows as CSV or as an Excel workbook, so that a spreadsheet neither runs nor converts any text in them."""

import csv
import math
import re
from collections.abc import Iterable
from pathlib import Path

from foveal.cli.errors import CommandError
from foveal.cli.replacing import replacing
from foveal.cli.terminal import escape_controls

Cell = str | int | float | bool | None

# Excel's limits. It counts a cell's length in UTF-16 units, and rounds a number to 15 digits.
_MAX_CELL_UNITS = 32_767
_MAX_ROWS = 1_048_576
_MAX_COLUMNS = 16_384
_MAX_INTEGER = 10**15 - 1
_SHORTENED = "… [shortened: the JSONL output has the rest]"

_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember|t)?|oct(ober)?|(nov|dec)(ember)?"
)
# The start of a formula. An apostrophe counts too, so that a reader of the CSV can always remove one.
_FORMULA = re.compile(r"\s*[-=+@'\uff0d\uff1d\uff0b\uff20]")
# Text that a spreadsheet may take for a number, a date, a time or a truth value, such as 007, 1E5, 3/4 or MARCH1.
_CONVERTIBLE = re.compile(rf"(?=.*\d)([-+\d\s.,:/()%$€£¥e]|{_MONTH}|[ap]m){{1,64}}+|true|false", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")  # It means the same as a date, in every locale.
_XLSX_ESCAPE = re.compile(r"_(?=x[0-9A-Fa-f]{4}_)")  # Excel would read _x0041_ as A.


def write_spreadsheet(path: Path, rows: Iterable[list[Cell]]) -> None:
    """The first row is the header. The file is replaced at once, so a reader never sees half of it."""
    try:
        with replacing(path) as draft:
            (_write_xlsx if path.suffix.lower() == ".xlsx" else _write_csv)(draft, rows)
    except OSError as error:
        raise CommandError(f"{path} cannot be written: {error.strerror}. The output has every answer.") from None


def _write_csv(path: Path, rows: Iterable[list[Cell]]) -> None:
    # Without a byte order mark, Excel reads the file in the system's legacy encoding.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: Cell) -> Cell:
    """CSV has no types, and a spreadsheet ignores its quotes. Only an apostrophe keeps such text as it is."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = _printable(value)
    is_converted = _CONVERTIBLE.fullmatch(text.strip()) and not _ISO_DATE.fullmatch(text)
    return _shortened("'" + text if is_converted or _FORMULA.match(text) else text)


def _write_xlsx(path: Path, rows: Iterable[list[Cell]]) -> None:
    from openpyxl import Workbook  # Imported late, since it is slow to load.
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes = "B2"

    def cell(value: Cell) -> object:
        is_too_long = (isinstance(value, int) and abs(value) > _MAX_INTEGER) or value in (math.inf, -math.inf)
        if not (isinstance(value, str) or is_too_long):
            return value
        text = WriteOnlyCell(sheet, _shortened(_XLSX_ESCAPE.sub("_x005F_", _printable(str(value)))))
        text.data_type = "s"  # openpyxl takes =1+1 for a formula, and #N/A for an error.
        text.number_format = "@"  # Or Excel would convert the text when someone edits the cell.
        return text

    try:
        for number, row in enumerate(rows, 1):
            if number > _MAX_ROWS or len(row) > _MAX_COLUMNS:
                raise CommandError(
                    f"A sheet holds {_MAX_ROWS:,} rows of {_MAX_COLUMNS:,} columns, at most. Give --table a .csv file."
                )
            sheet.append(list(map(cell, row)))
    finally:
        book.save(path)  # This also removes openpyxl's temporary file.


def _printable(text: str) -> str:
    """XML cannot hold control characters or these two, and a CSV file may be printed at a terminal."""
    return escape_controls(text).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")


def _shortened(text: str) -> str:
    """Excel refuses a longer cell in a workbook, and spills one in a CSV file into the next row."""
    units = text.encode("utf-16-le")
    if len(units) <= 2 * _MAX_CELL_UNITS:
        return text
    return units[: 2 * (_MAX_CELL_UNITS - len(_SHORTENED))].decode("utf-16-le", errors="ignore") + _SHORTENED
