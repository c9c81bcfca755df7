"""Pictures of pages whose text is known, as the loop detector sees them."""

import io
import random
import textwrap
from itertools import product

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from foveal.cli.convert.ink import Ink

WORDS = "anchor basket candle dragon engine forest garden harbor island jungle kettle ladder meadow needle".split()  # noqa: SIM905


def box(line):
    return 50, 40 + 10 * line, 450, 48 + 10 * line


def ink(lines):
    """A page with each line in its `box`."""
    page = Image.new("L", (1000, 1000), "white")
    for index, line in enumerate(lines):
        ImageDraw.Draw(page).text((100, 2 * box(index)[1]), line, font_size=14)
    page.save(out := io.BytesIO(), "PNG")
    return Ink(out.getvalue())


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


def scanned_lines(lines, seed, ruled=0, copies=1):
    """Lines between paragraphs, on a page that may be photographed in perspective. `ruled` blank rows follow them."""
    pick = random.Random(seed)
    size = pick.choice([14, 18, 22])
    pitch = round(size * pick.choice([1.15, 1.4, 1.8]))
    prose = [textwrap.wrap(" ".join(pick.choices(WORDS, k=60)), 2400 // size // copies)[0] for _ in range(8)]
    page = Image.new("L", (1580, 2048), "white")
    draw = ImageDraw.Draw(page)
    for (row, line), copy in product(enumerate([*prose[:4], *lines, *[""] * ruled, *prose[4:]]), range(copies)):
        draw.text((100 + copy * 1450 // copies, 100 + row * pitch), line, font_size=size)
    for row, left in product(range(4 + len(lines), 4 + len(lines) + ruled), (100, 500, 900)):
        draw.rectangle((left, 100 + row * pitch, left + 400, 100 + (row + 1) * pitch), outline="black")
    if seed % 2:
        tilt = (1, 0.03, 0, 0, 1.06, 0, 0, 0.00004)
        page = page.transform(page.size, Image.Transform.PERSPECTIVE, tilt, Image.Resampling.BICUBIC, fillcolor="white")
    return scanned(page.rotate(pick.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor="white"), pick, seed)
