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
    files = f" from {count(done.files, 'file')}" if done.files else ""
    yield text(
        f"calibrated on {count(done.samples, 'sample')}{files} ({done.observer}), with"
        f" {count(done.smoothed_regions, 'region')} smoothed and {done.corrected_biases:,} biases"
        " corrected"
    )
    yield text(f"weights: {_counts(done.weights)}; activations: {_counts(done.activations)}")
    error = "unknown" if done.error is None else f"{done.error:.3g}"
    share = percent(report.summary.int8_mac_share)
    yield text(f"{share} of the multiply-accumulates have 8-bit activations")
    checked = count(done.checked_samples, "held-out sample" if done.held_out else "sample")
    seen = "" if done.held_out else " that calibration has seen"
    metric = (
        f", {done.metric.name} agreement {percent(done.metric.agreement)}" if done.metric else ""
    )
    yield text(f"simulated on {checked}{seen}: relative error {error}{metric}")


def _counts(by_kind: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {kind}" for kind, number in sorted(by_kind.items())) or "none"
