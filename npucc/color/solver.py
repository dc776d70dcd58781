"""The allocators: greedy, and minimum cuts followed by CP-SAT."""

from __future__ import annotations

from dataclasses import dataclass

from npucc.color.cut import critical_chain, minimum_cut
from npucc.color.exact import solve_exactly
from npucc.color.problem import Problem, Schedule
from npucc.color.schedule import schedule

_CUT_ROUNDS = 4
# Up to this size CP-SAT closes any gap. On a larger problem it is called for a wide gap only.
_SMALL_TASKS = 64
_WIDE_GAP = 0.01
_MAX_EXACT_TASKS = 5000


@dataclass(frozen=True)
class Solution:
    best: Schedule
    greedy: Schedule  # every task on the NPU if it may be
    lower_bound_ns: int


def solve(problem: Problem) -> Solution:
    greedy = latest = schedule(problem, [max(task.devices) for task in problem.tasks])
    reluctant = schedule(problem, [min(task.devices) for task in problem.tasks])
    best = min(reluctant, greedy, key=_cost)
    bound = 0
    for _ in range(_CUT_ROUNDS):
        devices, value = minimum_cut(problem, critical_chain(problem, latest.devices))
        latest = schedule(problem, devices)
        best, bound = min(best, latest, key=_cost), max(bound, value)
        if bound == best.cost_ns:
            return Solution(best, greedy, bound)
    size, gap = len(problem.tasks), 1 - bound / best.cost_ns
    if size <= _SMALL_TASKS or (gap > _WIDE_GAP and size <= _MAX_EXACT_TASKS):
        devices, value = solve_exactly(problem, best.devices)
        best, bound = min(best, schedule(problem, devices), key=_cost), max(bound, value)
    return Solution(best, greedy, bound)


def _cost(plan: Schedule) -> int:
    return plan.cost_ns
