"""The progress bar of a command that works through many items or pages."""

import sys
from typing import NoReturn

from tqdm import tqdm

from foveal.cli.terminal import say


def progress_bar(total: int, done: int, unit: str) -> "tqdm[NoReturn]":
    """A bar on stderr. Where stderr is a log rather than a terminal, it is drawn only twice a minute."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(total=total, initial=done, unit=unit, mininterval=interval, smoothing=0, miniters=1)


def say_above_bar(line: str) -> None:
    with tqdm.external_write_mode(file=sys.stderr):
        say(line)
