"""What the user and the chip demand of a plan, and which demands conflict when there is none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from npucc.color.problem import UNLIMITED, Problem
from npucc.color.solver import NoPlan, find_any_plan


@dataclass(frozen=True)
class Constraint:
    text: str  # as the user would say it
    tasks: tuple[int, ...] = ()
    devices: tuple[int, ...] | None = None  # the only ones that its tasks may have
    is_tie: bool = False
    max_segments: int | None = None
    capacities: tuple[int, ...] | None = None
    is_inherited: bool = False  # from another entry point's plan


def constrained(problem: Problem, constraints: Sequence[Constraint]) -> Problem:
    """Put `problem` under these constraints and no others."""
    tasks = list(problem.tasks)
    for constraint in constraints:
        if constraint.devices is not None:
            for index in constraint.tasks:
                left = tuple(
                    device for device in tasks[index].devices if device in constraint.devices
                )
                tasks[index] = tasks[index]._replace(devices=left)
    unlimited = (UNLIMITED,) * len(problem.chips)
    return replace(
        problem,
        tasks=tasks,
        ties=[constraint.tasks for constraint in constraints if constraint.is_tie],
        max_segments=next(
            (d.max_segments for d in constraints if d.max_segments is not None), None
        ),
        capacities=next((d.capacities for d in constraints if d.capacities is not None), unlimited),
    )


def minimal_conflict(
    problem: Problem, constraints: Sequence[Constraint]
) -> tuple[list[Constraint], bool]:
    """Find constraints that have no plan together, but have one without any one of them.

    The flag says whether it is proven that they have none; if not, the solver found none.
    """
    kept = list(constraints)
    for constraint in constraints:
        rest = [other for other in kept if other is not constraint]
        if isinstance(find_any_plan(constrained(problem, rest)), NoPlan):
            kept = rest
    verdict = find_any_plan(constrained(problem, kept))
    return kept, isinstance(verdict, NoPlan) and verdict.is_proven
