"""Times questions about a session's frames, against chat on each peer, and then keeps one session running."""

import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

import uvloop
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from benchmarks.client import HOST, Failed, Reply
from benchmarks.entrants import NAMES, Setup
from benchmarks.live import MODEL
from benchmarks.live.session import Session, new_frame
from benchmarks.results import Results, Verdict
from benchmarks.server import Server, serving
from foveal.checkpoint import Checkpoint

_HELD = 32  # Frames that a question is about.
_QUESTIONS_A_ROUND = 5
# With flags for as few tiles as each can make. llama.cpp always adds an overview, so it makes two.
_PEERS = {"llama": ["--image-max-tokens", "64"], "vllm": ["--mm-processor-kwargs", '{"do_image_splitting": false}']}
_SLOWDOWN, _LEAD, _SHARE, _GROWTH = 2, 10, 0.7, 0.1


def live(setup: Setup, results: Results) -> list[Verdict]:
    setup = replace(setup, model=MODEL, folder=Checkpoint.find(MODEL).folder)
    frames = [new_frame() for _ in range(_HELD)]
    with serving(setup.foveal("live"), setup) as server, _session(server) as session:
        list(session.prefilled(iter(frames)))
        for _ in range(setup.rounds * _QUESTIONS_A_ROUND):
            text = uvloop.run(server.client.ask(_new_question(), tokens=4)).first_token
            results.add("live", {"text": text, "question": session.first_token(_new_question())})
    for key in (key for key in _PEERS if key in setup.entrants and not setup.entrant(key).missing):
        try:
            results.add("live", _time_peer(key, frames, setup))
        except Failed as error:
            results.fail("live", [key], str(error))
    return [*_first_token(results), *(_steady(setup, results) if setup.frames else ())]


def _new_question() -> str:
    """Its first token is new, so that no cache has any of it."""
    return f"{random.randrange(100, 1000)}: what is on the table?"


@contextmanager
def _session(server: Server) -> Iterator[Session]:
    server.resume()
    try:
        with connect(f"ws://{HOST}:{server.client.port}/v1/realtime", proxy=None, compression=None) as socket:
            yield Session(socket, server.client.limit)
    except (OSError, WebSocketException) as error:
        raise Failed(f"the session broke ({error!r})") from None


def _time_peer(key: str, frames: list[str], setup: Setup) -> dict[str, float]:
    """The first token on frames that an earlier question has cached, and once the oldest gives way to a new one."""
    entrant = setup.entrant(key)
    entrant = replace(entrant, command=[*entrant.command, *_PEERS[key]])
    with serving(entrant, replace(setup, limit=setup.limit * _HELD)) as server:
        server.resume()

        def ask(urls: list[str]) -> Reply:
            parts = [{"url": url} for url in urls]
            return uvloop.run(server.client.ask(*parts, _new_question(), tokens=4))

        first, *again = (ask(frames) for _ in range(1 + setup.rounds * _QUESTIONS_A_ROUND))
        moved = ask([*frames[1:], new_frame()])
    return {
        key: median(reply.first_token for reply in again),
        f"{key}, one frame later": moved.first_token,
        f"{key}, prompt tokens": first.prompt_tokens,
    }


def _first_token(results: Results) -> Iterator[Verdict]:
    text, ours = (median(results.of("live", name)) for name in ("text", "question"))
    subject = f"Live: first token of a question about {_HELD} frames"
    measured = f"{ours / text:.2f}x ({ours:.3f} s against {text:.3f})"
    yield Verdict(subject, f"within {_SLOWDOWN}x a short text's", measured, ours <= _SLOWDOWN * text)
    target = f"{_LEAD}x sooner than the best peer"
    if peers := {key: seconds for key in _PEERS if (seconds := results.median("live", key))}:
        best = min(peers, key=peers.__getitem__)
        untimed = "".join(f"; without {NAMES[key]}" for key in _PEERS if key not in peers)
        lead = peers[best] / ours
        met = None if untimed and lead >= _LEAD else lead >= _LEAD
        yield Verdict(subject, target, f"{lead:.1f}x {NAMES[best]}{untimed}", met)
    else:
        yield Verdict(subject, target, "no peer finished", None)


def _tower_rate(setup: Setup) -> float:
    command = [sys.executable, "-m", "benchmarks.live.tower", str(setup.folder), *setup.flags]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _steady(setup: Setup, results: Results) -> Iterator[Verdict]:
    """The rate is taken between two truncations, so that it covers whole cycles of filling and dropping."""
    truncations: list[tuple[int, float]] = []  # The frames so far, and the time.
    memory, dropped = [], 0
    frames = [new_frame() for _ in range(setup.frames)]  # Made beforehand, since that would take the server's cores.
    before = _tower_rate(setup)
    with serving(setup.foveal("live-steady"), setup) as server, _session(server) as session:
        for count, _ in enumerate(session.prefilled(iter(frames)), 1):
            if session.truncated > dropped:
                dropped = session.truncated
                truncations.append((count, time.perf_counter()))
            if count in (max(setup.frames // 10, 1), setup.frames):
                memory.append(server.resident_memory())
    tower = (before + _tower_rate(setup)) / 2  # A shared machine's speed drifts.
    results.add("live", {"tower": tower, "early GB": memory[0], "late GB": memory[-1]})
    measured, met = "under two truncations", None
    if len(truncations) > 1:
        (first, start), *_, (last, end) = truncations
        rate = (last - first) / (end - start)
        measured = f"{rate / tower:.0%} ({rate:.3g} of {tower:.3g}), over {len(truncations) - 1} truncations"
        met = rate >= _SHARE * tower
    yield Verdict("Live: steady frames a second", f"{_SHARE:.0%} of the tower's", measured, met)
    growth = memory[-1] / memory[0] - 1
    subject = f"Live: memory after {setup.frames} frames, against {setup.frames // 10}"
    yield Verdict(subject, f"within {_GROWTH:.0%}", f"{growth:+.1%}, to {memory[-1]:.2f} GB", growth <= _GROWTH)
