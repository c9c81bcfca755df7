import gzip
import json
import sys
from dataclasses import replace

import psutil
import pytest
from pypdf import PdfReader

from benchmarks.client import Failed
from benchmarks.documents import MODEL, ROWS, converters, drawn, pages
from benchmarks.documents.command import Command
from benchmarks.documents.converters import Conversion
from benchmarks.documents.memory import Peak, measure_memory
from benchmarks.documents.part import documents
from benchmarks.documents.prediction import Decoding
from benchmarks.documents.report import report
from benchmarks.documents.scoring import Score, score
from benchmarks.documents.targets import Figures, verdicts
from benchmarks.entrants import Setup
from foveal.checkpoint import Checkpoint
from support import pdfs
from support.stack import gone
from support.waiting import eventually

PAGES = pages.choose(2, {})


@pytest.fixture
def manuals(tmp_path):
    """Two manuals and an absent one. Every third page is only a title."""

    def manual(name, count):
        return pdfs.pdf(*(f"{name} {page} " * (1 if page % 3 == 0 else 60) for page in range(1, count + 1)))

    (tmp_path / "a.pdf").write_bytes(manual("apple", 30))
    (tmp_path / "b.pdf.gz").write_bytes(gzip.compress(manual("berry", 4)))
    return {"a": tmp_path / "a.pdf", "absent": tmp_path / "absent.pdf", "b": tmp_path / "b.pdf.gz"}


@pytest.fixture
def setup(tmp_path):
    return Setup(MODEL, tmp_path, [], tmp_path / "peers", tmp_path, rounds=1, limit=60, rows=ROWS, pages=2)


def conversion(seconds, spoil=lambda text: text, cut=()):
    return Conversion("", "", 5, seconds, [spoil(page.text) for page in PAGES], list(cut))


def judged(decodings=(), peaks=(), **conversions):
    found = verdicts(Figures(PAGES, conversions, list(decodings), list(peaks)))
    return {verdict.subject.removeprefix("Documents: "): (verdict.measured, verdict.met) for verdict in found}


@pytest.mark.parametrize("kind", drawn.KINDS)
def test_a_drawn_page_holds_its_known_text_and_depends_on_its_seed(kind, tmp_path):
    (file, text), (_, other) = drawn.draw(kind, 1), drawn.draw(kind, 2)
    (tmp_path / "page.pdf").write_bytes(file)
    (page,) = PdfReader(tmp_path / "page.pdf").pages
    assert "".join(page.extract_text().split()) == "".join(text.split())
    assert (file, text) == drawn.draw(kind, 1)
    assert text != other


def test_a_shorter_list_is_the_start_of_a_longer_one_and_has_the_same_mix(manuals):
    chosen = pages.choose(40, manuals)
    names = [page.name for page in chosen]
    assert [page.name for page in pages.choose(7, manuals)] == names[:7]
    assert [name[0] for name in names[:8]] == list("adbabdab")
    real = [name for name, page in zip(names, chosen, strict=True) if page.is_real]
    assert sorted(real) == sorted(
        f"{manual}, page {page}" for manual, count in (("a", 30), ("b", 4)) for page in range(1, count + 1) if page % 3
    )
    assert {name for name in names[:20] if name not in real} == {f"drawn {kind}" for kind in drawn.KINDS}


def test_joined_pages_keep_their_order(manuals, tmp_path):
    chosen = pages.choose(6, manuals)
    joined = PdfReader(pages.join(chosen, tmp_path / "joined.pdf"))
    assert [score(one.extract_text(), page.text).errors for one, page in zip(joined.pages, chosen, strict=True)] == [
        0
    ] * 6


def test_markup_and_typography_are_not_errors():
    text = "Fish & chips\n\u2022 a \u201c\ufb01ne\u201d my_name\nIntro . . . . . . 3\nTown Cost\nYork 1.50\nif a < b:"
    markdown = (
        '## Fish &amp; chips\n\n<!-- image -->\n\n- a "fine" my\\_name\n\nIntro.........3\n\n'
        "| Town | Cost |\n|------|------|\n| York | 1.50 |\n\n```python\nif a < b:\n```\n"
    )
    assert score(markdown, text).errors == 0


def test_each_wrong_missing_or_added_character_is_an_error_up_to_the_pages_length():
    assert score("York 1,50", "York 1.50") == Score(1, 8)
    assert score("| 0 | 0 |", "0 0\n0 0\n0 0") == Score(8, 11)
    assert score("| 12 | 3 |", "1 23").errors == 2
    assert score("| York | 4 |", "York -4").errors == 1
    assert score("", "York") == score("York" * 1000, "York") == Score(4, 4)


def test_a_real_pages_header_and_footer_are_optional():
    body = [letter * 15 for letter in "ABDEFGHIJK"]
    text = "\n".join(["Chapter 1", *body, "17"])
    for read in (body, ["Chapter 1", *body], [*body, "17"]):
        assert score("\n".join(read), text, has_headers=True).errors == 0
    assert score("\n".join(body), text).errors == len("Chapter117")
    assert score("\n".join(body[:4] + body[5:]), text, has_headers=True).errors == 15


