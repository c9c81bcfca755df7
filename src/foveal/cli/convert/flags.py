"""The flags of `convert`. They are apart from the command so that `--help` does not import it."""

import argparse
import re
import sys
from pathlib import Path

from foveal.cli.flags import add_address_flags, add_sender_flags, non_empty

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
FORMATS = ("md", "html", "json")


def add_convert_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", type=Path, nargs="+", metavar="FILE_OR_FOLDER", help="PDFs, TIFFs and pictures, or folders of them"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write to, or to resume in"
    )
    parser.add_argument(
        "--format",
        type=_formats,
        action="extend",
        metavar="FORMATS",
        help="md, html or json, or several with commas between them. JSON has each block's box (default: md)",
    )
    parser.add_argument("--pages", type=_pages, help="the pages of each file to read, as in 1-3,7,10- (default: all)")
    parser.add_argument("--password", default="", help="the password of locked PDFs")
    parser.add_argument(
        "--model",
        type=non_empty,
        help=f"the model to start a server with (default: {DEFAULT_MODEL}). With --url, one of that server's names",
    )
    add_address_flags(parser, parser, default_url=False)
    add_sender_flags(parser, concurrency=64)


def _formats(text: str) -> list[str]:
    names = [name.strip().replace("markdown", "md") for name in text.lower().split(",")]
    if not set(names) <= set(FORMATS):
        raise argparse.ArgumentTypeError("must be md, html or json, or several with commas between them")
    return names


def _pages(text: str) -> list[range]:
    ranges = []
    for piece in text.replace(" ", "").split(","):
        found = re.fullmatch(r"(\d{1,9})(?:(-)(\d{0,9}))?", piece)
        first = int(found[1]) if found else 0
        last = int(found[3] or sys.maxsize - 1) if found and found[2] else first
        if not 1 <= first <= last:
            raise argparse.ArgumentTypeError("must be pages and ranges that count from 1, as in 1-3,7,10-")
        ranges.append(range(first, last + 1))
    return ranges
