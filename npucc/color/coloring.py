"""Colors a graph: states the problem, solves it, and has the answer checked."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from npucc.color.checker import check_plan
from npucc.color.demands import Demand, imposed, minimal_conflict
from npucc.color.legality import Standing, assess, missing_operators
from npucc.color.likeness import prototypes
from npucc.color.memory import plan_memory
from npucc.color.problem import HOST, UNLIMITED, Plan, Problem, device_name
from npucc.color.solver import WORK, NoPlan, Solution, solve
from npucc.color.statement import aligned, state_problem
from npucc.options import Options
from npucc.precision import PrecisionPlan
from npucc.units import size
from npucc_ir.collector import collector_paused
from npucc_ir.diagnostics import Code, Diagnostic, Place, count, diagnostic, error
from npucc_ir.graph import Graph, Node, Value
from npucc_targets.cost import CostModel
from npucc_targets.schema import Target

_MAX_TOTAL_NS = 1 << 53  # the solvers' sums stay exact up to here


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
    # If there are any, the plan leaves out the demands that they name, so that there is a report.
    errors: list[Diagnostic]
    # `problem` is `unconstrained` under the `demands`.
    unconstrained: Problem
    demands: list[Demand]
    taken_bytes: Sequence[int] | None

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


@collector_paused()
def color(
    graph: Graph,
    costs: CostModel,
    options: Options,
    precisions: PrecisionPlan,
    has_host_kernel: Callable[[str], bool],
    state: Collection[Value] = (),
    taken_bytes: Sequence[int] | None = (),
    given: Mapping[Node, int] | None = None,
    assumed: Collection[str] = (),
) -> Coloring:
    """`state` are the inputs that persist, and `given` the devices that are already decided.

    `taken_bytes` is what each chip already holds; None for a graph that no chip will run.
    The NPU is taken to run whatever the selectors in `assumed` match.
    """
    nodes, target = graph.nodes, costs.target
    alike = prototypes(nodes)
    standings = assess(alike, target, options, precisions.ignored, has_host_kernel, assumed)
    errors = missing_operators(standings, target, options.strict)
    values = [*graph.inputs, *(value for node in nodes for value in node.results)]
    legal = [standing.legal or (HOST,) for standing in standings.values()]
    unconstrained = replace(
        state_problem(alike, values, legal, costs, precisions, state),
        capacities=(UNLIMITED,) * options.chips,
    )
    _require_countable(unconstrained, target)
    demands = _given_demands(standings, given) if given else _user_demands(standings, options)
    demands += [] if taken_bytes is None else [_memory_demand(target, options, taken_bytes)]
    is_greedy = options.allocator == "greedy"
    while True:
        problem = imposed(unconstrained, demands)
        solution = solve(problem, work=0 if is_greedy else WORK)
        if not isinstance(solution, NoPlan):
            break
        conflict, is_proven = minimal_conflict(unconstrained, demands)
        errors.append(_conflict_error(conflict, is_proven, nodes, standings))
        demands.remove(conflict[0])
    chosen = solution.greedy if is_greedy else solution.best
    plan = chosen if isinstance(chosen, Plan) else plan_memory(problem, chosen)
    _require_valid(problem, plan)
    return Coloring(
        nodes,
        values,
        standings,
        precisions,
        problem,
        solution,
        plan,
        errors,
        unconstrained,
        demands,
        taken_bytes,
    )


def _given_demands(standings: Mapping[Node, Standing], given: Mapping[Node, int]) -> list[Demand]:
    for node in given:
        standings[node].is_given = True
    return [
        Demand(
            f"the decode step's share of {device_name(device)}",
            tuple(index for index, node in enumerate(standings) if given.get(node) == device),
            (device,),
            is_inherited=True,
        )
        for device in sorted(set(given.values()))
    ]


def _require_countable(problem: Problem, target: Target) -> None:
    total_ns = sum(task.host_ns + task.npu_ns + problem.launch_ns for task in problem.tasks)
    if total_ns + sum(flow.transfer_ns for flow in problem.flows) > _MAX_TOTAL_NS:
        message = f"by the figures of {target.name}, one call of this model would take months"
        raise error(Code.BAD_TARGET, message, help="check the units of the target's rates")


def _user_demands(standings: Mapping[Node, Standing], options: Options) -> list[Demand]:
    """A node that its own pins leave no device has its error already, and is left unpinned."""
    placeable = [(i, s) for i, s in enumerate(standings.values()) if s.pins and s.devices]
    demands = [
        Demand(
            f"--pin {pin}",
            tuple(index for index, standing in placeable if pin in standing.pins),
            tuple(filter(pin.allows, range(1 + options.chips))),
        )
        for pin in dict.fromkeys(options.pin)
    ]
    demands += [
        Demand(
            f"--tie {tie}",
            tuple(i for i, standing in enumerate(standings.values()) if tie in standing.ties),
            is_tie=True,
        )
        for tie in dict.fromkeys(options.tie)
    ]
    if (limit := options.max_segments) is not None:
        demands.append(Demand(f"--max-segments {limit}", max_segments=limit))
    return demands


def _memory_demand(target: Target, options: Options, taken_bytes: Sequence[int]) -> Demand:
    whole = min(round(target.npu.memory_gib.value * 2**30), UNLIMITED)
    taken = [*taken_bytes, *[0] * options.chips][: options.chips]
    each = f" on each of {options.chips} chips" if options.chips > 1 else ""
    return Demand(
        f"{target.name}'s {size(whole)} of memory{each} ({target.npu.memory_gib.basis})",
        capacities=tuple(max(0, whole - nbytes) for nbytes in taken),
    )


def _conflict_error(
    conflict: Sequence[Demand],
    is_proven: bool,
    nodes: Sequence[Node],
    standings: Mapping[Node, Standing],
) -> Diagnostic:
    """Shows one node for each demand, and for a tie also one that the NPU refuses."""
    shown = [nodes[task] for demand in conflict for task in demand.tasks[:1]]
    for demand in conflict:
        refused = (nodes[t] for t in demand.tasks if standings[nodes[t]].legal == (HOST,))
        shown += list(refused)[:1]
    *others, last = (demand.text for demand in conflict)
    demanded = f"{', '.join(others)} and {last}" if others else last
    if is_proven:
        message = f"{count(len(conflict), 'demand')} can't be met together: {demanded}"
    else:
        message = f"within its work limit the allocator found no plan that meets {demanded}"
    remedy = "without any one of them, the others can be met"
    if any(demand.capacities for demand in conflict):
        remedy += "; more --chips or a narrower --quant make room"
    places = (Place.of(node, standings[node].remarks()) for node in dict.fromkeys(shown))
    return diagnostic(Code.CONFLICT, message, help=remedy, places=places)


def _require_valid(problem: Problem, plan: Plan) -> None:
    if faults := check_plan(problem, plan):
        details = "; ".join(map(str, faults[:3]))
        raise error(Code.INTERNAL, f"the checker rejected the allocator's plan: {details}")
