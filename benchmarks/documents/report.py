"""The tables of the `documents` part, in Markdown."""

from statistics import median

from benchmarks.documents.converters import CONVERTERS
from benchmarks.documents.prediction import KINDS
from benchmarks.documents.scoring import Score
from benchmarks.documents.targets import Figures, verdicts
from benchmarks.report import number, table, verdict_table


def report(heading: str, figures: Figures) -> str:
    sections = [f"{heading}."]
    if figures.finished:
        sections += [_converters(figures), _pages(figures)]
    if figures.conversions:
        notes = [f"- {CONVERTERS[key]}: {each.failure or each.note}" for key, each in figures.conversions.items()]
        sections.append("\n".join(notes))
    if figures.decodings:
        sections.append(_decodings(figures))
    if figures.peaks:
        rows = [[str(peak.pages), number(peak.total / 1e6), number(peak.client / 1e6)] for peak in figures.peaks]
        sections.append(table(["Pages, with a stand-in model", "Peak with the server (MB)", "The client's (MB)"], rows))
    return "\n\n".join([*sections, verdict_table(verdicts(figures))]) + "\n"


def _converters(figures: Figures) -> str:
    columns = []
    for key, conversion in figures.finished.items():
        scores, count = figures.scores(key), len(figures.pages)
        real = [each for each, page in zip(scores, figures.pages, strict=True) if page.is_real]
        drawn = [each for each, page in zip(scores, figures.pages, strict=True) if not page.is_real]
        columns.append(
            {
                "Pages a minute": number(60 * count / conversion.seconds),
                "Start (s)": number(conversion.start_seconds),
                "Pages a minute, with the start": number(60 * count / (conversion.start_seconds + conversion.seconds)),
                "Character error": _rate(scores),
                "On real pages": _rate(real),
                "On drawn pages": _rate(drawn),
                "Pages that it cut short": str(len(conversion.cut)),
                "Pages that are over half wrong": str(sum(each.rate > 0.5 for each in scores)),
            }
        )
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return table(["", *(CONVERTERS[key] for key in figures.finished)], rows)


def _pages(figures: Figures) -> str:
    columns = [
        [
            _rate([each]) + (", cut" if page in conversion.cut else "")
            for page, each in enumerate(figures.scores(key), 1)
        ]
        for key, conversion in figures.finished.items()
    ]
    rows = [[page.name, *cells] for page, *cells in zip(figures.pages, *columns, strict=True)]
    return table(["Character error", *(CONVERTERS[key] for key in figures.finished)], rows)


def _decodings(figures: Figures) -> str:
    rows = []
    for each in figures.decodings:
        none, own, wrong = (median(each.seconds[kind]) for kind in KINDS)
        cells = [number(none), number(own), f"{none / own:.2f}x", str(each.accepted["own"]), number(wrong)]
        rows.append([each.page, str(each.tokens), *cells])
    head = ["Decoding", "Tokens", "No prediction (s)", "Its text layer (s)", "Gain", "Accepted", "A wrong one (s)"]
    return table(head, rows)


def _rate(scores: list[Score]) -> str:
    return f"{sum(scores, Score()).rate:.2%}" if scores else ""
