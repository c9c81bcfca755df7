"""In a scan, the picture tells a repeat that is on the page from a loop that comes in every reading."""

import random
import re
import textwrap
from itertools import islice

import pytest

from foveal.cli.convert.loops import PageLoopDetector
from support.loops import FIGURES, GOOD, LONG_LINE, LOOPS, OPENING, PARAGRAPH, PROSE, ZEROS, cost, feed
from support.ocr_server import element, table
from support.scans import ink, scanned_lines, scanned_page, scanned_table

PROSE_PAGE = ink(PROSE)
BOXES = re.compile(r"<loc_\d+>|</?(text|list_item|section_header|otsl)>|<\|ref\|>.*?<\|/det\|>")


def survives(scan, answer, readings=2):
    """Whether one of so many readings, which all have the same text, is left to end."""
    doubted = []
    for _ in range(readings):
        detector = PageLoopDetector("", scan, doubted)
        if not (loop := feed(detector, answer)[0]):
            return True
        doubted += [] if loop.is_certain else [detector.text]
    return False


def run_on_cost(scan, true, more):
    """The tokens that a second reading spends on `more`, after which it has kept all but a line of what is true."""
    detector = PageLoopDetector("", scan, doubted=[true])
    loop, _ = feed(detector, true + more)
    assert true[loop.start :].strip().count("\n") <= 2
    return cost(detector.text[len(true) :])


