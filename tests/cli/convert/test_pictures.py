import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from foveal.cli.convert.pictures import View, without_margins
from foveal.families import Family
from foveal.records import Header, Media, Modality
from support.images import saved
from support.ocr_server import element, picture

LETTER, A4 = (1583, 2048), (1448, 2048)


def page(size, left, right, paper=255, ink=0):
    """A page whose ink runs between these shares of its width."""
    width, height = size
    sheet = Image.new("L", size, paper)
    sheet.paste(ink, (round(left * width), height // 4, round(right * width), height // 2))
    return sheet


def opened(view):
    return Image.open(io.BytesIO(view.png))


@pytest.mark.parametrize(
    ("size", "left", "right", "tiles"),
    [
        (LETTER, 0.118, 0.882, 13),  # Margins of an inch.
        ((850, 1100), 0.118, 0.882, 13),
        (LETTER, 0.02, 0.6, 13),
        (LETTER, 0.06, 0.94, 17),
        (A4, 0.17, 0.83, 9),
        (A4, 0.12, 0.88, 13),
        (LETTER[::-1], 0.3, 0.7, 17),
    ],
)
def test_wide_margins_save_a_column_of_the_models_tiles(smolvlm, size, left, right, tiles):
    shown = opened(without_margins(View.of(page(size, left, right)), 4))
    plan = Family.of(smolvlm).prompter().plan(Media(Modality.IMAGE, header=Header(*shown.size)), {})
    assert plan.rows * plan.columns + 1 == tiles


@pytest.mark.parametrize("seed", range(20))
def test_no_ink_is_cut_off_and_the_area_says_where_it_was(seed):
    draw = random.Random(seed)
    left, right = draw.uniform(0, 0.3), draw.uniform(0.6, 1)
    paper, ink = draw.choice([(255, 0), (255, 235), (20, 240)])
    view = without_margins(View.of(page((draw.randint(520, 800), 1000), left, right, paper, ink)), 4)
    row = np.asarray(opened(view), int)[300]
    (inked,) = (abs(row - ink) < abs(row - paper)).nonzero()
    start, _, end, _ = view.area
    found = [start + x / len(row) * (end - start) for x in (inked[0], inked[-1] + 1)]
    assert found == pytest.approx([left, right], abs=0.004)


def test_boxes_refer_to_the_whole_page_when_its_margins_were_cut(convert, server):
    Path("page.png").write_bytes(saved(page((850, 1100), 0.2, 0.8), "PNG"))
    server.answer = lambda _: ["<doctag>" + element("text", "All of the width", (50, 125, 450, 250))]
    assert convert("page.png", "--format", "json").failure is None
    assert picture(server.bodies[0]).size == (638, 1100)
    (block,) = json.loads(Path("out/page.json").read_text())["pages"][0]["blocks"]
    assert block["box"] == pytest.approx([0.2, 0.25, 0.8, 0.5], abs=0.002)
