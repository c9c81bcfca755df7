"""The table. A row is judged by its worst case."""

from benchmarks.gpu.rows import ROWS, Figure, Row

Outcomes = dict[Row, list[tuple[str, Figure | str]]]  # For each model, its figures or why it has none.


def passes(row: Row, outcomes: Outcomes) -> bool:
    found = [outcome for _, outcome in outcomes[row]]
    return bool(found) and all(isinstance(each, Figure) and each.share >= row.target for each in found)


def cells(row: Row, model: str, outcome: Figure | str) -> list[str]:
    """The case, the limit and the result."""
    if isinstance(outcome, str):
        return [model, "", f"failed: {outcome}"]
    limit, result = (f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in (outcome.limit, outcome.result))
    case = ", ".join(filter(None, (outcome.model or model, outcome.case)))
    return [case, f"{limit} {row.unit}", f"{result} {row.unit}, {outcome.share:.3f}x"]


def table(device: str, outcomes: Outcomes) -> str:
    lines = [[f"On {device}", "Worst case", "Measured limit", "Result", "Target", "Verdict"], ["---"] * 6]
    for row in ROWS:
        target = f"{row.target:g}x {row.limit}"
        if row.missing:
            lines.append([row.label, "", "", f"needs {', '.join(row.missing)}: install Foveal", target, "skipped"])
            continue
        worst = min(outcomes[row], key=lambda pair: pair[1].share if isinstance(pair[1], Figure) else -1)
        verdict = "pass" if passes(row, outcomes) else "miss"
        lines.append([row.label, *cells(row, *worst), target, verdict])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
