"""Has each entrant embed the same pictures of pages, all sent at once, and compares their rates and their vectors."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from benchmarks.client import HOST, Failed
from benchmarks.documents import pages
from benchmarks.entrants import STREAMS, Setup, fastest_dtype
from benchmarks.results import Results, Verdict
from benchmarks.search import TEXT
from benchmarks.server import serving
from benchmarks.workloads import inline
from foveal.media.pdf import Pdf, PdfReader

_LONGER_SIDE = 1540
_PEERS = {"transformers": "transformers, in batches", "vllm": "vLLM"}

Embedded = tuple[float, list[list[float]]]  # The seconds, and a vector for each page.


def search(setup: Setup, results: Results) -> list[Verdict]:
    paths = _draw(setup)
    found: dict[str, Embedded] = {}
    for key in (key for key in ("foveal", *_PEERS) if key in setup.entrants):
        if key == "vllm" and setup.entrant(key).missing:
            continue
        try:
            found[key] = _batched(paths, setup) if key == "transformers" else _served(key, paths, setup)
        except Failed as error:
            results.fail(f"search, {key}", ["pages"], str(error))
        else:
            results.add(f"search, {key}", {"pages": setup.pages / found[key][0]})
    return [_verdict(key, found) for key in _PEERS]


def _verdict(peer: str, found: dict[str, Embedded]) -> Verdict:
    subject = f"Search: pages a second, against {_PEERS[peer]}"
    if not found.keys() >= {"foveal", peer}:
        return Verdict(subject, "ahead", "one of them gave no figure", None)
    (ours, vectors), (theirs, other_vectors) = found["foveal"], found[peer]
    rates = f"{len(vectors) / ours:.3g} against {len(vectors) / theirs:.3g}"
    distance = np.abs(np.subtract(vectors, other_vectors)).max()
    return Verdict(subject, "ahead", f"{theirs / ours:.2f}x ({rates}); vectors within {distance:.1e}", ours < theirs)


def _draw(setup: Setup) -> list[Path]:
    """One more page than is timed. The first warms each entrant up."""
    paths = []
    with PdfReader() as reader:
        pdf = Pdf(pages.join(pages.choose(setup.pages + 1), setup.out / "search.pdf"))
        for number, size in enumerate(reader.sizes(pdf), 1):
            paths.append(setup.out / f"search-{number}.png")
            reader.draw(pdf, number, size.fit(_LONGER_SIDE)).save(paths[-1])
    return paths


def _batched(paths: list[Path], setup: Setup) -> Embedded:
    output, log = setup.out / "search-transformers.json", setup.out / "search-transformers.log"
    words = [sys.executable, "-m", "benchmarks.search.batched", setup.folder, fastest_dtype(), output, *paths]
    with log.open("w") as file:
        if subprocess.run([*map(str, words)], stdout=file, stderr=file, check=False).returncode:
            raise Failed(f"see {log}")
    seconds, vectors = json.loads(output.read_text())
    return seconds, vectors


def _served(key: str, paths: list[Path], setup: Setup) -> Embedded:
    entrant = setup.entrant(key)
    entrant = replace(entrant, command=[*entrant.command, "--runner", "pooling", "--convert", "embed"])
    first, *pictures = (inline(Image.open(path), "png")["url"] for path in paths)
    with serving(entrant, setup) as server, ThreadPoolExecutor(STREAMS) as threads:
        server.resume()
        url = f"http://{HOST}:{server.client.port}/v1/embeddings"
        embed = partial(_embed, url, server.client.model, setup.page_limit * setup.pages)
        embed(first)
        start = time.perf_counter()
        vectors = list(threads.map(embed, pictures))
        return time.perf_counter() - start, vectors


def _embed(url: str, model: str, limit: float, picture: str) -> list[float]:
    content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": TEXT}]
    body = {"model": model, "messages": [{"role": "user", "content": content}], "add_generation_prompt": False}
    try:
        reply = httpx.post(url, json=body, timeout=limit, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        raise Failed(str(error)[:80]) from None
    return list(reply.json()["data"][0]["embedding"])
