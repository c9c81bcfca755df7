"""The flags of `watch`. They are apart from the command so that `--help` does not import it."""

import argparse

from foveal.cli.flags import add_address_flags, non_empty
from foveal.settings import values


def add_watch_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=non_empty, metavar="SOURCE", help="a camera's number such as 0, an RTSP or HTTP URL, or a file")
    add("question", type=non_empty, metavar="QUESTION", help="what to ask about the newest frames")
    add("--fps", type=values.within(float, 0.01, 60), default=1, help="frames a second, at most (default: 1)")
    add(
        "--every",
        type=values.within(float, 0),
        default=0,
        metavar="SECONDS",
        help="the time between questions (default: ask at the first new frame after each answer)",
    )
    add(
        "--frames",
        type=values.within(int, 1),
        default=4,
        metavar="N",
        help="the most frames that an answer is about (default: 4)",
    )
    add(
        "--min-change",
        type=values.within(float, 0, 1),
        default=0,
        metavar="SHARE",
        help="skip frames that changed less than this, such as 0.05, and ask nothing about them (default: 0, off)",
    )
    add("--detail", choices=("auto", "low"), default="low", help="auto spends more tokens on a frame (default: low)")
    add(
        "--size",
        type=values.within(int, 16),
        metavar="PIXELS",
        help="a frame's longer side, at most (default: 512, or 1536 with --detail auto)",
    )
    add("--system", metavar="TEXT", help="a system message")
    add(
        "--max-tokens",
        type=values.within(int, 1),
        default=64,
        metavar="N",
        help="tokens in an answer, at most (default: 64)",
    )
    add(
        "--fields",
        type=values.json_object,
        default={},
        metavar="JSON",
        help="""the session's settings, as in '{"temperature": 0.7}'. By default answers are greedy, """
        "unless the model's generation_config.json sets do_sample",
    )
    add_address_flags(parser, parser)
