"""The figures that have been saved, and whether Foveal meets each of its targets for documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from benchmarks.client import TOO_SLOW
from benchmarks.documents.converters import CONVERTERS, Conversion
from benchmarks.documents.memory import Peak
from benchmarks.documents.pages import Page
from benchmarks.documents.prediction import Decoding
from benchmarks.documents.scoring import Score, score
from benchmarks.results import Verdict

_LEAD, _PREDICTED_GAIN, _WRONG_COST, _GROWTH = 2, 2.5, 0.05, 0.1


@dataclass(frozen=True, slots=True)
class Figures:
    pages: list[Page]
    conversions: dict[str, Conversion]
    decodings: list[Decoding]
    peaks: list[Peak]

    @property
    def finished(self) -> dict[str, Conversion]:
        return {key: conversion for key, conversion in self.conversions.items() if not conversion.failure}

    def scores(self, key: str) -> list[Score]:
        pairs = zip(self.conversions[key].pages, self.pages, strict=True)
        return [score(markdown, page.text, has_headers=page.is_real) for markdown, page in pairs]


def verdicts(figures: Figures) -> list[Verdict]:
    return [*_conversion(figures), *_prediction(figures.decodings), *_memory(figures.peaks)]


def _conversion(figures: Figures) -> Iterator[Verdict]:
    if not (ours := figures.conversions.get("foveal")):
        return
    if ours.failure:
        yield Verdict("Documents: foveal convert", "runs", ours.failure, False)
        return
    yield _speed(figures)
    error = sum(figures.scores("foveal"), Score()).rate
    measured, met = f"{error:.2%}", None
    if "transformers" in figures.finished:
        theirs = sum(figures.scores("transformers"), Score()).rate
        measured, met = f"{error:.2%} against {theirs:.2%}", error <= theirs
    yield Verdict("Documents: character error", "no worse than docling on transformers", measured, met)
    yield Verdict("Documents: pages lost to a loop", "none", f"{len(ours.cut)} of {len(ours.pages)}", not ours.cut)


def _speed(figures: Figures) -> Verdict:
    """A lead is judged only if each peer has finished or has run out of time. One peer is enough for a miss."""
    subject, target = f"Documents: pages a minute, on {len(figures.pages)} pages", f"{_LEAD}x the best"
    seconds = {key: conversion.seconds for key, conversion in figures.finished.items()}
    ours = seconds.pop("foveal")
    if not seconds:
        return Verdict(subject, target, "no peer finished", None)
    best = min(seconds, key=lambda key: seconds[key])
    lead = seconds[best] / ours
    too_slow = {key for key, conversion in figures.conversions.items() if conversion.failure.startswith(TOO_SLOW)}
    untimed = [name for key, name in CONVERTERS.items() if key not in {*figures.finished, *too_slow}]
    measured = f"{lead:.2f}x {CONVERTERS[best]}" + "".join(f"; without {name}" for name in untimed)
    return Verdict(subject, target, measured, None if untimed and lead >= _LEAD else lead >= _LEAD)


def _prediction(decodings: list[Decoding]) -> Iterator[Verdict]:
    if not decodings:
        return
    none, own, wrong = (sum(median(each.seconds[kind]) for each in decodings) for kind in ("none", "own", "wrong"))
    gain, cost, changed = none / own, wrong / none - 1, sum(each.changed for each in decodings)
    yield Verdict(
        "Documents: decoding with the text layer", f"{_PREDICTED_GAIN}x", f"{gain:.2f}x", gain >= _PREDICTED_GAIN
    )
    yield Verdict(
        "Documents: a wrong prediction's cost", f"under {_WRONG_COST:.0%}", f"{cost:+.1%}", cost < _WRONG_COST
    )
    yield Verdict("Documents: answers whose tokens changed", "none", str(changed), not changed)


def _memory(peaks: list[Peak]) -> Iterator[Verdict]:
    if peaks:
        few, many = peaks
        growth = many.total / few.total - 1
        subject = f"Documents: memory for {many.pages} pages, against {few.pages}"
        yield Verdict(subject, f"within {_GROWTH:.0%}", f"{growth:+.1%}", growth <= _GROWTH)
