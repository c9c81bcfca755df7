"""Outputs of release 0.1.0 (37c3a40) still resume.

That release wrote 0.1.0/batch/*.out.jsonl against SmolVLM-256M, and was killed half way through each.
They stand for files that users have, so they must never be written again.
"""

import json
from pathlib import Path
from shutil import copytree

import pytest

from support.batch_runs import completion, csv_rows
from support.images import noise

RELEASED = Path(__file__).with_name("0.1.0") / "batch"
QUESTION = "--prompt", "What colour?", "--detail", "low", "--max-tokens", 8, "--system", "Be brief."


@pytest.mark.parametrize(
    ("source", "flags", "done", "left"),
    [
        (
            "requests.jsonl",
            (),
            ["plain", "warm", None, "refused", 5],
            {"late": 0, "late-warm": 0.7, "late-text": 0, "last": 0},
        ),
        ("folder", QUESTION, ["a.png", "b.tiff#page=1"], {"b.tiff#page=2": 0, "inner/c.png": 0}),
    ],
)
def test_a_released_output_resumes_with_nothing_lost_or_answered_twice(
    foveal, scripted, tmp_path, source, flags, done, left
):
    """`left` has the temperature that each remaining item is sent with."""
    source = copytree(RELEASED, tmp_path / "copy") / source
    output = source.with_suffix(".out.jsonl")
    before = output.read_bytes()
    scripted.model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    for _ in range(2):
        assert foveal("batch", source, "-o", output, "--url", scripted.url, "--concurrency", 1, *flags).failure is None
        assert output.read_bytes().startswith(before)
        lines = list(map(json.loads, output.read_bytes().splitlines()))
        assert [line["custom_id"] for line in lines] == [*done, *left]
        assert [body["temperature"] for body in scripted.bodies] == list(left.values())


@pytest.fixture
def copy(scripted, tmp_path):
    scripted.model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    return copytree(RELEASED, tmp_path / "copy")


def test_a_released_outputs_cut_answers_can_be_redone(foveal, scripted, copy):
    output = copy / "requests.out.jsonl"
    command = "batch", copy / "requests.jsonl", "-o", output, "--url", scripted.url, "--table", copy / "table.csv"
    foveal(*command)
    before = {line["custom_id"]: line for line in map(json.loads, output.read_bytes().splitlines())}
    statuses = [row["status"] for row in csv_rows(copy / "table.csv")]
    assert statuses == ["cut", "cut", "failed", "failed", "cut", "ok", "ok", "ok", "ok"]
    scripted.answer = lambda _: completion("Whole.")
    larger = "--fields", '{"max_tokens": 99}'
    for flags in ((*larger, "--redo"), (), larger):
        assert foveal(*command, *flags).failure is None
        assert [body["max_tokens"] for body in scripted.bodies[4:]] == [99] * 4
    after = list(map(json.loads, output.read_bytes().splitlines()))
    assert sorted(line["id"] for line in after) == sorted(line["id"] for line in before.values())
    assert [line["response"] for line in after if line["custom_id"] == "last"] == [before["last"]["response"]]


@pytest.mark.parametrize("gone", [["a.png"], ["a.png", "b.tiff"]])
def test_a_released_outputs_folder_can_be_an_inbox(foveal, scripted, copy, gone):
    """Once all its files have left, such an output cannot show that the prompt is the same, and says so."""
    output = copy / "folder.out.jsonl"
    command = "batch", copy / "folder", "-o", output, "--url", scripted.url, "--table", copy / "table.csv", *QUESTION
    before = output.read_bytes()
    assert "another --output" in foveal(*command, "--prompt", "What shape?").failure
    for name in gone:
        (copy / "folder" / name).unlink()
    noise(8, 8).save(copy / "folder/new.png")
    done = foveal(*command)
    assert (done.failure, "if the prompt has changed" in done.err) == (None, len(gone) == 2)
    assert output.read_bytes().startswith(before)
    rows = {row["custom_id"]: row for row in csv_rows(copy / "table.csv")}
    assert (rows["a.png"]["answer"], rows["a.png"]["input"], rows["new.png"]["status"]) == ("Red.", "left", "ok")
    assert "another prompt" in foveal(*command, "--prompt", "What shape?").failure
