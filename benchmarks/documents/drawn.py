"""Pages that the benchmark draws, so that their text is known. The same seed gives the same page."""

import io
import random
from collections.abc import Callable, Sequence
from xml.sax.saxutils import escape

from reportlab.lib.pagesizes import LETTER
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.pdfbase.pdfmetrics import stringWidth
from reportlab.platypus import Flowable, Paragraph, Preformatted, SimpleDocTemplate, Spacer, Table

_STYLES = getSampleStyleSheet()
_SUBJECTS = (
    *("The harbour office", "Each surveyor", "The night shift", "A second inspector", "The town council"),
    *("Our oldest supplier", "The finance team", "A visiting engineer", "The weather station", "Every new driver"),
)
_VERBS = ("reviewed", "repaired", "measured", "replaced", "photographed", "approved", "described", "delayed", "moved")
_THINGS = (
    *("northern bridge", "water meters", "annual budget", "storage tanks", "delivery routes", "fire doors"),
    *("signal cables", "ferry timetable", "grain silos", "river gauges", "loading ramps", "street lamps"),
)
_ENDINGS = (
    *("before the winter storms began", "at a cost of {} pounds", "with help from {} volunteers", "late in March"),
    *("although nobody had asked for it", "in under {} hours", "after a long public meeting", "for the third time"),
)
_TOWNS = (
    *("Aberdeen", "Bristol", "Cardiff", "Derby", "Exeter", "Glasgow", "Hull", "Inverness", "Leeds", "Norwich"),
    *("Oxford", "Plymouth", "Reading", "Swansea", "Truro", "Wakefield", "York", "Belfast", "Durham", "Lincoln"),
)
_FUNCTION = """\
def {verb}_{name}(records, limit={limit}):
    total = 0
    for index, record in enumerate(records):
        if record["{field}"] > limit:
            total += record["{field}"] * {factor}
    return total / max(len(records), 1)
"""


class _Sheet:
    """Collects a page's flowables, and their text in reading order."""

    def __init__(self) -> None:
        self.flowables: list[Flowable] = []
        self.lines: list[str] = []

    def add(self, flowable: Flowable, text: str) -> None:
        self.flowables.append(flowable)
        self.lines.append(text)

    def paragraph(self, text: str, style: str = "BodyText") -> None:
        self.add(Paragraph(escape(text), _STYLES[style]), text)

    def table(self, rows: Sequence[Sequence[str]], widths: Sequence[int], *style: tuple[object, ...]) -> None:
        self.flowables.append(Spacer(0, 12))
        self.add(Table(rows, widths, style=list(style)), "\n".join(" ".join(row) for row in rows))

    def grid(self, rows: Sequence[Sequence[str]]) -> None:
        lines = ("GRID", (0, 0), (-1, -1), 0.5, "black")
        self.table(rows, [72] * len(rows[0]), lines, ("FONTNAME", (0, 0), (-1, 0), "Helvetica-Bold"))


def _sentences(rng: random.Random, count: int) -> str:
    return " ".join(
        f"{rng.choice(_SUBJECTS)} {rng.choice(_VERBS)} the {rng.choice(_THINGS)} "
        f"{rng.choice(_ENDINGS).format(rng.randint(12, 950))}."
        for _ in range(count)
    )


def _prose(sheet: _Sheet, rng: random.Random) -> None:
    for thing in rng.sample(_THINGS, 3):
        sheet.paragraph(f"Report on the {thing}", "Heading2")
        for _ in range(2):
            sheet.paragraph(_sentences(rng, rng.randint(4, 6)))


def _table(sheet: _Sheet, rng: random.Random) -> None:
    sheet.paragraph(f"Spending on the {rng.choice(_THINGS)}", "Heading2")
    sheet.paragraph(_sentences(rng, 3))
    rows = [
        [town, str(rng.randint(2, 99)), *(f"{rng.uniform(10, 9000):,.2f}" for _ in range(3))]
        for town in sorted(rng.sample(_TOWNS, 16))
    ]
    sheet.grid([["Town", "Sites", "Labour", "Parts", "Travel"], *rows])


def _zeros(sheet: _Sheet, rng: random.Random) -> None:
    """Its rows are all the same, so a reader that cuts every repetition short loses some."""
    sheet.paragraph(f"Faults found in the {rng.choice(_THINGS)}", "Heading2")
    sheet.paragraph(_sentences(rng, 2))
    sheet.grid([rng.sample(_TOWNS, 6), *[["0"] * 6] * 20])
    sheet.paragraph(_sentences(rng, 2))


def _code(sheet: _Sheet, rng: random.Random) -> None:
    for thing in rng.sample(_THINGS, 3):
        sheet.paragraph(f"Scoring the {thing}", "Heading2")
        sheet.paragraph(_sentences(rng, 2))
        code = _FUNCTION.format(
            verb=rng.choice(("score", "weigh", "rank")),
            name=thing.replace(" ", "_"),
            limit=rng.randint(10, 500),
            field=rng.choice(("age", "cost", "length", "load")),
            factor=round(rng.uniform(0.1, 4), 2),
        )
        sheet.flowables.append(Spacer(0, 8))
        sheet.add(Preformatted(code, _STYLES["Code"]), code)


def _contents(sheet: _Sheet, rng: random.Random) -> None:
    """Dots lead from each title to its page number, as in a manual set with TeX."""
    sheet.paragraph("Table of Contents", "Heading1")
    titles = []
    for chapter, thing in enumerate(rng.sample(_THINGS, 6), 1):
        titles.append(f"{chapter} The {thing}")
        titles += [f"{chapter}.{number} Work in {town}" for number, town in enumerate(rng.sample(_TOWNS, 4), 1)]
    width, dot = 400, stringWidth(" .", "Helvetica", 10)
    rows = [
        [title + " ." * int((width - stringWidth(title, "Helvetica", 10)) / dot), str(page)]
        for title, page in zip(titles, sorted(rng.sample(range(1, 120), len(titles))), strict=True)
    ]
    sheet.table(rows, [width + 6, 30], ("ALIGN", (1, 0), (1, -1), "RIGHT"))


KINDS: dict[str, Callable[[_Sheet, random.Random], None]] = {
    "prose": _prose,
    "table": _table,
    "contents": _contents,
    "zeros": _zeros,
    "code": _code,
}


def draw(kind: str, seed: int) -> tuple[bytes, str]:
    """A PDF of one page, and its text."""
    sheet, file = _Sheet(), io.BytesIO()
    KINDS[kind](sheet, random.Random(seed))
    SimpleDocTemplate(file, pagesize=LETTER, invariant=True).build(sheet.flowables)
    return file.getvalue(), "\n".join(sheet.lines)
