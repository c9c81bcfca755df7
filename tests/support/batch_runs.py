"""Runs `foveal batch` in a temporary folder, and reads what it wrote."""

import csv
import json
from collections import Counter

import pytest

from support.images import noise


def completion(text, reason="stop"):
    """A scripted server's reply."""
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
    return 200, {"model": "scripted", "choices": [choice]}


def csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def request(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body or {"prompt": name}})


class Batch:
    def __init__(self, foveal, folder):
        self.foveal, self.input, self.output = foveal, folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines):
        self.input.write_text("".join(line + "\n" for line in lines), "utf-8", "surrogateescape")

    def fill(self, count):
        self.write(*map(request, names := list(map(str, range(count)))))
        return Counter(names)

    def run(self, server, *flags):
        return self.foveal("batch", self.input, "-o", self.output, "--url", server.url, *flags)

    @property
    def lines(self):
        return list(map(json.loads, self.output.read_bytes().splitlines()))

    @property
    def answers(self):
        return {line["custom_id"]: line["response"]["body"] for line in self.lines if not line["error"]}

    @property
    def errors(self):
        return [(line["custom_id"], line["error"]["message"]) for line in self.lines if line["error"]]

    @property
    def names(self):
        return Counter(line["custom_id"] for line in self.lines)


@pytest.fixture
def batch(foveal, tmp_path):
    return Batch(foveal, tmp_path)


@pytest.fixture
def folder(batch, tmp_path):
    batch.input = tmp_path / "folder"
    (batch.input / "inner").mkdir(parents=True)
    noise(40, 30).save(batch.input / "a.png")
    noise(40, 30, 1).save(batch.input / "inner/no suffix", "PNG")
    return batch.input
