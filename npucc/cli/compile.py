"""`npucc compile`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import typer

from npucc.api import compile_with
from npucc.cli import flags
from npucc.cli.output import show, show_diagnostics, show_json
from npucc.core.report import Report
from npucc.explain import coloring
from npucc.explain.entries import entry_points
from npucc.explain.quantization import quantization_lines
from npucc.explain.tables import text
from npucc.util.units import size
from npucc_ir.diagnostics import NpuccError


@flags.with_options()
def compile_command(
    source: flags.Source, json: flags.Json = False, *, given: dict[str, Any]
) -> None:
    """Compile a model into an .nxq artifact, which runs on npucc's simulator."""
    from npucc.options.config import Config

    settings = Config.of(**given)
    output = settings.output or default_output(source, ".nxq")
    try:
        report = compile_with(Config.of(settings, output=output), source, (), None, True).report
    except NpuccError as failure:
        if not isinstance(failure.report, Report):
            raise
        report = failure.report  # a graph that can't be colored has one too
    show_diagnostics(report.diagnostics)
    if json:
        show_json(report)
    else:
        show(
            coloring.operator_summary(report),
            "",
            coloring.verdict(report),
            quantization_lines(report),
            entry_points(report),
        )
    exit_if_failed(report)
    if not json and not settings.dry_run:
        show(text(f"wrote {output} ({size(output.stat().st_size)}) for npucc's simulator"))


def exit_if_failed(report: Report) -> None:
    if any(each.severity == "error" for each in report.diagnostics):
        raise typer.Exit(1)


def default_output(source: str, suffix: str) -> Path:
    name = Path(source).resolve().name if Path(source).is_dir() else re.split(r"[/:]", source)[-1]
    name = re.sub(r"(?i)\.(onnx|pt2|nir)$", "", name)
    return Path(f"{name or 'model'}{suffix}")
