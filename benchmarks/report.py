"""A run's tables, in Markdown."""

import os
from statistics import median

from benchmarks.entrants import NAMES, Setup, cpu_fact
from benchmarks.results import Results, Verdict
from benchmarks.targets import RESTART_ROWS, ROWS, Row, flop_floor, shares, step_bytes
from benchmarks.work import Work

_FACTS = (
    Row("ready", "Ready", "s"),
    *RESTART_ROWS,
    Row("memory", "Peak memory of all its processes", "GB"),
    Row("resident", "Memory at the end, with shared pages once", "GB"),
    Row("kv_cache", "KV cache in that", "GB"),
    Row("weights", "Quantized weights", "GB"),
    Row("image_tokens", "Prompt with the image", "tokens"),
    Row("text_tokens", "Prompt of a stream", "tokens"),
    Row("long_tokens", "Long prompt", "tokens"),
)
_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16")


def heading(setup: Setup) -> str:
    features = ", ".join(feature for feature in _FEATURES if feature in cpu_fact("flags").split())
    cpu = f"{len(os.sched_getaffinity(0))} CPUs of {cpu_fact('model name') or os.uname().machine}"
    return f"{setup.model} on {cpu}" + (f" ({features})" if features else "")


def entered(results: Results) -> list[str]:
    return [key for key in NAMES if results.of(key, "ready") or results.failure(key, "ready")]


def cell(results: Results, who: str, figure: str) -> str:
    """The median, the range, and why a round failed."""
    words = []
    if values := results.of(who, figure):
        words.append(number(median(values)))
        if min(values) < max(values):
            words.append(f"({number(min(values))} to {number(max(values))})")
    if reason := results.failure(who, figure):
        words.append(f"*{reason}*")
    return " ".join(words)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def report(setup: Setup, work: Work | None, results: Results, verdicts: list[Verdict]) -> str:
    sections = [f"{heading(setup)}. Rounds: {setup.rounds}. A cell holds the median, and then the range."]
    if keys := entered(results):
        rows = [[f"{row.label} ({row.unit})", *(cell(results, k, row.figure) for k in keys)] for row in ROWS + _FACTS]
        sections.append(table(["", *(NAMES[key] for key in keys)], [row for row in rows if any(row[1:])]))
        sections.append("\n".join(f"- {NAMES[key]}: {setup.entrant(key).note}" for key in keys))
    if work and results.of("limits", "gemm"):
        sections += _limits(results, work)
    return "\n\n".join([*sections, verdict_table(verdicts)]) + "\n"


def verdict_table(verdicts: list[Verdict]) -> str:
    words = {True: "met", False: "**missed**", None: "not judged"}
    rows = [[verdict.subject, verdict.target, verdict.measured, words[verdict.met]] for verdict in verdicts]
    return table(["", "Target", "Measured", "Result"], rows)


def _limits(results: Results, work: Work) -> list[str]:
    """The machine's limits, and how near each entrant comes to them."""
    labels = {"gemm": "GEMM (GFLOP/s)", "int8_gemm": "8-bit GEMM (GOP/s)", "memory": "Memory read (GB/s)"}
    limits = table(["Limit", "Measured"], [[label, cell(results, "limits", name)] for name, label in labels.items()])
    tiles = f"{work.tiles} tiles" if work.tiles > 1 else "1 tile"
    image = f"A new image is {tiles} of {work.tower.tile_flops / 1e9:.0f} GFLOP, and prefill."
    rows = []
    for key in entered(results):
        floor, size, reached = (
            flop_floor(results, work, key),
            step_bytes(results, work, key),
            shares(results, work, key),
        )
        new_image, stream = (f"{reached[name]:.0%}" if name in reached else "" for name in ("new_image", "one_stream"))
        rows.append([NAMES[key], number(floor) if floor else "", new_image, number(size / 1e6) if size else "", stream])
    head = ["", "FLOP floor (s)", "Share of the GEMM limit", "A step's weights (MB)", "Share of the memory limit"]
    return [limits, image, table(head, rows)]


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(text.replace("|", "/") for text in row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
