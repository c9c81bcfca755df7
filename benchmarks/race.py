"""Times Foveal against other servers. A shared machine's speed drifts, so they alternate at every workload."""

import json
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

from benchmarks import weight_sizes
from benchmarks.client import Failed
from benchmarks.entrants import GGUF_TYPES, NAMES, Entrant, Setup, gguf_files
from benchmarks.results import Results, Verdict
from benchmarks.server import Server, serving
from benchmarks.targets import ROWS, race_verdicts
from benchmarks.work import Work
from benchmarks.workloads import WORKLOADS, Workload

RESTART = "restart"  # A workload that starts a server of its own.
_MAIN = "main"


def race(setup: Setup, work: Work | None, results: Results) -> list[Verdict]:
    from benchmarks.limits import Limits  # It loads torch, which nothing else in this process needs.

    limits = Limits(work.tower.shapes) if work else None
    workloads = [name for name in setup.workloads if name != "image" or "photo" not in setup.workloads]
    with ExitStack() as stack:
        started = {
            key: servers for key in setup.entrants if (servers := _start(setup.entrant(key), setup, results, stack))
        }
        for number in range(setup.rounds):
            print(f"Round {number + 1} of {setup.rounds}", flush=True)
            for name in workloads:
                if limits:
                    results.add("limits", limits.measure())
                for key, servers in [*started.items()][:: -1 if number % 2 else 1]:
                    entrant = servers[_MAIN].entrant
                    if number >= entrant.most_rounds or not (chosen := entrant.instead.get(name, name)):
                        continue
                    if chosen == RESTART:
                        _time_restart(entrant, setup, results)
                    else:
                        _time(key, servers.get(chosen, servers[_MAIN]), WORKLOADS[chosen], results)
        for key, servers in started.items():
            results.add(key, _memory(servers[_MAIN]))
    for key in started:
        if sizes := _quantized_sizes(key, setup):
            results.add(key, sizes)
    return race_verdicts(results, work)


def _start(entrant: Entrant, setup: Setup, results: Results, stack: ExitStack) -> dict[str, Server]:
    """Start an entrant's main server, and one more for each workload that has flags of its own."""
    if entrant.missing:
        print(f"Skipping {NAMES[entrant.key]}: there is no {entrant.missing}. See benchmarks/README.md.", flush=True)
        return {}
    print(f"Starting {NAMES[entrant.key]}", flush=True)
    own = [name for name in entrant.flags_for if name in setup.workloads and name != RESTART]
    kinds = {_MAIN: entrant} | {name: _for_workload(entrant, name) for name in own}
    try:
        servers = {name: stack.enter_context(serving(kind, setup)) for name, kind in kinds.items()}
    except Failed as error:
        results.fail(entrant.key, ["ready", *(row.figure for row in ROWS)], str(error))
        return {}
    results.add(entrant.key, {"ready": servers[_MAIN].ready_seconds})
    return servers


def _for_workload(entrant: Entrant, name: str) -> Entrant:
    return replace(entrant, key=f"{entrant.key}-{name}", command=[*entrant.command, *entrant.flags_for.get(name, ())])


def _time_restart(entrant: Entrant, setup: Setup, results: Results) -> None:
    """The entrant has started before, so its files are in the page cache, and what it keeps on disk is there."""
    try:
        with serving(_for_workload(entrant, RESTART), setup) as server:
            ready = server.ready_seconds
            results.add(entrant.key, {"ready_again": ready, "first_answer": ready + server.time_first_token()})
    except Failed as error:
        results.fail(entrant.key, ["ready_again", "first_answer"], str(error))


def _memory(server: Server) -> dict[str, float]:
    figures = {"memory": server.take_peak_memory(), "resident": server.resident_memory()}
    kv_cache = server.filled_kv_cache()
    return figures if kv_cache is None else figures | {"kv_cache": kv_cache}


def _quantized_sizes(key: str, setup: Setup) -> dict[str, float]:
    """A quantized entrant's weights in GB: all of them, and the decoder's matrices, which a step reads."""
    match key:
        case "foveal-int8" | "foveal-int4":
            command = setup.entrant(key).command
            arguments = [sys.executable, "-m", weight_sizes.__name__, *command[command.index("serve") :]]
            counted = subprocess.run(arguments, stdout=subprocess.PIPE, check=False)
            if counted.returncode:  # Its error has been printed, and the run's other figures are worth keeping.
                return {}
            parts = json.loads(counted.stdout)
            total, matrices = sum(part["bytes"] for part in parts.values()), parts["matrices"]["bytes"]
        case "llama-q8" | "llama-q4":
            sizes = weight_sizes.of_gguf(*gguf_files(setup.peers, setup.model, GGUF_TYPES[key]))
            total, matrices = (sizes.decoder + sizes.tower).bytes, sizes.matrices.bytes
        case "openvino-int4":
            files = {file.stem: file.stat().st_size for file in setup.openvino_folder("int4").glob("*_model.bin")}
            total, matrices = sum(files.values()), files["openvino_language_model"]
        case _:
            return {}
    return {"weights": total / 1e9, "step_weights": matrices / 1e9}


def _time(key: str, server: Server, workload: Workload, results: Results) -> None:
    if results.failure(key, workload.figures[0]):  # Another try would most likely cost the whole limit again.
        return
    try:
        results.add(key, server.run(workload.run))
    except Failed as error:
        first, *rest = workload.figures
        results.fail(key, [first], str(error))
        if rest:
            results.fail(key, rest, f"not timed ({error})")
