"""The peak memory of `foveal convert` with its server, on many pages and on a tenth as many."""

import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.client import Failed
from benchmarks.documents import drawn, pages
from benchmarks.documents.converters import foveal_command, read_foveal
from benchmarks.documents.reciter import write_reciter
from benchmarks.entrants import Setup
from benchmarks.resident import resident_bytes

# The real width, layers and KV heads stay, so that a prompt takes as much of each cache as the real model's does.
_DECODER = {"intermediate_size": 32, "num_attention_heads": 3}
_PIECE_CHARACTERS = 120
_SAMPLE_SECONDS = 1
_SECONDS_A_PAGE, _START_SECONDS = 10, 300  # The time limit.


@dataclass(slots=True)
class Peak:
    pages: int
    total: int = 0  # Bytes.
    client: int = 0
    sampled_at: float = field(default=0, repr=False)

    def sample(self, process: psutil.Process) -> None:
        if time.monotonic() - self.sampled_at >= _SAMPLE_SECONDS:
            with suppress(psutil.NoSuchProcess):
                children = [child.pid for child in process.children(recursive=True)]
                self.total = max(self.total, resident_bytes([process.pid, *children]))
                self.client = max(self.client, resident_bytes([process.pid]))
            self.sampled_at = time.monotonic()


def measure_memory(setup: Setup) -> list[Peak]:
    """Every page is different, and gets the same answer from the stand-in."""
    with tempfile.TemporaryDirectory(dir=setup.out) as scratch:
        model = Path(scratch) / Path(setup.model).name
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # In this process, transformers cannot use torch.
            pool.submit(write_reciter, setup.folder, model, _answer(), **_DECODER).result()
        # The first start computes what later ones read from Foveal's cache, which raises its peak.
        _, *peaks = [_peak(total, model, setup.out) for total in (1, setup.memory_pages // 10, setup.memory_pages)]
    return peaks


def _peak(total: int, model: Path, out: Path) -> Peak:
    pdf, folder = pages.join(islice(pages.drawn_pages(), total), model.parent / "pages.pdf"), model.parent / "converted"
    shutil.rmtree(folder, ignore_errors=True)
    peak, log = Peak(total), out / f"memory-{total}.log"
    foveal_command(pdf, folder, "--model", model).run(log, _START_SECONDS + _SECONDS_A_PAGE * total, peak.sample)
    markdown, failed = read_foveal(folder / "pages.md", total)
    if failed or not all("|" in page for page in markdown):
        raise Failed(f"some pages lack the stand-in's table: see {log}")
    print(peak, flush=True)
    return peak


def _answer() -> list[str]:
    """The DocTags of a full page of prose with a table, in pieces."""

    def box(line: int) -> str:
        return f"<loc_60><loc_{40 + 30 * line}><loc_440><loc_{65 + 30 * line}>"

    paragraphs, (_, _, *rows) = drawn.draw("prose", 0)[1].splitlines(), drawn.draw("table", 0)[1].splitlines()
    texts = "".join(f"<text>{box(line)}{text}</text>\n" for line, text in enumerate(paragraphs))
    cells = "".join("".join(f"<fcel>{cell}" for cell in row.split()) + "<nl>" for row in rows)
    body = f"{texts}<otsl>{box(len(paragraphs))}{cells}</otsl>\n"
    pieces = [body[start : start + _PIECE_CHARACTERS] for start in range(0, len(body), _PIECE_CHARACTERS)]
    return ["<doctag>", *pieces, "</doctag>"]
