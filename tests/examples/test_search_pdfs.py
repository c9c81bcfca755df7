import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest

import foveal
from support.images import noise
from support.pdfs import damaged, pdf
from support.retrievers import tiny_retriever

EXAMPLES = Path(__file__).parents[2] / "examples"
PAGES = [noise(64, 64, seed) for seed in range(3)]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(foveal, "LLM", partial(foveal.LLM, dtype="float32", pdf_page_pixels=128))

    def run(model, *arguments):
        folder = tiny_retriever(model, tmp_path / "model").folder
        monkeypatch.setattr(sys, "argv", ["search_pdfs.py", "--model", str(folder), *map(str, arguments)])
        llm = runpy.run_path(str(EXAMPLES / "search_pdfs.py"), run_name="__main__")["llm"]
        printed = capsys.readouterr()
        return llm, re.findall(r"(\S+)  '(.+)', page (\d+)", printed.out), printed.err

    return run


@pytest.mark.parametrize("model", ["qwen3-vl-embedding", "colsmol"])
def test_the_pages_that_score_highest_are_printed_and_bad_files_are_skipped(run, tmp_path, model):
    (folder := tmp_path / "pdfs/more").mkdir(parents=True)
    (folder.parent / "a.pdf").write_bytes(pdf(*PAGES[:2]))
    (folder / "B.PDF").write_bytes(pdf(PAGES[2]))
    (folder / "broken.pdf").write_bytes(damaged())
    (folder / "locked.pdf").write_bytes(pdf("Secret", password="word"))
    llm, found, errors = run(model, folder.parent, "Which?", "--top", 2)
    with llm:
        results = llm.score("Which?", [{"multi_modal_data": {"image": pdf(page)}} for page in PAGES])
    places = [("a.pdf", "1"), ("a.pdf", "2"), ("more/B.PDF", "1")]
    best = sorted(zip([each.outputs.score for each in results], places, strict=True), reverse=True)[:2]
    assert [(name, number) for _, name, number in found] == [place for _, place in best]
    assert [float(score) for score, *_ in found] == pytest.approx([score for score, _ in best], abs=2e-4)
    assert re.findall(r"Skipped '(.+?)'", errors) == ["more/broken.pdf", "more/locked.pdf"]


def test_without_a_folder_it_searches_its_own_samples(run):
    llm, found, _ = run("qwen3-vl-embedding")
    llm.close()
    assert sorted(each[1:] for each in found) == [("invoice.pdf", "1"), ("manual.pdf", "1"), ("manual.pdf", "2")]
