"""Times explanations.

python tools/explain_speed.py artifact FILE.nxq [FLAGS]    the whole command, at best of 5
python tools/explain_speed.py page                         a page of 10,000 nodes, in Chromium
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_REPEATS = 5
# Until the frame after the change has been painted.
_TIMED = """async (action) => {
    const start = performance.now();
    new Function(action)();
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""
_ACTIONS = {
    "choose a node": "choose(9000)",
    "search": "search.value = 'linear'; search.dispatchEvent(new Event('input'))",
    "show a blocker": "document.querySelector('.blocker').click()",
}


def explain(*arguments: str) -> None:
    command = [sys.executable, "-m", "npucc", "explain-coloring", *arguments]
    subprocess.run(command, check=True, capture_output=True)


def seconds(action: Callable[[], object]) -> tuple[float, float]:
    """Of the children's CPU, and of the wall clock."""
    cpu, wall = sum(os.times()[2:4]), time.perf_counter()
    action()
    return sum(os.times()[2:4]) - cpu, time.perf_counter() - wall


def time_command(arguments: list[str]) -> None:
    runs = [seconds(lambda: explain(*arguments)) for _ in range(_REPEATS)]
    cpu, wall = map(min, zip(*runs, strict=True))
    print(f"{cpu:.2f} s of CPU, {wall:.2f} s in all")


def time_page(folder: Path) -> None:
    import torch
    from playwright.sync_api import sync_playwright
    from torch import nn

    import npucc

    def block() -> nn.Module:
        layers = (each for _ in range(9) for each in (nn.Linear(8, 8), nn.Tanh()))
        return nn.Sequential(*layers, nn.Softshrink(), nn.ReLU())

    model = nn.Sequential(*(block() for _ in range(500))).eval()
    artifact = npucc.compile(model, (torch.ones(8, 8),), quant="none", allocator="greedy")
    artifact.save(folder / "m.nxq")
    explain(str(folder / "m.nxq"), "--html", str(html := folder / "page.html"))
    print(f"{artifact.report.summary.nodes:,} nodes, {html.stat().st_size / 1e6:.1f} MB")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(bypass_csp=True)
        print(f"open: {seconds(lambda: page.goto(html.as_uri()))[1]:.2f} s")
        for name, action in _ACTIONS.items():
            print(f"{name}: {page.evaluate(_TIMED, action):.0f} ms")


if __name__ == "__main__":
    if sys.argv[1:2] == ["artifact"]:
        time_command(sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            time_page(Path(scratch))
