"""The best valid plan so far, and the best bound."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from npucc.color.memory import plan_memory
from npucc.color.min_cut import Mask
from npucc.color.problem import Plan, Problem, Schedule
from npucc.color.repair import Placer, first_fit, fitted


class Incumbent:
    def __init__(self, problem: Problem, tolerance: float) -> None:
        self.problem = problem
        self.tolerance = tolerance
        self.best: Schedule | None = None
        self.bound_ns = 0
        self.is_infeasible = False  # proven so

    @property
    def is_settled(self) -> bool:
        if self.best is None:
            return self.is_infeasible
        return self.best.cost_ns - self.bound_ns <= self.tolerance * self.bound_ns

    def plan(self) -> Plan | None:
        """The best schedule with its memory plan, which is made only when it is needed."""
        if self.best is not None and not isinstance(self.best, Plan):
            self.best = plan_memory(self.problem, self.best)
        return self.best

    def raise_bound(self, bound_ns: int) -> None:
        self.bound_ns = max(self.bound_ns, bound_ns)

    def offer(self, place: Placer) -> bool:
        """Keep the plan that `place` gives if it is better, and say whether it was."""
        found = fitted(self.problem, place, self.best.cost_ns if self.best else None)
        self.best = found or self.best
        return found is not None

    def offer_coloring(self, devices: Sequence[int]) -> bool:
        return self.offer(lambda reserves: None if any(reserves) else devices)

    def offer_wish(self, on_npu: Mask) -> bool:
        return self.offer(partial(first_fit, self.problem, on_npu))
