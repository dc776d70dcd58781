"""What the selectors matched, and what quantization did."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rich.console import RenderableType

from npucc.core.report import Report
from npucc.explain.tables import text
from npucc.util.units import percent
from npucc_ir.diagnostics import count


def quantization_lines(report: Report) -> Iterator[RenderableType]:
    for each in report.selectors:
        yield text(f"--{each.option} {each.selector} matches {count(each.nodes, 'node')}")
    if (done := report.quantization) is None:
        return
    yield text(
        f"calibrated on {count(done.samples, 'sample')} ({done.observer}), with"
        f" {count(done.smoothed_regions, 'region')} smoothed and {done.corrected_biases:,} biases"
        " corrected"
    )
    yield text(f"weights: {_counts(done.weights)}; activations: {_counts(done.activations)}")
    error = "unknown" if done.error is None else f"{done.error:.3g}"
    yield text(
        f"{percent(report.summary.int8_mac_share)} of the multiply-accumulates have 8-bit"
        " activations;"
        f" simulated relative error {error} on {count(done.checked_samples, 'sample')}"
    )


def _counts(by_kind: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {kind}" for kind, number in sorted(by_kind.items())) or "none"
