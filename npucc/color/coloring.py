"""Colors a graph: states the problem, solves it, and has the answer checked."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from npucc.color.checker import check_plan
from npucc.color.legality import Standing, assess, missing_operators
from npucc.color.memory import plan_memory
from npucc.color.problem import HOST, UNLIMITED, Plan, Problem
from npucc.color.solver import Solution, solve
from npucc.color.statement import aligned, state_problem
from npucc.options import Options
from npucc.precision import PrecisionPlan
from npucc_ir.diagnostics import Code, Diagnostic, error
from npucc_ir.graph import Graph, Node, Value
from npucc_targets.cost import CostModel


@dataclass
class Coloring:
    """Task i of the problem is `nodes[i]`, and flow i is `values[i]`."""

    nodes: list[Node]
    values: list[Value]
    standings: dict[Node, Standing]
    precisions: PrecisionPlan
    problem: Problem
    solution: Solution
    plan: Plan
    # If there are any, the nodes that they name stand on the host so that the rest has a report.
    errors: list[Diagnostic]

    def in_own_types(self) -> Coloring:
        """The same schedule, with slots for unquantized tensors. No chip need hold those."""
        flows = [
            flow._replace(nbytes=aligned(value.type.nbytes))
            for flow, value in zip(self.problem.flows, self.values, strict=True)
        ]
        capacities = (UNLIMITED,) * len(self.problem.chips)
        problem = replace(self.problem, flows=flows, capacities=capacities)
        plan = plan_memory(problem, self.plan)
        _require_valid(problem, plan)
        return replace(self, problem=problem, plan=plan)


def color(
    graph: Graph,
    costs: CostModel,
    options: Options,
    precisions: PrecisionPlan,
    has_host_kernel: Callable[[str], bool],
    state: Collection[Value] = (),
) -> Coloring:
    nodes = graph.nodes
    standings = assess(nodes, costs.target, options.pin, precisions.ignored, has_host_kernel)
    errors = missing_operators(standings, costs.target, options.strict)
    values = [*graph.inputs, *(value for node in nodes for value in node.results)]
    problem = state_problem(nodes, values, costs, precisions, state)
    problem = replace(
        problem,
        tasks=[
            task._replace(devices=standings[node].devices or (HOST,))
            for task, node in zip(problem.tasks, nodes, strict=True)
        ],
        max_segments=options.max_segments,
    )
    solution = solve(problem)
    plan = plan_memory(problem, solution.greedy if options.allocator == "greedy" else solution.best)
    _require_valid(problem, plan)
    return Coloring(nodes, values, standings, precisions, problem, solution, plan, errors)


def _require_valid(problem: Problem, plan: Plan) -> None:
    if faults := check_plan(problem, plan):
        details = "; ".join(map(str, faults[:3]))
        raise error(Code.INTERNAL, f"the checker rejected the allocator's plan: {details}")
