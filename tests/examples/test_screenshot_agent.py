import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/screenshot_agent.py"


def test_dropping_screenshots_in_groups_prefills_far_less(tiny_stack):
    run = runpy.run_path(str(EXAMPLE))["run"]
    single, grouped = ([new for _, new in run(tiny_stack.client, 6, group, f"agent {group}")] for group in (1, 5))
    assert min(single[3:]) > 2 * max(grouped[3:])
