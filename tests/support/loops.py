"""Answers that loop, and what they cost in granite-docling's tokens."""

import random
from functools import cache
from itertools import chain, count, islice, repeat

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from support.ocr_server import GRANITE, element
from support.scans import WORDS, box

OPENING = "Quarterly figures for the northern warehouse, as counted by the night shift in March."
GOOD = "<doctag>" + element("text", OPENING, (50, 20, 450, 30))
PROSE = [" ".join(random.Random(seed).choices(WORDS, k=9)) for seed in range(45)]
PARAGRAPH = " ".join(PROSE[:20]) + "."
LINE = "The same line once more"
LONG_LINE = "Every visitor must sign the register at the front desk before entering the northern warehouse"


@cache
def _tokenizer():
    return Tokenizer.from_file(hf_hub_download(GRANITE, "tokenizer.json"))


def cost(text):
    return len(_tokenizer().encode(text, add_special_tokens=False).ids)


def feed(detector, text):
    """The loop, if one is found, and the number of tokens that came after the good text."""
    ends = [end for _, end in _tokenizer().encode(text, add_special_tokens=False).offsets]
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
    "times of day": lambda: (f"{8 + n // 60}:{n % 60:02} " for n in count()),
    "blank rows": lambda: repeat("| | | |\n"),
    "blank HTML rows": lambda: repeat("<tr><td></td><td></td><td></td></tr>\n"),
    "HTML cells": lambda: repeat("<td>0.00</td>"),
    "a short line": lambda: repeat("Total\n"),
    "a long line": lambda: repeat(f"{LONG_LINE}\n"),
    "long lines that count": lambda: (f"{n}. {LONG_LINE}\n" for n in count()),
    "two lines in turn": lambda: repeat(f"{LONG_LINE}\n\n{LINE}\n\n"),
    "rows of text": lambda: (f"| {n} | {LONG_LINE} | 5.00 |\n" for n in count()),
    "wide rows": lambda: repeat("| 0.00 " * 16 + "|\n"),
    "Chinese": lambda: repeat("这是一个不断重复的句子。"),
}
ZEROS = [["0", "0", "0.00", "0"]] * 40
FIGURES = [[f"{number / 10}" for number in islice(random_numbers(), 4 * row, 4 * row + 4)] for row in range(40)]
