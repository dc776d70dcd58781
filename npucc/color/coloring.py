"""Colors a graph: states the problem, solves it, and has the answer checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from npucc.color.checker import check_plan
from npucc.color.legality import Standing, assess, missing_operators
from npucc.color.problem import HOST, Flow, Plan, Problem, Task
from npucc.color.solver import Solution, solve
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


def color(
    graph: Graph,
    costs: CostModel,
    options: Options,
    precisions: PrecisionPlan,
    has_host_kernel: Callable[[str], bool],
) -> Coloring:
    nodes = graph.nodes
    standings = assess(nodes, costs.target, options.pin, precisions.ignored, has_host_kernel)
    errors = missing_operators(standings, costs.target, options.strict)
    values = [*graph.inputs, *(value for node in nodes for value in node.results)]
    position = {node: index for index, node in enumerate(nodes)}
    tasks = [
        Task(
            costs.host_ns(node),
            costs.npu_ns(node, precisions.of(node)),
            standings[node].devices or (HOST,),
        )
        for node in nodes
    ]
    flows = [
        Flow(
            position[value.producer] if value.producer else None,
            tuple(sorted(position[user] for user in value.users)),
            bool(value.output_slots),
            costs.transfer_ns(value, precisions.bits(value)),
        )
        for value in values
    ]
    problem = Problem(tasks, flows, costs.launch_ns)
    solution = solve(problem)
    plan = solution.greedy if options.allocator == "greedy" else solution.best
    if faults := check_plan(problem, plan):
        raise error(
            Code.INTERNAL, f"the checker rejected the allocator's plan: {'; '.join(faults[:3])}"
        )
    return Coloring(nodes, values, standings, precisions, problem, solution, plan, errors)
