"""The one pipeline: capture, fold, color, calibrate, quantize, write."""

from __future__ import annotations

import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from npucc.artifact.container import ArtifactFile, replacing
from npucc.artifact.signature import name_arguments
from npucc.color.coloring import Coloring, color
from npucc.color.problem import HOST
from npucc.color.reporting import build_report
from npucc.config import Config
from npucc.emit import emit
from npucc.fold.driver import FoldContext
from npucc.fold.passes import fold
from npucc.frontend.capture import capture
from npucc.frontend.importer import Program, import_capture
from npucc.frontend.preparing import Preparer
from npucc.frontend.sources import Loaded
from npucc.precision import PrecisionPlan
from npucc.progress import Progress
from npucc.quant.files import read_samples
from npucc.quant.in_integers import Quantization
from npucc.quant.limits import share_out
from npucc.quant.planning import plan_precisions
from npucc.quant.quantizer import Quantizer
from npucc.quant.resources import Resources, open_resources, single_threaded_kernels
from npucc.quant.samples import hold_samples
from npucc.quant.sweep import Sample
from npucc.report import Report
from npucc.runtime.kernels.host import has_host_kernel
from npucc.selectors import match_counts
from npucc_ir.diagnostics import Code, Diagnostic, NpuccError, diagnostic, error
from npucc_ir.graph import Graph
from npucc_ir.text import print_graph
from npucc_ir.verifier import verify
from npucc_targets.schema import Target


@dataclass(frozen=True)
class Job:
    source: Loaded
    target: Target
    config: Config
    progress: Progress


def run(job: Job) -> tuple[Report, ArtifactFile | None]:
    """A dry run stops after coloring, up to which no weight's value is read."""
    source, config, stage = job.source, job.config, job.progress.stage
    options = config.options.decided(config.has_real_data, job.target.precisions)
    costs = options.cost_model(job.target)
    after_pass = _PassObserver(config.dump_ir)

    with stage("capture"):
        captured = capture(source.model, source.args, source.kwargs)
        program = import_capture(captured)
        source.annotate(program.graph)
        after_pass("import", program.graph)
    with stage("fold"):
        context = FoldContext(job.target, options.drop_float_round_trips)
        fold(program.graph, context, options.disable_fold, after_pass)
    warnings = captured.warnings + context.warnings()
    state = {program.graph.inputs[write.input] for write in program.signature.state}

    def colored(precisions: PrecisionPlan) -> Coloring:
        return color(program.graph, costs, options, precisions, has_host_kernel, state)

    def reported(coloring: Coloring) -> Report:
        report = build_report(coloring, costs, options, warnings)
        report.selectors = match_counts(coloring.nodes, options.selectors)
        return report

    with stage("color"):
        planned = plan_precisions(program.graph, options, source.float_modules)
        coloring = colored(planned.precisions)
    if coloring.errors:
        raise NpuccError(*coloring.errors, report=reported(coloring))
    if config.dry_run:
        return reported(coloring), None
    if options.quant == "none" or set(coloring.plan.devices) <= {HOST}:
        return _write(job, program, coloring, None, reported(coloring))

    room, workers = share_out(program.graph, config.memory_limit, source.is_from_files)
    with open_resources(
        room, workers, config.device, config.output and config.output.parent
    ) as resources:
        quantizer = Quantizer(
            program, _samples(job, program, resources), planned, options, resources, job.progress
        )
        if options.smoothquant:
            with stage("smooth"):
                quantizer.smooth(coloring)
        with stage("calibrate"):
            calibration = quantizer.calibrate(coloring)
        if options.chooses_bits:
            with stage("choose bits"):
                outcome = quantizer.narrow(calibration, coloring, costs, colored)
        else:
            with stage("check"):
                outcome = quantizer.check(calibration, coloring)
        warnings += [*_made_up_data_warning(config), *quantizer.warnings(outcome)]
        report = reported(outcome.coloring)
        report.quantization = quantizer.report(outcome)
        return _write(job, program, outcome.coloring, outcome.quantization, report)


def _samples(job: Job, program: Program, resources: Resources) -> list[Sample]:
    source = job.source
    example = name_arguments(program.signature.positional, source.args, source.kwargs)
    given = read_samples(job.config.calibration, example, Preparer(source.model))
    return hold_samples(program, example, job.progress.track(given, "read samples"), resources)


def _made_up_data_warning(config: Config) -> list[Diagnostic]:
    if config.has_real_data:
        return []
    origin = "the example inputs alone" if config.calibration is None else "random numbers"
    message = f"no calibration data was given, so ranges come from {origin}"
    help = "inputs that reach further will saturate; give real ones with --calibration"
    return [diagnostic(Code.NO_CALIBRATION, message, help=help)]


def _write(
    job: Job,
    program: Program,
    coloring: Coloring,
    quantization: Quantization | None,
    report: Report,
) -> tuple[Report, ArtifactFile]:
    output = job.config.output
    with (
        job.progress.stage("write"),
        replacing(output) if output else tempfile.TemporaryFile() as file,
    ):
        emit(
            file,
            program,
            coloring,
            quantization,
            job.config.options,
            job.target,
            report,
            job.progress,
        )
        file.flush()
        return report, ArtifactFile(file, str(output or "the artifact"))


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
    is_on_cpu = torch.get_default_device().type == "cpu"
    with nullcontext() if is_on_cpu else torch.device("cpu"), single_threaded_kernels():
        return run(job)