def test_foveals_markdown_is_split_into_pages_without_its_notes(tmp_path):
    failed = "<!-- page 2: failed -->\n\nTwo\n\n> **Page 2 failed.** It looped.\n\nThe text layer"
    (path := tmp_path / "pages.md").write_text(f"<!-- page 1 -->\n\nOne\n\n{failed}\n")
    texts, cut = converters.read_foveal(path, 2)
    assert ([text.strip() for text in texts], cut) == (["One", "Two"], [2])
    with pytest.raises(Failed, match="pages 1 to 3"):
        converters.read_foveal(path, 3)


def test_speed_is_judged_against_the_best_peer_and_only_when_none_is_missing():
    def speed(**peers):
        return judged(foveal=conversion(10), **peers)["pages a minute, on 2 pages"]

    peers = {"transformers": conversion(90), "llama": conversion(25)}
    assert speed(**peers, vllm=conversion(15)) == ("1.50x docling, vLLM", False)
    assert speed(**peers, vllm=Conversion("", "over 600 s")) == ("2.50x docling, llama.cpp", True)
    assert speed(**peers, vllm=Conversion("", "did not start"))[1] is None
    assert speed(**peers) == ("2.50x docling, llama.cpp; without docling, vLLM", None)
    assert speed(llama=conversion(19))[1] is False
    assert speed()[1] is None


def test_errors_and_lost_pages_are_judged():
    worse = conversion(10, lambda text: text[:-40], cut=[2])
    assert judged(foveal=worse, transformers=conversion(10))["character error"][1] is False
    assert judged(foveal=conversion(10), transformers=worse)["character error"][1] is True
    assert judged(foveal=worse)["character error"][1] is None
    assert judged(foveal=worse)["pages lost to a loop"] == ("1 of 2", False)
    assert judged(foveal=Conversion("", "over 600 s")) == {"foveal convert": ("over 600 s", False)}


def test_predictions_and_memory_are_judged_and_reported():
    seconds = {"none": [10, 9, 30], "own": [4, 5, 3], "wrong": [10.6, 10.6, 11]}
    decodings = [Decoding("a, page 1", 800, seconds, {"own": 600}, changed=1)]
    peaks = [Peak(50, 2 * 10**9, 10**8), Peak(500, 3 * 10**9, 10**8)]
    assert judged(decodings, peaks) == {
        "decoding with the text layer": ("2.50x", True),
        "a wrong prediction's cost": ("+6.0%", False),
        "answers whose tokens changed": ("1", False),
        "memory for 500 pages, against 50": ("+50.0%", False),
    }
    text = report("A machine", Figures(PAGES, {"foveal": conversion(30, cut=[1])}, decodings, peaks))
    for line in (
        "| Pages a minute | 4 |",
        "| drawn prose | 0.00%, cut |",
        "| a, page 1 | 800 | 10 | 4 | 2.50x | 600 |",
    ):
        assert line in text


def test_a_command_is_timed_from_the_line_that_says_it_is_ready(tmp_path):
    code = "import time; time.sleep(0.3); print('Ready', flush=True); time.sleep(1); raise SystemExit(3)"
    command = Command([sys.executable, "-c", code], "^Ready$", {}, statuses=(3,))
    start, seconds = command.run(tmp_path / "log", 60)
    assert start > 0.3
    assert start + seconds > 1.3
    assert seconds > 0.2
    with pytest.raises(Failed, match="status 3"):
        replace(command, statuses=(0,)).run(tmp_path / "log", 60)


def test_a_command_that_passes_its_limit_is_ended_with_its_children(tmp_path):
    seen = set[psutil.Process]()
    with pytest.raises(Failed, match="over 1 s"):
        Command(["sh", "-c", "sleep 60; true"], "", {}).run(
            tmp_path / "log", 1, lambda own: seen.update(own.children())
        )
    assert seen
    eventually(lambda: all(map(gone, seen)))


def test_converters_run_apart_are_reported_together(setup, monkeypatch, capsys):
    times = {"foveal": 10, "transformers": 15}
    monkeypatch.setattr(Checkpoint, "find", lambda _: Checkpoint(setup.folder))
    monkeypatch.setattr(pages, "choose", lambda _: PAGES)
    monkeypatch.setattr(converters, "convert", lambda key, *_: conversion(times[key]))
    alone = replace(setup, rows=["convert"])
    assert documents(replace(alone, entrants=["foveal", "vllm"]))[0].measured == "no peer finished"
    assert "Skipping docling, vLLM" in capsys.readouterr().out
    (setup.peers / "docling/bin").mkdir(parents=True)
    (setup.peers / "docling/bin/python").touch()
    assert documents(replace(alone, entrants=["transformers"]))[0].measured.startswith("1.50x")
    assert "| Pages a minute | 12 | 8 |" in (setup.out / "documents/results.md").read_text()
    assert json.loads((setup.out / "documents/2-pages/foveal.json").read_text())["seconds"] == 10


@pytest.mark.exhaustive
def test_memory_is_measured_through_foveal_convert(setup):
    few, many = measure_memory(replace(setup, folder=Checkpoint.find(MODEL).folder, memory_pages=10))
    assert (few.pages, many.pages) == (1, 10)
    assert 0 < many.client < many.total / 2
