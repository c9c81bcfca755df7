"""Time Foveal against its peers and against itself. Flags that are not listed here go to `foveal serve`."""

import argparse
import json
import signal
import subprocess
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.client import Failed
from benchmarks.documents import ROWS
from benchmarks.entrants import NAMES, Setup, default_peers
from benchmarks.live.part import live
from benchmarks.race import RESTART, race
from benchmarks.random_models import MODELS
from benchmarks.report import heading, report
from benchmarks.results import Results, Verdict
from benchmarks.scaling import scaling
from benchmarks.speculation import speculation
from benchmarks.split import split
from benchmarks.video import FRAMES, time_sampling
from benchmarks.work import Work, work_of
from benchmarks.workloads import SIZE, WORKLOADS
from foveal.checkpoint import Checkpoint, import_transformers_without_torch
from foveal.cli import parse_arguments
from foveal.settings import values


def _video(setup: Setup, work: Work | None, results: Results) -> list[Verdict]:
    timed = time_sampling(2 * setup.rounds)
    for sampled, sought in zip(timed.foveal, timed.seeks, strict=True):
        results.add("video", {"sampled": sampled, "sought": sought})
    subject = f"{FRAMES} frames of a 10-minute video against {FRAMES} seeks"
    return [Verdict(subject, "at most 2x the time", f"{timed.ratio:.2f}x", timed.ratio <= 2)]


def _quality(setup: Setup, work: Work | None, results: Results) -> list[Verdict]:
    from benchmarks import quality  # It loads torch.

    return quality.verdicts(quality.measure(setup.model, quality.KINDS, quality.prompts_of(), setup.peers, setup.out))


def _documents(setup: Setup, work: Work | None, results: Results) -> list[Verdict]:
    from benchmarks.documents.part import documents  # No other part needs its PDF libraries.

    return documents(setup)


def _search(setup: Setup, work: Work | None, results: Results) -> list[Verdict]:
    from benchmarks.search.part import search  # It needs the PDF libraries too.

    return search(setup, results)


def _live(setup: Setup, work: Work | None, results: Results) -> list[Verdict]:
    return live(setup, results)


# Each part of the benchmark starts the servers that it needs, adds its raw figures to the results, and judges them.
PARTS: dict[str, Callable[[Setup, Work | None, Results], list[Verdict]]] = {
    "race": race,
    "split": split,
    "scaling": scaling,
    "speculation": speculation,
    "quality": _quality,
    "video": _video,
    "documents": _documents,
    "search": _search,
    "live": _live,
}


def _parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__, allow_abbrev=False)

    def add_list(flag: str, names: Collection[str], default: str = "all") -> None:
        def parse(text: str) -> list[str]:
            return list(names) if text == "all" else [values.one_of(*names)(name) for name in text.split(",")]

        summary = f"all, or some of {','.join(names)} (default: {default})"
        parser.add_argument(flag, type=parse, default=default, metavar="A,B", help=summary)

    peers = default_peers()
    parser.add_argument("model", metavar="MODEL", help=f"a Hugging Face id, a folder, or one of {', '.join(MODELS)}")
    add_list("--parts", PARTS, "race")
    add_list("--entrants", NAMES)
    add_list("--workloads", [*WORKLOADS, RESTART])
    parser.add_argument("--rounds", type=values.within(int, 1), default=3, help="times through (default: 3)")
    parser.add_argument("--limit", type=values.within(float, 1), default=60, help="seconds a request (default: 60)")
    parser.add_argument("--peers", type=Path, default=peers, help="the peers' folder (default: %(default)s)")
    parser.add_argument("--out", type=Path, default="build/bench", help="the results' folder (default: %(default)s)")
    add_list("--rows", ROWS)
    for flag, least, default, summary in (
        ("--pages", 1, 20, "pages that each entrant converts or embeds"),
        ("--memory-pages", 10, 500, "pages whose memory is compared with that of a tenth as many"),
        ("--page-limit", 1, 240, "a converter's seconds a page"),
        ("--frames", 0, 2000, "frames in the long live session, which 0 leaves out"),
    ):
        parser.add_argument(
            flag, type=values.within(int, least), default=default, help=f"{summary} (default: {default})"
        )
    return parser.parse_known_args()


def _find(model: str, peers: Path) -> Checkpoint:
    """A random model is written to the peers' folder on its first use, by a process that may load torch."""
    if model not in MODELS:
        return Checkpoint.find(model)
    folder = peers / model
    if not (folder / "config.json").exists():
        print(f"Writing {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "benchmarks.random_models", model, peers], check=True)
    return Checkpoint.find(str(folder))


def main() -> None:
    given, flags = _parse()
    parse_arguments(["serve", given.model, *flags])  # A wrong flag fails now, and not in a server's log.
    # Clean up on these signals too, or suspended servers would be left behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    import_transformers_without_torch()
    checkpoint = _find(given.model, given.peers)
    options = {name: value for name, value in vars(given).items() if name != "parts"}
    work, results, verdicts = work_of(checkpoint, SIZE), Results(), list[Verdict]()
    setup = Setup(folder=checkpoint.folder, flags=flags, token_bytes=work.token_bytes if work else 0, **options)
    setup.out.mkdir(parents=True, exist_ok=True)

    for name in given.parts:
        try:
            verdicts += PARTS[name](setup, work, results)
        except Failed as error:
            verdicts.append(Verdict(name, "runs", str(error), False))
        # Save after each part, so that an interrupted run keeps the parts that it finished.
        raw = {"samples": results.samples, "failures": results.failures, "verdicts": [asdict(v) for v in verdicts]}
        (setup.out / "results.json").write_text(json.dumps({"run": heading(setup), **raw}, indent=1))
        (setup.out / "results.md").write_text(report(setup, work, results, verdicts))
        draw(results, heading(setup), setup.out / "results.svg")
    print(f"\n{report(setup, work, results, verdicts)}\nThe results and the servers' logs are in {setup.out}.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
