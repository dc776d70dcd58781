"""A colored entry point that questions can be put to. Its graph is read only when one needs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from npucc.artifact.container import ArtifactFile
from npucc.color.grounds import Grounds
from npucc.core.report import Report
from npucc.options.config import Config
from npucc_ir.diagnostics import Code, Diagnostic, diagnostic
from npucc_targets.loading import load_target

if TYPE_CHECKING:
    from npucc.color.coloring import Coloring


@dataclass
class Case:
    report: Report
    read_grounds: Callable[[], Grounds]

    @staticmethod
    def of_artifact(file: ArtifactFile) -> Case:
        def read_grounds() -> Grounds:
            inputs = file.coloring_inputs
            return Grounds(file.graph, file.target, file.options(inputs.options), inputs)

        return Case(file.report, read_grounds)

    @staticmethod
    def solved(grounds: Grounds) -> Case:
        from npucc.color.recolor import recolor
        from npucc.color.report import build_report

        coloring, options = recolor(grounds), grounds.options
        report = build_report(coloring, options.cost_model(grounds.target), options, [])
        case = Case(report, lambda: grounds)
        case.coloring = coloring
        return case

    @cached_property
    def grounds(self) -> Grounds:
        return self.read_grounds()

    @cached_property
    def coloring(self) -> Coloring:
        from npucc.color.recolor import recolor

        return recolor(self.grounds)

    def reproduced(self) -> Case:
        """The case as this version of npucc colors it, which its other answers compare with."""
        if self.coloring.plan.cost_ns / 1e3 == self.report.summary.estimated_us:
            return self
        return Case.solved(self.grounds).noting(
            "this version of npucc colors the artifact's graph otherwise than the one that"
            " compiled it; the figures are this version's"
        )

    def unbound(self) -> Case:
        """The case placed on its own: following the decode step leaves no freedom."""
        if not (inputs := self.grounds.inputs).given:
            return self.reproduced()
        freed = self.grounds._replace(inputs=inputs.model_copy(update={"given": {}}))
        return Case.solved(freed).noting(
            f"{self.report.entry} follows the decode step's placement; here it is placed on its own"
        )

    def what_if(self, changes: Mapping[str, Any], assumed: Sequence[str]) -> Case:
        """Color the same graph and precisions under other options. Pins and ties are added."""
        graph, target, options, inputs, _ = self.grounds
        asked = Config.of(**changes)
        update = {name: getattr(asked, name) for name in changes if name != "target"}
        repinned = {pin.selector for pin in asked.pin}
        update["pin"] = (*(pin for pin in options.pin if pin.selector not in repinned), *asked.pin)
        update["tie"] = (*options.tie, *asked.tie)
        other = load_target(asked.target) if "target" in changes else target
        if other != target:
            update["dynamic_activations"] = update["channel_scales"] = None
            if options.core_mode not in other.core_modes:
                update.setdefault("core_mode", None)
        options = options.model_copy(update=update)
        case = Case.solved(Grounds(graph, other, options, inputs, assumed))
        case.report.diagnostics += self.caveats
        if (other.native, other.constraints) != (target.native, target.constraints):
            case.noting(
                f"the graph was legalized for {target.name}; a compile for {other.name} may rewrite"
                " other operators"
            )
        return case

    @property
    def caveats(self) -> list[Diagnostic]:
        return [each for each in self.report.diagnostics if each.code == Code.WHAT_IF_CAVEAT]

    def noting(self, caveat: str) -> Case:
        self.report.diagnostics.append(diagnostic(Code.WHAT_IF_CAVEAT, caveat))
        return self
