"""The one pipeline: capture, fold, color, calibrate, quantize, write."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from npucc.artifact.container import ArtifactFile, replacing
from npucc.artifact.manifest import Encoding
from npucc.color.coloring import Coloring, color
from npucc.color.problem import HOST
from npucc.color.reporting import build_report
from npucc.emit import emit
from npucc.fold.driver import FoldContext
from npucc.fold.passes import check_fold_names, fold
from npucc.frontend.capture import capture
from npucc.frontend.importer import Program, import_capture
from npucc.options import Options
from npucc.precision import PrecisionPlan
from npucc.progress import Progress
from npucc.quant.calibration import calibrate
from npucc.quant.samples import flat_samples
from npucc.report import Report
from npucc.runtime.kernels.host import has_host_kernel
from npucc_ir.diagnostics import Code, NpuccError, diagnostic, error
from npucc_ir.graph import Graph
from npucc_ir.text import print_graph
from npucc_ir.verifier import verify
from npucc_targets.schema import Target


@dataclass(frozen=True)
class Job:
    model: nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    target: Target
    options: Options
    calibration: Iterable[Any] | None
    dry_run: bool
    output: Path | None
    dump_ir: Path | None
    progress: Progress


def run(job: Job) -> tuple[Report, ArtifactFile | None]:
    """A dry run stops after coloring, up to which no weight's value is read."""
    options, stage = job.options, job.progress.stage
    costs = options.cost_model(job.target)
    check_fold_names(options.disable_fold)
    after_pass = _PassObserver(job.dump_ir)

    with stage("capture"):
        captured = capture(job.model, job.args, job.kwargs)
        program = import_capture(captured)
        after_pass("import", program.graph)
    with stage("fold"):
        context = FoldContext(job.target, options.drop_float_round_trips)
        fold(program.graph, context, options.disable_fold, after_pass)
    with stage("color"):
        precisions = PrecisionPlan(options.precision)
        state = {program.graph.inputs[write.input] for write in program.signature.state}
        coloring = color(program.graph, costs, options, precisions, has_host_kernel, state)
        report = build_report(coloring, costs, options, captured.warnings + context.warnings())
    if coloring.errors:
        raise NpuccError(*coloring.errors, report=report)
    if job.dry_run:
        return report, None

    encodings: dict[str, Encoding] = {}
    if options.scheme != "none" and report.summary.npu_nodes:
        with stage("calibrate"):
            encodings = _calibrate(job, program, coloring, report)
    with stage("write"), replacing(job.output) if job.output else tempfile.TemporaryFile() as file:
        emit(file, program, coloring, encodings, options, job.target, report, job.progress)
        file.flush()
        return report, ArtifactFile(file, str(job.output or "the artifact"))


def _calibrate(
    job: Job, program: Program, coloring: Coloring, report: Report
) -> dict[str, Encoding]:
    if job.calibration is None:
        message = "no calibration data was given, so ranges come from the example inputs alone"
        help = "inputs that reach further will saturate; give real ones with --calibration"
        report.diagnostics.append(diagnostic(Code.NO_CALIBRATION, message, help=help))
    samples = flat_samples(
        program.signature, program.graph.inputs, job.args, job.kwargs, job.calibration, job.progress
    )
    placed = zip(coloring.nodes, coloring.plan.devices, strict=True)
    npu_nodes = dict.fromkeys(node for node, device in placed if device != HOST)
    bits = job.options.precision.activation_bits
    return calibrate(
        program.graph, program.signature, program.initial_state, npu_nodes, samples, bits
    )


class _PassObserver:
    """Verifies the graph after each pass, and writes it out for `--dump-ir`."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._passes = 0

    def __call__(self, name: str, graph: Graph) -> None:
        verify(graph)
        if self._folder is not None:
            path = self._folder / f"{self._passes:02}-{name}.txt"
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                path.write_text(print_graph(graph), encoding="utf-8")
            except OSError as failure:
                raise error(Code.WRITE_FAILED, f"can't write {path}: {failure.strerror}") from None
        self._passes += 1


def run_on_cpu(job: Job) -> tuple[Report, ArtifactFile | None]:
    """`run`, also for a caller who is inside `with torch.device("meta")`."""
    if torch.get_default_device().type == "cpu":
        return run(job)
    with torch.device("cpu"):
        return run(job)
