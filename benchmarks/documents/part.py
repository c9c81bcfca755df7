"""Runs the chosen rows and converters. Each saves its figures, and the report has every one that has been saved."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.client import Failed
from benchmarks.documents import MODEL, converters, pages
from benchmarks.documents.converters import CONVERTERS, Conversion
from benchmarks.documents.memory import Peak, measure_memory
from benchmarks.documents.prediction import Decoding, time_decoding
from benchmarks.documents.report import report
from benchmarks.documents.targets import Figures, verdicts
from benchmarks.entrants import Setup
from benchmarks.report import heading
from benchmarks.results import Verdict
from foveal.checkpoint import Checkpoint


def documents(setup: Setup) -> list[Verdict]:
    setup = replace(setup, model=MODEL, folder=Checkpoint.find(MODEL).folder, out=setup.out / "documents")
    chosen = pages.choose(setup.pages)
    folder = setup.out / f"{setup.pages}-pages"  # Runs on other pages do not mix.
    folder.mkdir(parents=True, exist_ok=True)

    def save(path: Path, figures: Any) -> None:
        path.write_text(json.dumps(figures, default=asdict, indent=1))
        (setup.out / "results.md").write_text(report(heading(setup), _load(chosen, folder)))

    if "convert" in setup.rows:
        for package in (package for package, path in pages.MANUALS.items() if not path.exists()):
            print(f"Leaving out the manual that Debian's {package} installs.", flush=True)
        pdf = pages.join(chosen, folder / "pages.pdf")
        for key in (key for key in CONVERTERS if key in setup.entrants):
            if absent := converters.missing(key, setup):
                print(f"Skipping {CONVERTERS[key]}: there is no {absent}. See benchmarks/README.md.", flush=True)
                continue
            print(f"Converting {setup.pages} pages with {CONVERTERS[key]}", flush=True)
            conversion = converters.convert(key, pdf, setup)
            print(conversion.failure or f"{conversion.seconds:.0f} s, after {conversion.start_seconds:.0f} s to start")
            save(folder / f"{key}.json", conversion)
    failures = []
    for row, measure in (("prediction", time_decoding), ("memory", measure_memory)):
        if row in setup.rows:
            print(f"Measuring {row}", flush=True)
            (setup.out / f"{row}.json").unlink(missing_ok=True)
            try:
                save(setup.out / f"{row}.json", measure(setup))
            except Failed as error:
                failures.append(Verdict(f"Documents: {row}", "runs", str(error), False))
    figures = _load(chosen, folder)
    print(f"\n{report(heading(setup), figures)}")
    return [*verdicts(figures), *failures]


def _load(chosen: list[pages.Page], folder: Path) -> Figures:
    def saved(path: Path) -> Any:
        return json.loads(path.read_text()) if path.exists() else []

    return Figures(
        chosen,
        {key: Conversion(**fields) for key in CONVERTERS if (fields := saved(folder / f"{key}.json"))},
        [Decoding(**fields) for fields in saved(folder.with_name("prediction.json"))],
        [Peak(**fields) for fields in saved(folder.with_name("memory.json"))],
    )
