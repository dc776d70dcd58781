"""What the user and the chip demand of a plan, and which demands conflict when there is none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from npucc.color.problem import UNLIMITED, Problem
from npucc.color.solver import NoPlan, find_any_plan


@dataclass(frozen=True)
class Demand:
    text: str  # as the user would say it
    tasks: tuple[int, ...] = ()
    devices: tuple[int, ...] | None = None  # the only ones that its tasks may have
    is_tie: bool = False
    max_segments: int | None = None
    capacities: tuple[int, ...] | None = None
    is_inherited: bool = False  # from another entry point's plan


def imposed(problem: Problem, demands: Sequence[Demand]) -> Problem:
    """`problem` under these demands and no others."""
    tasks = list(problem.tasks)
    for demand in demands:
        if demand.devices is not None:
            for index in demand.tasks:
                left = tuple(device for device in tasks[index].devices if device in demand.devices)
                tasks[index] = tasks[index]._replace(devices=left)
    unlimited = (UNLIMITED,) * len(problem.chips)
    return replace(
        problem,
        tasks=tasks,
        ties=[demand.tasks for demand in demands if demand.is_tie],
        max_segments=next((d.max_segments for d in demands if d.max_segments is not None), None),
        capacities=next((d.capacities for d in demands if d.capacities is not None), unlimited),
    )


def minimal_conflict(problem: Problem, demands: Sequence[Demand]) -> tuple[list[Demand], bool]:
    """Demands that have no plan together but have one without any one of them.

    The flag says whether it is proven that they have none; if not, the solver found none.
    """
    kept = list(demands)
    for demand in demands:
        rest = [other for other in kept if other is not demand]
        if isinstance(find_any_plan(imposed(problem, rest)), NoPlan):
            kept = rest
    verdict = find_any_plan(imposed(problem, kept))
    return kept, isinstance(verdict, NoPlan) and verdict.is_proven
