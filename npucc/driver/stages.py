"""The stages of the pipeline, which each entry point of an artifact goes through."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from npucc.artifact.archive import replacing
from npucc.artifact.container import ArtifactFile, ArtifactWriter
from npucc.artifact.signature import Program
from npucc.color.coloring import Coloring, color
from npucc.color.grounds import Grounds
from npucc.color.precision import PrecisionPlan
from npucc.color.recolor import coloring_inputs_of
from npucc.color.report import build_report
from npucc.core.devices import HOST
from npucc.core.report import EntryReport, QuantizationReport, Report, SelectorMatch
from npucc.core.selectors import match_counts, matches_any
from npucc.driver.emit import emit
from npucc.driver.truncate import truncate
from npucc.explain.what_if import Case
from npucc.fold.passes import fold
from npucc.fold.rewriter import FoldContext
from npucc.frontend.sources import Loaded
from npucc.interp.kernels.host import has_host_kernel
from npucc.options.compile import Options
from npucc.options.config import Config
from npucc.quant.calibration import RoundedWeights
from npucc.quant.integer_binding import Quantization
from npucc.quant.memory_budget import split_memory
from npucc.quant.overrides import QuantPlan, plan_precisions
from npucc.quant.quantizer import Quantizer
from npucc.quant.resources import Resources, open_resources
from npucc.quant.sweep import Sample
from npucc.util.progress import Progress
from npucc_ir.diagnostics import Code, Diagnostic, NpuccError, diagnostic, error
from npucc_ir.graph import Graph, Node
from npucc_ir.text import print_graph
from npucc_ir.verifier import verify
from npucc_targets.schema import Target


@dataclass(frozen=True)
class Job:
    source: Loaded
    target: Target
    config: Config
    progress: Progress
    cases: dict[str, Case] | None = None  # if given, it gets each entry point, to be explained


@dataclass(frozen=True)
class Entry:
    """An entry point that has been colored, and perhaps quantized."""

    program: Program
    options: Options  # with only the selectors that match here
    quant_plan: QuantPlan
    coloring: Coloring
    recolor: Callable[[PrecisionPlan], Coloring]
    quantization: Quantization | None = None
    took_effect: QuantizationReport | None = None

    @property
    def devices(self) -> dict[Node, int]:
        return dict(zip(self.coloring.nodes, self.coloring.plan.devices, strict=True))

    @property
    def needs_calibration(self) -> bool:
        return self.options.quant != "none" and not set(self.coloring.plan.devices) <= {HOST}


@dataclass
class Stages:
    job: Job
    cleanup: ExitStack
    warnings: list[Diagnostic] = field(default_factory=list)

    def __post_init__(self) -> None:
        config = self.job.config
        self.options = config.options.decided(config.has_real_data, self.job.target.precisions)
        self.costs = self.options.cost_model(self.job.target)
        self._dumped = 0
        self._graphs: Sequence[Graph] = ()
        self._matches: list[SelectorMatch] = []
        self._resources: Resources | None = None
        self._rounded: RoundedWeights = {}

    def program(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        forward: Callable[..., Any] | None = None,
    ) -> Program:
        """Capture a call of the model, or of `forward` which uses it, and fold it."""
        source, stage = self.job.source, self.job.progress.stage
        with stage("capture"):
            program, warnings = source.capture(args, kwargs, forward)
            self._after_pass("import", program.graph)
        with stage("fold"):
            context = FoldContext(self.job.target, self.options.drop_float_round_trips)
            fold(program.graph, context, self.options.disable_fold, self._after_pass)
        self.warnings += [*warnings, *context.warnings()]
        if self.options.outputs:
            truncate(program, self.options.outputs)
            self._after_pass("cut", program.graph)
        return program

    def _after_pass(self, name: str, graph: Graph) -> None:
        verify(graph)
        if (folder := self.job.config.dump_ir) is not None:
            path = folder / f"{self._dumped:02}-{name}.txt"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                path.write_text(print_graph(graph), encoding="utf-8")
            except OSError as failure:
                raise error(Code.WRITE_FAILED, f"can't write {path}: {failure.strerror}") from None
        self._dumped += 1

    def survey(self, graphs: Sequence[Graph]) -> None:
        """Once all are captured: each selector must match in one of them."""
        self._graphs = graphs
        self._matches = match_counts(
            [node for graph in graphs for node in graph.nodes], self.options.selectors
        )

    def color(
        self,
        program: Program,
        taken_bytes: Sequence[int] | None = (),
        given: Mapping[Node, int] | None = None,
        in_float: Mapping[Node, str] | None = None,
    ) -> Entry:
        graph, options = program.graph, self.options
        if options.selectors:
            options = options.with_only(partial(matches_any, graph.nodes))
        state = {graph.inputs[write.input] for write in program.signature.state}

        def colored(precisions: PrecisionPlan) -> Coloring:
            return color(
                graph,
                self.costs,
                options,
                precisions,
                self._runs_on_host,
                state,
                taken_bytes,
                given,
            )

        with self.job.progress.stage("color"):
            quant_plan = plan_precisions(
                graph, options, self.job.source.float_modules, in_float or {}
            )
            entry = Entry(program, options, quant_plan, colored(quant_plan.precisions), colored)
        if entry.coloring.errors:
            raise NpuccError(*entry.coloring.errors, report=self.reports({"": entry})[""])
        return entry

    def _runs_on_host(self, operator: str) -> bool:
        """A saved graph is colored as it would be where it was captured."""
        is_promised = self.job.config.dry_run and operator in self.job.source.host_kernels
        return is_promised or has_host_kernel(operator)

    @property
    def resources(self) -> Resources:
        if self._resources is None:
            config = self.job.config
            room, workers = split_memory(
                self._graphs, config.memory_limit, self.job.source.is_from_files
            )
            near = config.output and config.output.parent
            self._resources = self.cleanup.enter_context(
                open_resources(room, workers, config.device, near)
            )
        return self._resources

    def quantize(
        self, entry: Entry, samples: Sequence[Sample], has_variants: bool = False
    ) -> Entry:
        """Variants share their weights, which smoothing would change for each in its own way."""
        stage, coloring, options = self.job.progress.stage, entry.coloring, entry.options
        quantizer = Quantizer(
            entry.program, samples, entry.quant_plan, options, self.resources, self.job.progress
        )
        if options.smoothquant and not has_variants:
            with stage("smooth"):
                quantizer.smooth(coloring)
        with stage("calibrate"):
            calibration = quantizer.calibrate(coloring, self._rounded)
        if options.chooses_bits:
            with stage("choose bits"):
                outcome = quantizer.narrow(calibration, coloring, self.costs, entry.recolor)
        else:
            with stage("check"):
                outcome = quantizer.check(calibration, coloring)
        if not (config := self.job.config).has_real_data:
            origin = "example inputs alone" if config.calibration is None else "random numbers"
            self.warn_of_made_up_data(
                f"no calibration data was given, so ranges come from {origin}"
            )
        self.warnings += quantizer.warnings(outcome)
        return replace(
            entry,
            coloring=outcome.coloring,
            quantization=outcome.quantization,
            took_effect=quantizer.report(outcome),
        )

    def warn_of_made_up_data(self, message: str) -> None:
        help = "inputs that reach further will saturate; give real ones with --calibration"
        self.warnings.append(diagnostic(Code.NO_CALIBRATION, message, help=help))

    def _own_report(self, entry: Entry) -> Report:
        report = build_report(
            entry.coloring, self.costs, entry.options, list(dict.fromkeys(self.warnings))
        )
        return report.model_copy(
            update={"selectors": self._matches, "quantization": entry.took_effect}
        )

    def reports(self, entries: Mapping[str, Entry]) -> dict[str, Report]:
        """Each lists all the entry points, if there are several."""
        own = {name: self._own_report(entry) for name, entry in entries.items()}
        listed = [EntryReport(name=name, summary=report.summary) for name, report in own.items()]
        for name, report in own.items() if len(own) > 1 else ():
            report.entry, report.entries = name, listed
        if self.job.cases is not None:
            self.job.cases.update(
                {n: Case(own[n], partial(self._grounds, entries[n])) for n in own}
            )
        return own

    def _grounds(self, entry: Entry) -> Grounds:
        coloring_inputs = coloring_inputs_of(entry.coloring, entry.options)
        return Grounds(entry.program.graph, self.job.target, entry.options, coloring_inputs)

    def write(
        self,
        entries: Mapping[str, Entry],
        reports: Mapping[str, Report],
        parts: Mapping[str, bytes],
    ) -> ArtifactFile:
        """The first entry point is the main one."""
        job, output = self.job, self.job.config.output
        with (
            job.progress.stage("write"),
            replacing(output) if output else tempfile.TemporaryFile() as file,
        ):
            with ArtifactWriter(file) as writer:
                for name, each in entries.items():
                    text, manifest = emit(
                        writer,
                        each.program,
                        each.coloring,
                        each.quantization,
                        job.config.options,
                        job.target,
                        job.progress,
                    )
                    writer.add_entry(
                        name, text, manifest, reports[name], self._grounds(each).inputs
                    )
                writer.finish(parts)
            file.flush()
            return ArtifactFile(file, str(output or "the artifact"))