@pytest.mark.parametrize("place", ["own boxes", "no box", "a large box"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_that_comes_again_in_a_second_reading_costs_under_300_tokens(name, place):
    pieces = list(islice(LOOPS[name](), 8 if name == "a paragraph" else 400))
    start = {"own boxes": GOOD, "no box": f"{OPENING}\n\n", "a large box": "<text><loc_50><loc_40><loc_450><loc_490>"}
    if place != "own boxes":
        pieces = [BOXES.sub("", piece) for piece in pieces]
    good = start[place] + pieces[0]
    detector = PageLoopDetector("", PROSE_PAGE, doubted=[OPENING])
    assert feed(detector, good + "".join(pieces[1:]))[0]
    assert cost(detector.text[len(good) :]) < 300


def sparse_rows(seed):
    pick = random.Random(seed)
    return [f"{row}   " + "   ".join(pick.choices(["0", "1", "27"], [8, 1, 1], k=6)) for row in range(1, 37)]


REPEATS = {
    "a long line": lambda seed: [LONG_LINE] * (10 + 5 * seed),
    "lines that count": lambda seed: [f"{n}. {LONG_LINE}" for n in range(1, 12 + 5 * seed)],
    "a log": lambda seed: [f"{n * 7919 % 2000} {LONG_LINE[:60]} {n * 37 % 99}" for n in range(30)],
    "numbers of any width": lambda seed: [f"Worker {7 ** (n * 5 % 7)} {LONG_LINE[:50]} in {n}" for n in range(36)],
    "rows that count": lambda seed: [f"{n}   0.50   0.00   12.00" for n in range(1, 37)],
    "zeros that nearly touch": lambda seed: [" ".join(["0.00"] * 16)] * (10 + 5 * seed),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", REPEATS)
def test_lines_that_look_alike_survive_and_one_more_and_more_costs_under_300_tokens(name, seed):
    lines = REPEATS[name](seed)
    scan, true = scanned_lines(lines, seed), "".join(f"{line}\n" for line in lines)
    assert survives(scan, true + OPENING)
    assert run_on_cost(scan, true, f"{lines[-1]}\n" * 200) < 300


@pytest.mark.parametrize("seed", range(3))
def test_a_table_that_is_mostly_zeros_survives(seed):
    lines = sparse_rows(seed)
    assert survives(scanned_lines(lines, seed), "".join(f"| {' | '.join(line.split())} |\n" for line in lines))


@pytest.mark.parametrize("seed", range(2))
def test_a_paragraph_survives_as_often_as_the_page_has_it(seed):
    paragraph = " ".join(PROSE[:8])
    scan, true = scanned_lines(textwrap.wrap(paragraph, 110) * 5, seed), f"{paragraph}\n\n" * 5
    assert survives(scan, true + OPENING)
    assert run_on_cost(scan, true, true * 4) < 300


def test_a_passage_survives_twice_though_its_lines_break_elsewhere():
    scan = scanned_lines([*textwrap.wrap(PARAGRAPH, 110), OPENING, *textwrap.wrap(PARAGRAPH, 80)], seed=0)
    assert survives(scan, f"{PARAGRAPH}\n\n{OPENING}\n\n{PARAGRAPH}\n\nSigned.")


@pytest.mark.parametrize(("copies", "times"), [(3, 1), (2, 2), (4, 10)], ids=["a form", "flyers", "labels"])
def test_copies_side_by_side_survive(copies, times):
    lines = textwrap.wrap(PARAGRAPH, 36)[: 30 // times]
    scan = scanned_lines(lines * times, seed=2, copies=copies)
    assert survives(scan, "".join(f"{line}\n" for line in lines) * times * copies)


@pytest.mark.parametrize("seed", range(4))
def test_blank_rows_survive_as_far_as_they_are_ruled(seed):
    row = ["| | | |\n", "<tr><td></td><td></td><td></td></tr>\n"][seed // 2]
    scan, true = scanned_lines(["Name"], seed, ruled=36), "Name\n" + row * 36
    assert survives(scan, true + OPENING)
    assert run_on_cost(scan, true, row * 200) < 300


@pytest.mark.parametrize("seed", [1, 2, 6, 10])
def test_a_model_that_sticks_at_one_row_of_a_long_table_is_stopped_there(seed):
    rows, scan = scanned_page(seed)
    lines = [f"| {' | '.join(row)} |\n" for row in rows[:3]]
    assert run_on_cost(scan, "".join(lines), lines[-1] * len(rows)) < 300
    third = PageLoopDetector("", scan, doubted=[lines[0] * 9, lines[1] * 9])  # Each stuck at another row.
    assert feed(third, "".join(lines) + lines[-1] * len(rows))[0]
    assert cost(third.text.removeprefix("".join(lines))) < 300


@pytest.mark.parametrize("has_box", [False, True])
def test_equal_rows_that_look_different_survive_if_three_readings_agree(has_box):
    """As in handwriting. These rows differ altogether."""
    rows, place, scan = scanned_table(2)
    rows = [["8:00", "16:30", "8", "0"]] * len(rows)
    answer = table(*rows, box=place) if has_box else "".join(map(ROW_FORMATS["Markdown"], rows))
    assert [survives(scan, answer, readings) for readings in (2, 3)] == [False, True]


def test_a_paragraph_of_figures_survives_only_if_two_readings_agree():
    true, other = (", ".join(map(str, random.Random(seed).sample(range(1000, 2000), 200))) for seed in range(2))
    scan = scanned_lines(textwrap.wrap(true, 110), seed=0)
    assert survives(scan, true)
    loop, wasted = feed(PageLoopDetector("", scan, doubted=[other]), true)
    assert not loop.is_certain
    assert wasted < 300


def test_a_caption_s_box_does_not_bound_its_table():
    rows, place, scan = scanned_table(1)
    caption = element("caption", "Stock", (place[0], place[1], place[2], place[1] + 5))
    cells = table(*rows, box=place).replace("<fcel>", f"{caption}<fcel>", 1)
    assert survives(scan, cells)


@pytest.mark.parametrize("seed", range(24))
def test_a_table_in_a_scan_survives_and_one_that_runs_on_costs_under_300_tokens(seed):
    rows, place, scan = scanned_table(seed)
    true = table(*rows, box=place)
    assert feed(PageLoopDetector("", scan, doubted=[OPENING]), true)[0] is None
    for more in (FIGURES, ZEROS):
        text = table(*rows, *more * 5, box=place)
        detector = PageLoopDetector("", scan, doubted=[text] * 2)
        loop, _ = feed(detector, text)
        assert loop.is_certain
        assert detector.text[: loop.start].count("<nl>") >= len(rows)
        assert cost(detector.text[len(true) :]) < 300


ROW_FORMATS = {
    "Markdown": lambda cells: f"| {' | '.join(cells)} |\n",
    "HTML": lambda cells: f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>",
    "indented HTML": lambda cells: "<tr>\n" + "".join(f"  <td>{cell}</td>\n" for cell in cells) + "</tr>\n",
    "LaTeX": lambda cells: " & ".join(cells) + " \\\\\n",
}


@pytest.mark.parametrize("seed", range(18))
def test_without_boxes_a_table_survives_and_one_that_runs_on_costs_under_300_tokens(seed):
    rows, scan = scanned_page(seed)
    write = list(ROW_FORMATS.values())[seed % len(ROW_FORMATS)]
    true = f"{OPENING}\n\n" + "".join(map(write, rows))
    assert feed(PageLoopDetector("", scan, doubted=[OPENING]), f"{true}\n{OPENING}")[0] is None
    for more in (FIGURES, ZEROS):
        text = true + "".join(map(write, more * 5))
        detector = PageLoopDetector("", scan, doubted=[text] * 2)
        loop, _ = feed(detector, text)
        assert loop.is_certain
        assert loop.start >= len(true) - 2 * len(write(rows[-1]))
        assert cost(detector.text[len(true) :]) < 300


@pytest.mark.parametrize("name", ROW_FORMATS)
def test_without_boxes_a_table_whose_cells_nearly_touch_survives(name):
    rows = [row + row[::-1] + row[:2] for row in FIGURES]
    page = ink([*map(" ".join, rows), "", "7"])
    assert survives(page, "".join(map(ROW_FORMATS[name], rows)))


def test_without_boxes_rows_of_wide_characters_are_not_taken_for_prose():
    page = ink([*(f"{day} {'W' * 20}" for day in range(1, 31)), "", "7", "8", "9"])  # As wide as 16 Chinese ones.
    answer = "".join(f"{day}日收到北方仓库的货款并已经入账完毕\n" for day in range(1, 31))
    assert feed(PageLoopDetector("", page, doubted=[OPENING]), answer)[0] is None


def test_without_boxes_rows_with_leaders_are_not_taken_for_prose():
    page = ink([f"Part {number}{' .' * 90} {number * 7}" for number in range(40)])
    answer = "".join(f"| Part {number} | {number * 7} |\n" for number in range(40))
    assert feed(PageLoopDetector("", page, doubted=[OPENING]), answer)[0] is None


def test_any_jumble_of_repeats_and_boxes_gets_a_verdict():
    pieces = [*"|.-&\n ", "0", "word", "<nl>", "<fcel>", "<ecel>", "<tr>", "</tr>", "<td>", "</td>", "</text>", "{n}"]
    scans = [PROSE_PAGE, ink([])]
    for seed in range(120):
        pick = random.Random(seed)
        start = pick.choice(["", "<otsl>" + "".join(f"<loc_{pick.choice([0, 40, 45, 500, 900])}>" for _ in range(4))])
        unit = "".join(pick.choices(pieces, k=pick.randrange(1, 9)))
        text = start + "".join(unit.format(n=pick.choice([n, n, seed % 2 * 77 + n])) for n in range(300))
        loop = PageLoopDetector("", scans[seed % 5 == 0], [text] * (seed % 3)).add(text)
        assert loop is None or len(start) <= loop.start < len(text), seed
