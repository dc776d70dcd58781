"""The steps of quantization: smooth, calibrate, choose bits, and check the outcome."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from npucc.artifact.signature import Program
from npucc.color.coloring import Coloring
from npucc.color.precision import PrecisionPlan, computed_with, encoding_leaders
from npucc.core.devices import HOST
from npucc.core.report import QuantizationReport
from npucc.interp.bindings import without_guards
from npucc.interp.const_eval import identity
from npucc.options.compile import Options
from npucc.quant.activations import Activations
from npucc.quant.calibration import Calibration, RoundedWeights
from npucc.quant.error_check import WRECKED, damage_warning, error_growth, total_error
from npucc.quant.float_binding import bind_float
from npucc.quant.integer_binding import Quantization
from npucc.quant.mixed_precision import Speedup, narrow_within
from npucc.quant.output_error import output_shares
from npucc.quant.overrides import QuantPlan, WeightKey, weight_keys
from npucc.quant.resources import Resources
from npucc.quant.scale_regions import Region
from npucc.quant.sensitivity import sensitivities
from npucc.quant.smoothquant import smooth
from npucc.quant.sweep import Sample, Visit, sweep
from npucc.quant.weight_rows import WeightRows
from npucc.quant.weights import Use, round_weight
from npucc.util.progress import Progress
from npucc_ir.diagnostics import Code, Diagnostic, NpuccError, diagnostic
from npucc_ir.graph import Node
from npucc_targets.cost import CostModel

_SMOOTHING_SAMPLES = 32
# Errors are measured on as many samples as come to this much work, and on eight at most.
_CHECKED_MACS = 1.5e11
_CHECKED_SAMPLES = 8
_NARROWING_ROUNDS = 3


class Outcome(NamedTuple):
    coloring: Coloring
    quantization: Quantization
    error: float
    failure: str = ""  # why the quantized graph could not run a sample, if it couldn't


class Quantizer:
    """Quantizes one graph. Its `options` have every switch decided that a layer doesn't decide."""

    def __init__(
        self,
        program: Program,
        samples: Sequence[Sample],
        quant_plan: QuantPlan,
        options: Options,
        resources: Resources,
        progress: Progress,
    ) -> None:
        self._graph = graph = program.graph
        self._samples = samples
        self._quant_plan = quant_plan
        self._options = options
        self._resources = resources
        self._progress = progress
        self._shares = output_shares(graph, program.signature)
        affordable = int(_CHECKED_MACS / max(sum(node.macs for node in graph.nodes), 1))
        self._checked = samples[: max(1, min(_CHECKED_SAMPLES, affordable))]
        self._smoothed: list[tuple[Region, Tensor]] = []

    def _visits(
        self, name: str, samples: Sequence[Sample], quantization: Quantization | None = None
    ) -> Iterable[Visit]:
        """Sweep the graph over the samples: in float, or as it is quantized."""
        bind = partial(quantization.bind if quantization else bind_float, resources=self._resources)
        binding = without_guards(bind) if quantization else bind
        visits = sweep(self._graph, samples, binding, self._resources)
        return self._progress.track(visits, name, len(self._graph.nodes) + 1)

    def smooth(self, coloring: Coloring) -> None:
        visits = self._visits("smooth", self._samples[:_SMOOTHING_SAMPLES])
        self._smoothed = smooth(
            self._graph, _on_npu(coloring), visits, self._quant_plan, self._options, self._resources
        )

    def calibrate(
        self, coloring: Coloring, rounded: RoundedWeights, keeps_outputs: bool
    ) -> Calibration:
        """Sweep the float graph once, to observe each activation and round each weight."""
        nodes = _on_npu(coloring)
        if self._options.chooses_bits:  # narrower tensors may bring more nodes over
            tasks = zip(coloring.nodes, coloring.problem.tasks, strict=True)
            nodes = dict.fromkeys(node for node, task in tasks if set(task.devices) != {HOST})
        activations = Activations(
            self._graph, nodes, self._quant_plan, self._options, len(self._samples)
        )
        layers = {
            node
            for node in self._quant_plan.weights
            if node in nodes or node in self._quant_plan.tables
        }
        kept = len(self._samples if keeps_outputs else self._checked)
        users = Counter(key for node in layers for key in weight_keys(node))
        uses: dict[WeightKey, list[Use]] = defaultdict(list)
        weights, outputs, earlier = {}, {}, dict(rounded)
        for node, new, live in self._visits("calibrate", self._samples):
            if node is not None and node in layers:
                for key in weight_keys(node):
                    uses[key].append((node, live.get(node.operands[0], [])))
                    if len(uses[key]) == users[key]:  # the last layer that shares it has run
                        settings, own = self._quant_plan.weights[node], uses.pop(key)
                        if (shared := (identity(key[0]), key[1], settings)) not in earlier:
                            rounded[shared] = round_weight(
                                WeightRows(*key), own, settings, self._options, self._resources
                            )
                        weights[key] = rounded[shared]
                        del own
            for value in new:
                activations.observe(value, live[value], self._resources)
                if value.output_slots:
                    outputs[value] = live[value][:kept]
        return Calibration(activations, weights, outputs)

    def check(self, calibration: Calibration, coloring: Coloring) -> Outcome:
        nodes = _on_npu(coloring)
        encodings = calibration.activations.encodings(coloring.precisions)
        smoothed = {
            v: (axis, factors)
            for region, factors in self._smoothed
            for v, axis in region.values.items()
        }
        quantization = Quantization(
            calibration, nodes, self._quant_plan.tables - nodes.keys(), encodings, smoothed
        )
        try:
            visits = self._visits("check", self._checked, quantization)
            return Outcome(
                coloring, quantization, total_error(visits, calibration.outputs, self._shares)
            )
        except NpuccError as failure:
            if failure.diagnostics[0].code != Code.BAD_CALIBRATION:
                raise
            return Outcome(coloring, quantization, math.inf, failure.diagnostics[0].message)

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
            if outcome.error <= budget:
                return outcome
            baseline = baseline or self.check(calibration, wide)
            added = math.sqrt(max(outcome.error**2 - baseline.error**2, 0))
            if added <= budget and not outcome.failure:
                return outcome
            allowed *= 0.8 * budget / added if math.isfinite(added) else 0.25
        return baseline or self.check(calibration, wide)

    def _chooser(
        self, calibration: Calibration, wide: Coloring, costs: CostModel
    ) -> Callable[[float], PrecisionPlan]:
        """Make the function that gives the fastest plan within an estimated error."""
        plan, activations = wide.precisions, calibration.activations
        leaders = encoding_leaders(wide.nodes)
        number = {leader: n for n, leader in enumerate(dict.fromkeys(leaders.values()))}
        speedups = []
        for node in _on_npu(wide):
            slow, fast = (
                costs.npu_ns(node, plan.of(node)._replace(activation_bits=b)) for b in (16, 8)
            )
            needs = frozenset(number[leaders[v]] for v in computed_with(node) if plan.bits(v) != 8)
            speedups += [Speedup(slow - fast, needs)] if needs and slow > fast else []
        # Results stay wide: their rounding would reach the caller undiluted.
        closed = {leaders[v] for v in (*plan.activation_bits, *self._graph.outputs) if v in leaders}
        observed = dict.fromkeys(activations.leaders.values())
        narrow = {v: activations.encoding(v, 8) for v in observed if leaders[v] not in closed}
        errors: dict[int, float] = defaultdict(float)
        if speedups and narrow:
            visits = self._visits("measure", self._checked)
            for value, error in sensitivities(
                self._graph, visits, self._shares, narrow, self._resources
            ).items():
                errors[number[leaders[value]]] += error

        def choose(allowed: float) -> PrecisionPlan:
            chosen = narrow_within(speedups, errors, allowed**2)
            bits = {value: 8 for value, leader in leaders.items() if number[leader] in chosen}
            return replace(plan, activation_bits=plan.activation_bits | bits)

        return choose

    def warnings(self, outcome: Outcome) -> list[Diagnostic]:
        if outcome.failure:
            help = "keep the nodes that Python's choice depends on in float with --ignore"
            return [
                diagnostic(
                    Code.WRECKED, f"once quantized, the model fails on {outcome.failure}", help=help
                )
            ]
        if outcome.error <= WRECKED:
            return []
        few = self._checked[:2]
        growth = error_growth(
            self._visits("blame", few, outcome.quantization),
            self._visits("", few),
            outcome.quantization.calibration.activations.is_cut,
        )
        return [damage_warning(outcome.error, growth, self._options.quant)]

    def report(self, outcome: Outcome) -> QuantizationReport:
        quantization = outcome.quantization
        weights = quantization.weights()
        encodings = quantization.activations().values()
        return QuantizationReport(
            samples=len(self._samples),
            observer=self._options.observer,
            smoothed_regions=len(self._smoothed),
            weights=Counter(each.method for each in weights),
            corrected_biases=sum(len(each.biases) for each in weights),
            activations=Counter("per-token" if e.per_token else f"{e.bits}-bit" for e in encodings),
            checked_samples=len(self._checked),
            error=None if outcome.failure else float(f"{outcome.error:.4g}"),
        )


def _on_npu(coloring: Coloring) -> dict[Node, None]:
    return dict.fromkeys(node for node, device in coloring.devices.items() if device != HOST)
