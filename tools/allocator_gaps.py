"""The allocator's proven gap, its gain over greedy, and the memory plan's excess, on real models.

    python tools/allocator_gaps.py [--cases FOLDER] [--only TEXT] [SOURCE...]

FOLDER holds families.py and edges.py, whose functions return a model and its inputs.
A SOURCE is anything that `npucc compile` takes. All runs are dry, and all times estimates.
"""

from __future__ import annotations

import argparse
import runpy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import networks
import npucc
from npucc.core.report import Report
from npucc.util.units import duration

Case = tuple[str, Callable[[], Report]]


def _dry_run(build: Callable[[], Any], device: str = "meta", **options: Any) -> Report:
    with torch.device(device):
        model, inputs = build()
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    return npucc.compile(model.eval(), args, kwargs, dry_run=True, **options).report


def _source(source: str) -> Report:
    return npucc.compile(source, dry_run=True).report


def _cases(folder: Path | None, sources: list[str], scratch: Path) -> Iterator[Case]:
    def cut_to(gib: float) -> Path:
        path = scratch / f"aries-{gib}.toml"
        path.write_text(f'extends = "aries-rb"\nnpu.memory_gib = {gib}\n')
        return path

    yield "ResNet-50", partial(_dry_run, networks.resnet_50)
    yield "ViT-base", partial(_dry_run, networks.vit_base)
    yield "BERT-base", partial(_dry_run, networks.bert_base)
    yield from ((source, partial(_source, source)) for source in sources)
    for tokens in (1, 16, 32, 64, 128, 512):
        llama = partial(networks.llama, 80, 8192, 28672, 64, tokens)
        yield f"Llama 70B, 4 chips, length {tokens}", partial(_dry_run, llama, chips=4)
    llama = partial(networks.llama, 80, 8192, 28672, 64, 128)
    yield "Llama 70B, 4 chips, length 128, w4a16", partial(_dry_run, llama, chips=4, quant="w4a16")
    if folder is None:
        return
    families, edges = (runpy.run_path(str(folder / name)) for name in ("families.py", "edges.py"))
    olmocr = partial(_dry_run, families["olmocr2_7b_full"])
    yield "olmOCR-2-7B", olmocr
    yield "olmOCR-2-7B, --max-segments 1", partial(olmocr, max_segments=1)
    yield "olmOCR-2-7B, 4 GiB", partial(olmocr, target=cut_to(4))
    yield "olmOCR-2-7B, 2 chips of 4 GiB", partial(olmocr, target=cut_to(4), chips=2)
    for build in (
        *families["TINY"],
        *edges["EXACT"],
        *edges["QUANTIZED"],
        *edges["RIGHT_OR_REFUSED"],
    ):
        yield build.__name__, partial(_dry_run, build, "cpu")


def _row(name: str, report: Report) -> str:
    summary = report.summary
    excess = [
        m.activation_bytes / m.peak_live_bytes - 1 for m in report.memory if m.peak_live_bytes
    ]
    return (
        f"| {name} | {summary.nodes:,} | {summary.npu_segments} | {duration(summary.estimated_us)}"
        f" | {summary.gap:.2%} | {1 - summary.estimated_us / summary.greedy_us:.1%}"
        f" | {f'{max(excess):.1%}' if excess else ''} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--cases", type=Path)
    parser.add_argument("--only", default="")
    given = parser.parse_args()
    print("| model | nodes | segments | estimate | gap | gain over greedy | arena over peak |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, run in _cases(given.cases, given.sources, Path(scratch)):
            if given.only in name:
                try:
                    print(_row(name, run()), flush=True)
                except npucc.NpuccError as failure:
                    print(f"| {name} | {failure.diagnostics[0].message} |")


if __name__ == "__main__":
    main()
