"""Costs are counted with granite-docling's own tokenizer, and answers are fed a token at a time."""

import io
import random
import textwrap
from itertools import chain, count, islice, product, repeat

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from tokenizers import Tokenizer

from foveal.cli.convert.ink import Ink
from foveal.cli.convert.loops import PageLoopDetector
from support.ocr_server import GRANITE, element, table

OPENING = "Quarterly figures for the northern warehouse, as counted by the night shift in March."
GOOD = "<doctag>" + element("text", OPENING, (50, 20, 450, 30))
WORDS = "anchor basket candle dragon engine forest garden harbor island jungle kettle ladder meadow needle".split()  # noqa: SIM905
PROSE = [" ".join(random.Random(seed).choices(WORDS, k=9)) for seed in range(45)]
PARAGRAPH = " ".join(PROSE[:20]) + "."
LINE = "The same line once more"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(hf_hub_download(GRANITE, "tokenizer.json"))


def box(line):
    return 50, 40 + 10 * line, 450, 48 + 10 * line


def ink(lines):
    """A page with each line in its `box`."""
    page = Image.new("L", (1000, 1000), "white")
    for index, line in enumerate(lines):
        ImageDraw.Draw(page).text((100, 2 * box(index)[1]), line, font_size=14)
    page.save(out := io.BytesIO(), "PNG")
    return Ink(out.getvalue())


def feed(tokenizer, detector, text):
    """The loop, if one is found, and the number of tokens that came after the good text."""
    ends = [end for _, end in tokenizer.encode(text, add_special_tokens=False).offsets]
    for start, end in zip([0, *ends], ends, strict=False):
        if loop := detector.add(text[start:end]):
            return loop, sum(loop.start < each <= end for each in ends)
    return None, 0


def random_numbers():
    generator = random.Random(0)
    return (generator.randrange(1000) for _ in count())


LOOPS = {
    "spaced dots": lambda: chain(["<text><loc_50><loc_40><loc_450><loc_48>1 Introduction"], repeat(" .")),
    "close dots": lambda: chain(["<otsl><loc_50><loc_40><loc_450><loc_400><fcel>Introduction"], repeat("..")),
    "uneven dots": lambda: ("." * (1 + number % 3) + " " for number in random_numbers()),
    "new lines": lambda: repeat(" \n"),
    "a phrase": lambda: chain(["<text><loc_50><loc_40><loc_450><loc_48>"], repeat("of the ")),
    "digits": lambda: chain(["<text><loc_50><loc_40><loc_450><loc_48>1."], repeat("000")),
    "a line in one box": lambda: repeat(element("text", LINE, box(0))),
    "boxes that creep": lambda: (element("text", LINE, (50, 40 + n, 450, 48 + n)) for n in count()),
    "boxes that advance": lambda: (element("text", LINE, box(n)) for n in count()),
    "boxes and numbers": lambda: (element("list_item", f"Step {n} of the plan", box(n)) for n in count()),
    "a paragraph": lambda: (element("text", PARAGRAPH, box(n)) for n in count()),
    "counting lines": lambda: (f"{n}. See section {n + 3}\n" for n in count()),
    "random numbers": lambda: (f"See section {n}\n" for n in random_numbers()),
    "rows": lambda: chain(["<otsl><loc_50><loc_40><loc_450><loc_400>"], repeat("<fcel>0<fcel>0<fcel>0<nl>")),
    "counting rows": lambda: (f"<tr><td>{n}</td><td>0.5</td></tr>" for n in count()),
    "empty cells": lambda: chain(["<otsl><loc_50><loc_40><loc_450><loc_400>"], repeat("<ecel>")),
    "grounded lines": lambda: (
        f"<|ref|>text<|/ref|><|det|>[[100, {80 + 20 * n}, 900, {96 + 20 * n}]]<|/det|>\n{LINE}\n\n" for n in count()
    ),
    "decimals": lambda: (f"{n / 10}, " for n in count()),
    "random years": lambda: (f"{1000 + n}, " for n in random_numbers()),
    "lines that grow": lambda: (f"1{'.1' * n} Scope\n\n" for n in count()),
    "boxes that grow": lambda: (element("section_header", f"2.1{'.1' * n}", box(n % 40)) for n in count()),
    "Chinese": lambda: repeat("这是一个不断重复的句子。"),
}


