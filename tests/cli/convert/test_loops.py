"""Costs are counted with granite-docling's own tokenizer, and answers are fed a token at a time."""

from itertools import islice

import pytest

from foveal.cli.convert.loops import PageLoopDetector
from support.loops import FIGURES, GOOD, LINE, LOOPS, OPENING, PARAGRAPH, PROSE, ZEROS, cost, feed
from support.ocr_server import element, table
from support.scans import box, ink


@pytest.mark.parametrize("layer", ["", "\n".join([OPENING, PARAGRAPH, LINE, *PROSE[20:]])], ids=["scan", "pdf"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_costs_under_300_tokens_and_the_text_before_it_is_kept(name, layer):
    text = GOOD + "".join(islice(LOOPS[name](), 4 if name == "a paragraph" else 400))
    loop, wasted = feed(PageLoopDetector(layer, ink(PROSE)), text)
    assert loop
    assert wasted < 300
    assert text[: loop.start].startswith(GOOD.rstrip())
    assert cost(text[len(GOOD) : loop.start]) < max(70, cost(next(LOOPS[name]())) + 30)


STEPS = [f"Step {number} of the plan" for number in range(1, 41)]
CONTENTS = [f"{number} {line}{' .' * 60} {number * 3}" for number, line in enumerate(PROSE[:20])]
OUTLINE = [f"1{'.1' * depth} Scope" for depth in range(20)]
STARS = ["# " * width for width in range(1, 21)]
TABLE_BOX = (50, 40, 450, 440)  # Around 40 lines.


def as_lines(lines):
    return "".join(element("text", line, box(index)) for index, line in enumerate(lines))


@pytest.mark.parametrize(
    ("lines", "answer"),
    [
        (list(map(" ".join, ZEROS)), table(*ZEROS, box=TABLE_BOX)),
        (list(map(" ".join, ZEROS)), "| 0 | 0 | 0.00 | 0 |\n" * 40),
        (list(map(" ".join, FIGURES)), table(*FIGURES, box=TABLE_BOX)),
        (STEPS, as_lines(STEPS)),
        (STEPS, "\n".join(STEPS)),
        ([LINE] * 40, as_lines([LINE] * 40)),
        ([PARAGRAPH] * 2, as_lines([PARAGRAPH] * 2)),
        (CONTENTS, as_lines(CONTENTS)),
        (["N/A"] * 30 + ["0"] * 30 + ["Yes"] * 30, table(*[["N/A", "0", "Yes"]] * 30, box=TABLE_BOX)),
        (["0x00, " * 8] * 8, element("code", "0x00, " * 64, (50, 40, 250, 120))),
        (STARS, "\n".join(STARS)),
        (["_" * 80] * 4, f"{'_' * 80}\n\n" * 4 + "Signed here."),
    ],
    ids=[
        "zeros",
        "Markdown zeros",
        "figures",
        "steps",
        "Markdown steps",
        "lines",
        "paragraphs",
        "contents",
        "by column",
        "bytes",
        "stars",
        "form",
    ],
)
def test_what_truly_repeats_survives(lines, answer):
    assert feed(PageLoopDetector("\n".join([OPENING, *lines]), ink(lines)), GOOD + answer)[0] is None
    doubt, _ = feed(PageLoopDetector("", ink(lines)), GOOD + answer)
    assert doubt is None or not doubt.is_certain
    assert feed(PageLoopDetector("", ink(lines), doubted=[OPENING]), GOOD + answer)[0] is None


@pytest.mark.parametrize(
    "answer", [table(*FIGURES, box=TABLE_BOX), as_lines(STEPS), as_lines([LINE] * 40)], ids=range(3)
)
def test_a_scan_of_figures_or_of_lines_that_look_alike_needs_no_second_reading(answer):
    lines = STEPS if "Step" in answer else [LINE] * 40
    assert feed(PageLoopDetector("", ink(lines)), answer)[0] is None


def test_a_table_that_runs_past_its_true_end_is_cut_there():
    text = GOOD + table(*ZEROS * 5)
    layer = "\n".join([OPENING, *map(" ".join, ZEROS)])
    loop, wasted = feed(PageLoopDetector(layer, ink(PROSE)), text)
    assert text[: loop.start].count("<nl>") == len(ZEROS)
    assert loop.is_certain
    assert wasted < 300


def test_a_table_that_is_a_picture_in_a_page_of_text_is_not_judged_by_that_text():
    detector = PageLoopDetector(OPENING, ink(map(" ".join, ZEROS)), doubted=[OPENING])
    assert feed(detector, GOOD + table(*ZEROS, box=TABLE_BOX))[0] is None


def test_rows_of_figures_that_the_text_layer_lacks_are_doubted_early():
    loop, wasted = feed(PageLoopDetector(OPENING, ink(PROSE)), GOOD + table(*FIGURES))
    assert not loop.is_certain
    assert wasted < 300


def test_even_a_patient_reading_ends_when_the_page_has_no_room_for_more():
    loop, wasted = feed(PageLoopDetector("", ink(PROSE[:3]), doubted=[OPENING]), table(*ZEROS * 5))
    assert loop.is_certain
    assert wasted < 300


def test_a_deep_outline_survives_if_the_text_layer_has_it():
    assert feed(PageLoopDetector("\n".join(OUTLINE), ink(OUTLINE)), "\n".join(OUTLINE))[0] is None


def test_the_verdict_does_not_depend_on_how_the_stream_is_cut():
    text = GOOD + "".join(islice(LOOPS["boxes and numbers"](), 40))
    whole = PageLoopDetector("", ink(PROSE)).add(text)
    detector = PageLoopDetector("", ink(PROSE))
    assert next(filter(None, map(detector.add, text))) == whole
