"""`npucc compile` and `npucc explain-coloring`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from npucc.api import compile_with
from npucc.artifact.container import ArtifactFile
from npucc.cli import flags
from npucc.cli.output import show, show_diagnostics, show_json
from npucc.config import Config
from npucc.explain import coloring
from npucc.explain.entries import entry_points
from npucc.explain.quantization import quantization_lines
from npucc.explain.tables import text
from npucc.report import Report
from npucc.units import size
from npucc_ir.diagnostics import NpuccError


def compile_command(
    source: flags.Source,
    target: flags.Target = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Where to write (default: named after SOURCE).")
    ] = None,
    inputs: flags.Inputs = None,
    config: flags.ConfigFile = None,
    calibration: flags.Calibration = None,
    task: flags.TaskName = None,
    shapes: flags.Shapes = None,
    max_context: flags.MaxContext = None,
    prefill_chunk: flags.PrefillChunk = None,
    decode_window: flags.DecodeWindow = None,
    window_attention: flags.WindowAttentionName = None,
    image_size: flags.ImageSizes = None,
    quant: flags.Quant = None,
    preset: flags.PresetName = None,
    error_budget: flags.ErrorBudget = None,
    ignore: flags.Ignores = None,
    override: flags.Overrides = None,
    observer: flags.ObserverName = None,
    percentile: flags.Percentile = None,
    group_size: flags.GroupSize = None,
    embedding_bits: flags.EmbeddingBits = None,
    bias_correction: flags.BiasCorrection = None,
    gptq: flags.Gptq = None,
    smoothquant: flags.SmoothQuant = None,
    smoothing_alpha: flags.SmoothingAlpha = None,
    dynamic_activations: flags.DynamicActivations = None,
    device: flags.Device = None,
    memory_limit: flags.MemoryLimit = None,
    allocator: flags.AllocatorName = None,
    pin: flags.Pins = None,
    tie: flags.Ties = None,
    chips: flags.Chips = None,
    max_segments: flags.MaxSegments = None,
    core_mode: flags.CoreMode = None,
    strict: flags.Strict = None,
    dry_run: Annotated[
        bool | None, Option("--dry-run", help="Stop after coloring; needs no weights.")
    ] = None,
    disable_fold: flags.DisableFold = None,
    drop_float_round_trips: flags.DropRoundTrips = None,
    dump_ir: Annotated[
        Path | None, Option(metavar="DIR", help="Write the graph after each pass.")
    ] = None,
    plugin: flags.Plugins = None,
    trust: flags.Trust = None,
    json: flags.Json = False,
) -> None:
    """Compile a model into an .nxq artifact, which runs on npucc's simulator."""
    settings = Config.of(**_given(locals(), "source", "json"))
    output = settings.output or _default_output(source)
    report = _report_of(source, Config.of(settings, output=output))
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
    _exit_if_failed(report)
    if not json and not settings.dry_run:
        show(text(f"wrote {output} ({size(output.stat().st_size)}) for npucc's simulator"))


def explain_command(
    subject: Annotated[
        str,
        Argument(metavar="ARTIFACT|SOURCE", help="An .nxq file, or anything that `compile` takes."),
    ],
    node: Annotated[
        str | None, Option(metavar="SELECTOR", help="Explain these nodes in full.")
    ] = None,
    every_node: Annotated[bool, Option("--all", help="List every node with its reason.")] = False,
    target: flags.Target = None,
    inputs: flags.Inputs = None,
    entry: flags.EntryName = None,
    task: flags.TaskName = None,
    quant: flags.Quant = None,
    config: flags.ConfigFile = None,
    ignore: flags.Ignores = None,
    override: flags.Overrides = None,
    allocator: flags.AllocatorName = None,
    pin: flags.Pins = None,
    tie: flags.Ties = None,
    chips: flags.Chips = None,
    max_segments: flags.MaxSegments = None,
    core_mode: flags.CoreMode = None,
    strict: flags.Strict = None,
    disable_fold: flags.DisableFold = None,
    drop_float_round_trips: flags.DropRoundTrips = None,
    plugin: flags.Plugins = None,
    trust: flags.Trust = None,
    json: flags.Json = False,
) -> None:
    """Say which device each operator got, and why."""
    given = _given(locals(), "subject", "node", "every_node", "json", "entry")
    if subject.lower().endswith(".nxq") or (
        Path(subject).is_file() and not subject.lower().endswith((".py", ".onnx", ".pt2"))
    ):
        file = ArtifactFile.open(Path(subject))
        report = (file.entry(entry) if entry else file).report
        if unusable := [
            name for name, value in given.items() if (name, value) != ("target", report.target)
        ]:
            flag = f"--{unusable[0].replace('_', '-')}"
            raise typer.BadParameter(f"{flag} applies to a SOURCE; an artifact is already colored")
    elif entry:
        raise typer.BadParameter("--entry applies to an artifact")
    else:
        report = _report_of(subject, Config.of(**given, dry_run=True))
    show_diagnostics(report.diagnostics)
    nodes = None if node is None else coloring.selected(report, node)
    if json:
        show_json(report if nodes is None else report.model_copy(update={"nodes": nodes}))
    elif nodes is not None:
        show(*map(coloring.node_details, nodes))
    elif every_node:
        show(coloring.verdict(report), "", coloring.node_lines(report))
    else:
        show(
            coloring.overview(report),
            entry_points(report),
            "",
            text("--all lists every node, and --node SELECTOR explains some in full"),
        )
    _exit_if_failed(report)


def _given(parameters: dict[str, Any], *own: str) -> dict[str, Any]:
    """The flags that were set, other than the command's `own`. Each is a keyword of `compile`."""
    return {
        name: value
        for name, value in parameters.items()
        if value not in (None, []) and name not in own
    }


def _report_of(source: str, config: Config) -> Report:
    """A graph that can't be colored has a report too."""
    try:
        return compile_with(config, source, (), None, progress=True).report
    except NpuccError as failure:
        if not isinstance(failure.report, Report):
            raise
        return failure.report


def _exit_if_failed(report: Report) -> None:
    if any(each.severity == "error" for each in report.diagnostics):
        raise typer.Exit(1)


def _default_output(source: str) -> Path:
    name = Path(source).resolve().name if Path(source).is_dir() else re.split(r"[/:]", source)[-1]
    name = re.sub(r"(?i)\.(onnx|pt2)$", "", name)
    return Path(f"{name or 'model'}.nxq")