@pytest.mark.parametrize("layer", ["", "\n".join([OPENING, PARAGRAPH, LINE, *PROSE[20:]])], ids=["scan", "pdf"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_costs_under_300_tokens_and_the_text_before_it_is_kept(tokenizer, name, layer):
    text = GOOD + "".join(islice(LOOPS[name](), 4 if name == "a paragraph" else 400))
    loop, wasted = feed(tokenizer, PageLoopDetector(layer, ink(PROSE)), text)
    assert loop
    assert wasted < 300
    assert text[: loop.start].startswith(GOOD.rstrip())
    kept = tokenizer.encode(text[len(GOOD) : loop.start]).ids
    assert len(kept) < (260 if name == "a paragraph" else 70)


ZEROS = [["0", "0", "0.00", "0"]] * 40
FIGURES = [[f"{number / 10}" for number in islice(random_numbers(), 4 * row, 4 * row + 4)] for row in range(40)]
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
def test_what_truly_repeats_survives(tokenizer, lines, answer):
    assert feed(tokenizer, PageLoopDetector("\n".join([OPENING, *lines]), ink(lines)), GOOD + answer)[0] is None
    doubt, _ = feed(tokenizer, PageLoopDetector("", ink(lines)), GOOD + answer)
    assert doubt is None or not doubt.is_certain
    assert feed(tokenizer, PageLoopDetector("", ink(lines), is_patient=True), GOOD + answer)[0] is None


@pytest.mark.parametrize(
    "answer", [table(*FIGURES, box=TABLE_BOX), as_lines(STEPS), as_lines([LINE] * 40)], ids=range(3)
)
def test_a_scan_of_figures_or_of_lines_that_look_alike_needs_no_second_reading(tokenizer, answer):
    lines = STEPS if "Step" in answer else [LINE] * 40
    assert feed(tokenizer, PageLoopDetector("", ink(lines)), answer)[0] is None


def test_a_table_that_runs_past_its_true_end_is_cut_there(tokenizer):
    text = GOOD + table(*ZEROS * 5)
    layer = "\n".join([OPENING, *map(" ".join, ZEROS)])
    loop, wasted = feed(tokenizer, PageLoopDetector(layer, ink(PROSE)), text)
    assert text[: loop.start].count("<nl>") == len(ZEROS)
    assert loop.is_certain
    assert wasted < 300


def test_a_table_that_is_a_picture_in_a_page_of_text_is_not_judged_by_that_text(tokenizer):
    detector = PageLoopDetector(OPENING, ink(PROSE), is_patient=True)
    assert feed(tokenizer, detector, GOOD + table(*ZEROS, box=TABLE_BOX))[0] is None


def test_rows_of_figures_that_the_text_layer_lacks_are_doubted_early(tokenizer):
    loop, wasted = feed(tokenizer, PageLoopDetector(OPENING, ink(PROSE)), GOOD + table(*FIGURES))
    assert not loop.is_certain
    assert wasted < 300


def test_even_a_patient_reading_ends_when_the_page_has_no_room_for_more(tokenizer):
    loop, wasted = feed(tokenizer, PageLoopDetector("", ink(PROSE[:3]), is_patient=True), table(*ZEROS * 5))
    assert loop.is_certain
    assert wasted < 300


def scanned_table(seed):
    """A table as scanners give it: of any print size, with or without rules, askew, blurred, specked and compressed."""
    pick = random.Random(seed)
    size = pick.choice([13, 16, 20, 28])  # Pixels. 13 is 5 points.
    pitch = round(size * pick.choice([1.15, 1.4, 2]))
    rows = [[f"{pick.randrange(1000) / 10}" for _ in range(4)] for _ in range(pick.randrange(8, 1500 // pitch))]
    page = Image.new("L", (1580, 2048), "white")
    draw, ruled = ImageDraw.Draw(page), pick.random() < 0.5
    for (row, cells), column in product(enumerate(rows), range(4)):
        left, top = 300 + 240 * column, 300 + pitch * row
        draw.text((left + 20, top + pitch / 2), cells[column], font_size=size, anchor="lm")
        if ruled:
            draw.rectangle((left, top, left + 240, top + pitch), outline="black")
    page = page.rotate(pick.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor="white")
    left, top, right, bottom = ImageOps.invert(page).getbbox()
    place = left * 500 // 1580, top * 500 // 2048, right * 500 // 1580, bottom * 500 // 2048
    return rows, place, scanned(page, pick, seed)


def scanned(page, pick, seed):
    grey = np.asarray(page.filter(ImageFilter.GaussianBlur(pick.random()))) * 0.9
    grey += np.random.default_rng(seed).normal(10, pick.choice([0, 6]), grey.shape)
    Image.fromarray(grey.clip(0, 255).astype(np.uint8)).save(out := io.BytesIO(), "JPEG", quality=70)
    return Ink(out.getvalue())


def scanned_page(seed):
    """A table of figures or of zeros, perhaps between paragraphs, and perhaps continued in a second column."""
    pick = random.Random(seed)
    size = pick.choice([13, 16, 20, 28])
    pitch, width = round(size * pick.choice([1.15, 1.4, 2])), pick.choice([5 * size, 140])
    halves, prose, ruled = pick.choice([1, 1, 2]), pick.choice([0, 300, 600]), pick.random() < 0.5
    height, most = pick.randrange(4, (1800 - 2 * prose) // pitch), pick.choice([1, 1000, 1000])
    rows = [[f"{pick.randrange(most) / 10}" for _ in range(4)] for _ in range(halves * height)]
    page = Image.new("L", (1580, 2048), "white")
    draw = ImageDraw.Draw(page)
    for first in (100, 100 + prose + (height + 2) * pitch):
        for top in range(first, first + prose - pitch, pitch):
            draw.text((150, top), textwrap.wrap(" ".join(pick.choices(WORDS, k=60)), 2400 // size)[0], font_size=size)
    for (row, cells), column in product(enumerate(rows), range(4)):
        left, top = 150 + row // height * (4 * width + 80) + width * column, 100 + prose + pitch * (row % height)
        draw.text((left + size / 2, top + pitch / 2), cells[column], font_size=size, anchor="lm")
        if ruled:
            draw.rectangle((left, top, left + width, top + pitch), outline="black")
    return rows, scanned(page.rotate(pick.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor="white"), pick, seed)


@pytest.mark.parametrize("seed", range(24))
def test_a_table_in_a_scan_survives_and_one_that_runs_on_costs_under_300_tokens(tokenizer, seed):
    rows, place, scan = scanned_table(seed)
    true = table(*rows, box=place)
    assert feed(tokenizer, PageLoopDetector("", scan, is_patient=True), true)[0] is None
    for more in (FIGURES, ZEROS):
        detector = PageLoopDetector("", scan, is_patient=True)
        loop, _ = feed(tokenizer, detector, table(*rows, *more * 5, box=place))
        assert loop.is_certain
        assert detector.text[: loop.start].count("<nl>") >= len(rows)
        assert len(tokenizer.encode(detector.text[len(true) :]).ids) < 300


ROW_FORMATS = {
    "Markdown": lambda cells: f"| {' | '.join(cells)} |\n",
    "HTML": lambda cells: f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>",
    "indented HTML": lambda cells: "<tr>\n" + "".join(f"  <td>{cell}</td>\n" for cell in cells) + "</tr>\n",
    "LaTeX": lambda cells: " & ".join(cells) + " \\\\\n",
}


@pytest.mark.parametrize("seed", range(18))
def test_without_boxes_a_table_survives_and_one_that_runs_on_costs_under_300_tokens(tokenizer, seed):
    rows, scan = scanned_page(seed)
    write = list(ROW_FORMATS.values())[seed % len(ROW_FORMATS)]
    true = f"{OPENING}\n\n" + "".join(map(write, rows))
    assert feed(tokenizer, PageLoopDetector("", scan, is_patient=True), f"{true}\n{OPENING}")[0] is None
    for more in (FIGURES, ZEROS):
        detector = PageLoopDetector("", scan, is_patient=True)
        loop, _ = feed(tokenizer, detector, true + "".join(map(write, more * 5)))
        assert loop.is_certain
        assert loop.start >= len(true) - 2 * len(write(rows[-1]))
        assert len(tokenizer.encode(detector.text[len(true) :]).ids) < 300


@pytest.mark.parametrize("name", ROW_FORMATS)
def test_without_boxes_a_table_whose_cells_nearly_touch_survives(tokenizer, name):
    rows = [row + row[::-1] + row[:2] for row in FIGURES]
    page = ink([*map(" ".join, rows), "", "7"])
    assert feed(tokenizer, PageLoopDetector("", page), "".join(map(ROW_FORMATS[name], rows)))[0] is None


def test_without_boxes_rows_of_wide_characters_are_not_taken_for_prose(tokenizer):
    page = ink([*(f"{day} {'W' * 20}" for day in range(1, 31)), "", "7", "8", "9"])  # As wide as 16 Chinese ones.
    answer = "".join(f"{day}日收到北方仓库的货款并已经入账完毕\n" for day in range(1, 31))
    assert feed(tokenizer, PageLoopDetector("", page, is_patient=True), answer)[0] is None


def test_without_boxes_rows_with_leaders_are_not_taken_for_prose(tokenizer):
    page = ink([f"Part {number}{' .' * 90} {number * 7}" for number in range(40)])
    answer = "".join(f"| Part {number} | {number * 7} |\n" for number in range(40))
    assert feed(tokenizer, PageLoopDetector("", page, is_patient=True), answer)[0] is None


def test_a_deep_outline_survives_if_the_text_layer_has_it(tokenizer):
    assert feed(tokenizer, PageLoopDetector("\n".join(OUTLINE), ink(OUTLINE)), "\n".join(OUTLINE))[0] is None


@pytest.mark.parametrize(
    "text",
    [
        element("text", "of the " * 2000, box(3)),
        element("otsl", "<fcel>Name<fcel>Date<nl>" + "<ecel><ecel><nl>" * 500, (50, 40, 450, 140)),
        "".join(islice(LOOPS["lines that grow"](), 60)),
        element("text", "of the " * 2000, (50, 40, 450, 490)),
        "of the " * 2000,
        ", ".join(map(str, range(2000))),
        "Total\n" * 2000,
    ],
    ids=["a phrase", "blank rows", "lines that grow", "in a large box", "without a box", "counting", "a short line"],
)
def test_a_loop_that_comes_again_in_a_second_reading_costs_under_300_tokens(tokenizer, text):
    loop, wasted = feed(tokenizer, PageLoopDetector("", ink(PROSE), is_patient=True), text)
    assert loop.is_certain
    assert wasted < 300


def test_the_verdict_does_not_depend_on_how_the_stream_is_cut(tokenizer):
    text = GOOD + "".join(islice(LOOPS["boxes and numbers"](), 40))
    whole = PageLoopDetector("", ink(PROSE)).add(text)
    detector = PageLoopDetector("", ink(PROSE))
    assert next(filter(None, map(detector.add, text))) == whole
