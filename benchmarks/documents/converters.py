"""`foveal convert`, and docling on each of its back ends, as they convert the same PDF."""

import json
import re
import shutil
import sys
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

from benchmarks.client import HOST, Failed
from benchmarks.documents.command import Command
from benchmarks.entrants import OFFLINE, STREAMS, Entrant, Setup, fastest_dtype
from benchmarks.server import serving

CONVERTERS = {
    "foveal": "foveal convert",
    "transformers": "docling, transformers",
    "llama": "docling, llama.cpp",
    "vllm": "docling, vLLM",
}
_MOST_TOKENS = 4096  # For a page. It is what docling's preset for vLLM has.
_SLOT = 5376  # A page's 17 tiles, and its answer.
_KV_GIB = 4  # vLLM's, which holds that much for 16 pages in float32.
_START_SECONDS = 120
_FOVEAL_READY = "The server is ready"
_PAGE_MARK = re.compile(r"^<!-- page (\d+)(: failed)? -->$", re.MULTILINE)
# A copy of the page's text layer follows the note. The model did not read it, so it is not scored.
_FAILURE_NOTE = re.compile(r"^> \*\*Page \d+ failed\..*", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True, slots=True)
class Conversion:
    note: str  # How it was set up.
    failure: str = ""  # Why there is nothing more.
    start_seconds: float = 0
    seconds: float = 0  # After the start.
    pages: list[str] = field(default_factory=list)  # In Markdown.
    cut: list[int] = field(default_factory=list)  # The pages that it says it could not finish, counted from 1.


def missing(key: str, setup: Setup) -> Path | None:
    """A file that this converter needs and lacks."""
    if key != "foveal" and not _docling_python(setup).exists():
        return _docling_python(setup)
    return _server(key, setup).missing if key in ("llama", "vllm") else None


def convert(key: str, pdf: Path, setup: Setup) -> Conversion:
    try:
        if key == "foveal":
            return _foveal(pdf, setup)
        if key == "transformers":
            return _docling(key, pdf, setup, f"{fastest_dtype()}, in batches of 4 pages", "--dtype", fastest_dtype())
        return _docling_through(_server(key, setup), pdf, setup)
    except Failed as error:
        return Conversion("", failure=str(error))


def foveal_command(pdf: Path, folder: Path, *flags: str | Path) -> Command:
    """Its exit status is 1 if a page failed."""
    return Command([sys.executable, "-m", "foveal", "convert", pdf, "-o", folder, *flags], _FOVEAL_READY, {}, (0, 1))


def read_foveal(path: Path, total: int) -> tuple[list[str], list[int]]:
    """Each page's Markdown, and the numbers of the pages that are marked as failed."""
    if not path.exists():
        raise Failed(f"did not write {path}")
    before, *parts = _PAGE_MARK.split(path.read_text())
    parts = parts or ["1", "", before]  # A file of one page needs no mark.
    numbers, failed, texts = [int(number) for number in parts[::3]], parts[1::3], parts[2::3]
    if numbers != [*range(1, total + 1)]:
        raise Failed(f"{path} does not have pages 1 to {total} in order")
    return [_FAILURE_NOTE.sub("", text) for text in texts], [*compress(numbers, failed)]


def _foveal(pdf: Path, setup: Setup) -> Conversion:
    folder = pdf.with_name("foveal")
    shutil.rmtree(folder, ignore_errors=True)  # It would resume.
    start, seconds = foveal_command(pdf, folder).run(pdf.with_name("foveal.log"), _limit(setup))
    return Conversion("default flags", "", start, seconds, *read_foveal(folder / f"{pdf.stem}.md", setup.pages))


def _docling(key: str, pdf: Path, setup: Setup, note: str, *flags: str) -> Conversion:
    script, output = Path(__file__).with_name("docling_client.py"), pdf.with_name(f"docling-{key}.json")
    words: list[str | Path] = [
        _docling_python(setup),
        "-P",
        script,
        pdf,
        output,
        f"--max-tokens={_MOST_TOKENS}",
        *flags,
    ]
    start, seconds = Command(words, "^Ready$", OFFLINE).run(output.with_suffix(".log"), _limit(setup))
    written = json.loads(output.read_text())
    return Conversion(note, "", start, seconds, written["pages"], written["cut"])


def _docling_through(entrant: Entrant, pdf: Path, setup: Setup) -> Conversion:
    with serving(entrant, replace(setup, out=pdf.parent)) as server:
        server.resume()
        url = f"http://{HOST}:{server.client.port}/v1/chat/completions"
        flags = ("--url", url, "--model", server.client.model, "--concurrency", str(STREAMS))
        conversion = _docling(entrant.key, pdf, setup, f"{STREAMS} pages at once; {entrant.note}", *flags)
    return replace(conversion, start_seconds=server.ready_seconds + conversion.start_seconds)


def _server(key: str, setup: Setup) -> Entrant:
    """As in the comparison of servers, with room for whole pages, and with DocTags left in llama.cpp's answers."""
    entrant = replace(setup, workloads=()).entrant(key)
    if key == "vllm":
        return replace(entrant, environment=entrant.environment | {"VLLM_CPU_KVCACHE_SPACE": str(_KV_GIB)})
    context = f"-c {STREAMS * _SLOT}"
    command = [*entrant.command, "--special"]
    command[command.index("-c") + 1] = str(STREAMS * _SLOT)
    return replace(entrant, command=command, note=re.sub(r"-c \d+", f"{context} --special", entrant.note))


def _docling_python(setup: Setup) -> Path:
    return setup.peers / "docling/bin/python"


def _limit(setup: Setup) -> float:
    return _START_SECONDS + setup.page_limit * setup.pages
