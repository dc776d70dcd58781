"""The steps of quantization: smooth, calibrate, choose bits, and check the outcome."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.artifact.signature import Program
from npucc.color.coloring import Coloring
from npucc.color.precision import PrecisionPlan, computed_with, encoding_leaders
from npucc.core.devices import HOST
from npucc.core.report import MetricReport, QuantizationReport
from npucc.interp.bindings import without_dynamic_rounding, without_guards
from npucc.metrics.base import Metric, Score
from npucc.options.compile import Options
from npucc.quant.activations import Activations
from npucc.quant.calibration import Calibration, RoundedWeights
from npucc.quant.error_check import error_growth, error_of, task_score
from npucc.quant.feedback import values_in
from npucc.quant.float_binding import bind_overwriting
from npucc.quant.graph_ends import floats
from npucc.quant.held_out import Split, affordable_calls
from npucc.quant.integer_binding import Quantization
from npucc.quant.measured_facts import MeasuredFacts
from npucc.quant.mixed_precision import Speedup, narrow_within
from npucc.quant.output_error import output_shares
from npucc.quant.overrides import QuantPlan
from npucc.quant.padding import Padding
from npucc.quant.resources import Resources, Spillable
from npucc.quant.rounder import Rounder
from npucc.quant.samples import Samples
from npucc.quant.scale_regions import Region
from npucc.quant.score_bounds import score_bound
from npucc.quant.sensitivity import sensitivities
from npucc.quant.smoothquant import smooth
from npucc.quant.sweep import Column, Visit, sweep
from npucc.util.progress import Progress
from npucc_ir import ops
from npucc_ir.diagnostics import Code, Diagnostic, NpuccError
from npucc_ir.graph import Node, Value
from npucc_ir.host_tails import final_tail, static_ends
from npucc_targets.cost import CostModel

# A large sample has many rows, so its channels' sizes converge after fewer samples.
_FEWEST_SMOOTHING_SAMPLES, _MOST_SMOOTHING_SAMPLES = 8, 32
_MEASURED_SAMPLES = 8  # for the first-order estimate
_SEEN_SAMPLES = 4  # of the fitted ones, to compare the held-out error with
_NARROWING_ROUNDS = 3


class Outcome(NamedTuple):
    coloring: Coloring
    quantization: Quantization  # with the ranges of the fitted samples, which the error is of
    error: float
    score: Score | None = None  # by the task's metric
    failure: Diagnostic | None = None  # why the quantized graph could not run a sample


class Quantizer:
    """Quantizes one graph. Its `options` have every switch decided that a layer doesn't decide."""

    def __init__(
        self,
        program: Program,
        samples: Samples,
        quant_plan: QuantPlan,
        options: Options,
        metric: Metric[Any] | None,
        is_made_up: bool,
        resources: Resources,
        progress: Progress,
    ) -> None:
        self._program, self._graph = program, program.graph
        self.samples, self._loops, self.noun = samples.all, samples.loops, samples.noun
        self.split = Split.of(self._graph, len(self.samples))
        self._tail = final_tail(self._graph.nodes)  # no range depends on it, so it is never run
        self._ends = set(static_ends(self._graph))
        self.quant_plan = quant_plan
        self.metric = metric if self._ends.issuperset(self._graph.outputs) else None
        self._options, self._is_made_up = options, is_made_up
        self._resources, self._progress = resources, progress
        self._shares = output_shares(self._graph, program.signature)
        self._padding = Padding(self._graph, metric is not None)
        self._smoothed: list[tuple[Region, Tensor]] = []

    def _visits(
        self,
        name: str,
        numbers: Iterable[int],
        quantization: Quantization | None = None,
        kept: Iterable[Value] = (),
    ) -> Iterable[Visit]:
        """Sweep the graph over some samples: in float, or as it is quantized.

        The graph's ends and the `kept` values may still be read after their last use.
        """
        in_float = partial(bind_overwriting, kept={*self._ends, *kept})
        bind = partial(quantization.bind if quantization else in_float, resources=self._resources)
        binding = without_guards(bind) if quantization else without_dynamic_rounding(bind)
        samples = [self.samples[n] for n in numbers]
        visits = sweep(self._graph, samples, binding, self._resources, self._tail)
        return self._progress.track(visits, name, len(self._graph.nodes) + 1 - len(self._tail))

    def smooth(self, coloring: Coloring) -> None:
        enough = max(affordable_calls(self._graph) // 4, _FEWEST_SMOOTHING_SAMPLES)
        if any(settings.bits < 8 for settings in self.quant_plan.weights.values()):
            enough = _MOST_SMOOTHING_SAMPLES  # so few codes magnify any error in the sizes
        numbers = self.split.fitted[: min(enough, _MOST_SMOOTHING_SAMPLES)]
        samples = [self.samples[n] for n in numbers]
        visits = (
            Visit(node, new, {v: self._padding.zeroed(v, live[v], samples) for v in floats(new)})
            for node, new, live in self._visits("smooth", numbers)
        )
        self._smoothed = smooth(
            self._graph, on_npu(coloring), visits, self.quant_plan, self._options, self._resources
        )

    def candidates(self, coloring: Coloring) -> dict[Node, None]:
        """The nodes that may end on the NPU. Narrower tensors may bring more over."""
        if not self._options.chooses_bits:
            return on_npu(coloring)
        tasks = zip(coloring.nodes, coloring.problem.tasks, strict=True)
        return dict.fromkeys(node for node, task in tasks if set(task.devices) != {HOST})

    def calibrate(
        self, coloring: Coloring, rounded: RoundedWeights, keeps_outputs: bool
    ) -> Calibration:
        """Sweep the float graph once, to observe each activation and round each weight."""
        graph, plan, split, resources = self._graph, self.quant_plan, self.split, self._resources
        nodes, facts = self.candidates(coloring), MeasuredFacts(graph, self._loops)
        # The steps of a stream are much alike, so they show little of what another will reach.
        is_unsure = self._is_made_up or bool(self._loops)
        activations = Activations(graph, nodes, plan, self._options, facts, split, is_unsure)
        layers = {node for node in plan.weights if node in nodes or node in plan.tables}
        everything = range(len(self.samples))
        kept = everything if keeps_outputs else [*split.checked, *split.fitted[:_SEEN_SAMPLES]]
        real_share = fmean(self.samples[n].kept[1] - self.samples[n].kept[0] for n in split.fitted)
        outputs: dict[Value, dict[int, Spillable]] = {}
        score_bounds = {}
        with resources.beside() as start:
            rounder = Rounder(layers, plan, self._options, real_share, rounded, resources, start)
            for visit in self._visits("calibrate", everything):
                node, new, live = visit
                if node is not None and node in layers:
                    rounder.visit(node, self._layer_inputs(node, live))
                if node is not None and node.op.has_scores and node in nodes:
                    score_bounds[node] = score_bound(node, live, resources)
                activations.sentinels.visit(visit)
                for value in floats(new):
                    unpadded = self._padding.zeroed(value, live[value], self.samples)
                    activations.observe(value, unpadded, resources)
                    facts.observe(value, unpadded, resources)
                    del unpadded
                outputs |= {v: {n: live[v][n] for n in kept} for v in new if v in self._ends}
        for loop in self._loops:
            activations.share(graph.inputs[loop.input], graph.outputs[loop.output])
        return Calibration(activations, rounder.finish(), outputs, facts, score_bounds)

    def _layer_inputs(self, node: Node, live: Mapping[Value, Column]) -> Column:
        """A layer's first operand on the fitted samples. It is empty for a table."""
        if (x := node.operands[0]) not in live:
            return []
        column = self._padding.refilled(x, live[x], self.samples)
        return [column[n] for n in self.split.fitted]

    def check(self, calibration: Calibration, coloring: Coloring) -> Outcome:
        """Simulate the quantized graph on the held-out samples."""
        nodes = on_npu(coloring)
        encodings = calibration.activations.encodings(coloring.precisions)
        smoothed = {
            v: (axis, factors)
            for region, factors in self._smoothed
            for v, axis in region.values.items()
        }
        quantization = Quantization(
            calibration, nodes, self.quant_plan.tables - nodes.keys(), encodings, smoothed
        )
        try:
            return Outcome(
                coloring, quantization, *self._measured(quantization, self.split.checked)
            )
        except NpuccError as failure:
            if failure.diagnostics[0].code != Code.BAD_CALIBRATION:
                raise
            return Outcome(coloring, quantization, math.inf, failure=failure.diagnostics[0])

    def error_in_sample(self, outcome: Outcome) -> float:
        return self._measured(outcome.quantization, self.split.fitted[:_SEEN_SAMPLES])[0]

    def _measured(
        self, quantization: Quantization, numbers: Sequence[int]
    ) -> tuple[float, Score | None]:
        """The outputs' relative error on some samples, and their score by the task's metric."""
        expected, samples = quantization.calibration.outputs, [self.samples[n] for n in numbers]
        actual: dict[Value, Column] = {}
        for _, new, live in self._visits("check", numbers, quantization):
            actual |= {value: live[value] for value in new if value in self._ends}
        squares = (
            share
            * error_of(v, actual[v], map(expected[v].__getitem__, numbers), samples, self._padding)
            ** 2
            for v, share in self._shares.items()
        )
        scores = [
            task_score(
                self.metric,
                self._program,
                self.samples[number],
                {value: own[number] for value, own in expected.items()},
                {value: own[place] for value, own in actual.items()},
            )
            for place, number in enumerate(numbers)
            if self.metric
        ]
        return math.sqrt(sum(squares)), Score.total(scores) if scores else None

    def narrow(
        self,
        calibration: Calibration,
        wide: Coloring,
        costs: CostModel,
        color: Callable[[PrecisionPlan], Coloring],
    ) -> Outcome:
        """Choose bits by a first-order estimate, simulate the choice, and tighten it if it errs."""
        choose = self._chooser(calibration, wide, costs)
        budget = allowed = self._options.error_budget
        baseline: Outcome | None = None
        for _ in range(_NARROWING_ROUNDS):
            narrowed = color(choose(allowed))
            if narrowed.errors or narrowed.plan.cost_ns >= wide.plan.cost_ns:
                break
            outcome = self.check(calibration, narrowed)
            if outcome.error <= budget and self._keeps_task(outcome):
                return outcome
            baseline = baseline or self.check(calibration, wide)
            added = math.sqrt(max(outcome.error**2 - baseline.error**2, 0))
            if not math.isfinite(added) or outcome.failure:
                allowed *= 0.25
            elif added > budget:
                allowed *= 0.9 * budget / added
            elif self._keeps_task(outcome, baseline):
                return outcome
            else:
                allowed *= 0.5
        return baseline or self.check(calibration, wide)

    def _keeps_task(self, outcome: Outcome, baseline: Outcome | None = None) -> bool:
        """Whether it loses at most half of what the metric allows, beyond what `baseline` does."""
        if not (self.metric and outcome.score):
            return True
        before = baseline.score.lenient if baseline and baseline.score else 1
        return before - outcome.score.lenient <= (1 - self.metric.limit) / 2

    def _chooser(
        self, calibration: Calibration, wide: Coloring, costs: CostModel
    ) -> Callable[[float], PrecisionPlan]:
        """Make the function that gives the fastest plan within an estimated error."""
        plan, activations = wide.precisions, calibration.activations
        leaders = encoding_leaders(wide.nodes)
        number = {leader: n for n, leader in enumerate(dict.fromkeys(leaders.values()))}
        speedups = []
        for node in on_npu(wide):
            slow, fast = (
                costs.npu_ns(node, plan.of(node)._replace(activation_bits=b)) for b in (16, 8)
            )
            needs = frozenset(number[leaders[v]] for v in computed_with(node) if plan.bits(v) != 8)
            if needs and slow > fast:
                speedups.append(Speedup(slow - fast, needs))
        # Results stay wide: their rounding would reach the caller undiluted.
        # So does state, whose rounding adds up from call to call.
        looped = values_in(self._graph, self._loops)
        fixed = (*plan.activation_bits, *self._ends, *looped)
        closed = {leaders[value] for value in fixed if value in leaders}
        observed = dict.fromkeys(activations.leaders.values())
        narrow = {v: activations.encoding(v, 8) for v in observed if leaders[v] not in closed}
        errors: dict[int, float] = defaultdict(float)
        if speedups and narrow:
            numbers = self.split.checked[:_MEASURED_SAMPLES]
            samples = [self.samples[n] for n in numbers]
            # The way back reads every value, but a ReLU's result serves as well as its operand.
            taped = (v for v in self._graph.values if v in narrow or not _only_rectified(v))
            for value, error in sensitivities(
                self._graph,
                self._visits("measure", numbers, kept=taped),
                self._shares,
                narrow,
                lambda value, n: self._padding.is_real(value, samples[n]),
                self._resources,
            ).items():
                errors[number[leaders[value]]] += error

        def choose(allowed: float) -> PrecisionPlan:
            chosen = narrow_within(speedups, errors, allowed**2)
            bits = {value: 8 for value, leader in leaders.items() if number[leader] in chosen}
            return replace(plan, activation_bits=plan.activation_bits | bits)

        return choose

    def error_growth(self, outcome: Outcome) -> dict[Node, tuple[float, float]]:
        few = self.split.checked[:2]
        return error_growth(
            self._visits("blame", few, outcome.quantization),
            self._visits("", few),
            outcome.quantization.calibration.activations.is_cut,
            partial(error_of, samples=[self.samples[n] for n in few], padding=self._padding),
        )

    def final(self, outcome: Outcome) -> Quantization:
        """The outcome with ranges that the held-out samples have widened too."""
        activations = outcome.quantization.calibration.activations
        encodings = activations.encodings(outcome.coloring.precisions, of_all=True)
        return replace(outcome.quantization, encodings=encodings)

    def report(self, outcome: Outcome) -> QuantizationReport:
        quantization, metric, score = self.final(outcome), self.metric, outcome.score
        checked = len(self.split.checked)
        weights = quantization.weights()
        encodings = quantization.activations().values()
        return QuantizationReport(
            samples=len(self.samples),
            observer=self._options.observer,
            smoothed_regions=len(self._smoothed),
            weights=Counter(each.method for each in weights),
            corrected_biases=sum(len(each.biases) for each in weights),
            activations=Counter(map(_kind, encodings)),
            checked_samples=checked,
            held_out=bool(self.split.held),
            metric=MetricReport(
                name=metric.name, samples=checked, agreement=round(score.agreement, 4)
            )
            if metric and score
            else None,
            error=None if outcome.failure else float(f"{outcome.error:.4g}"),
        )


def on_npu(coloring: Coloring) -> dict[Node, None]:
    return dict.fromkeys(node for node, device in coloring.devices.items() if device != HOST)


def _only_rectified(value: Value) -> bool:
    return all(isinstance(user.op, ops.Relu) for user in value.users)


def _kind(encoding: Encoding) -> str:
    if encoding.per_token:
        return "per-token"
    return f"{encoding.bits}-bit by channel" if encoding.shifts else f"{encoding.bits}-bit"
