"""Settles what ties imply before the search begins."""

from __future__ import annotations

from dataclasses import replace

from networkx.utils import UnionFind

from npucc.color.problem import Problem


def with_ties_closed(problem: Problem) -> Problem:
    """Merge ties that overlap, and leave their tasks only the devices that all may have."""
    if not problem.ties:
        return problem
    sets: UnionFind[int] = UnionFind()
    for tie in problem.ties:
        sets.union(*tie)
    ties = sorted(tuple(sorted(tie)) for tie in sets.to_sets() if len(tie) > 1)
    tasks = list(problem.tasks)
    for tie in ties:
        shared = tuple(sorted(set.intersection(*(set(tasks[task].devices) for task in tie))))
        for task in tie:
            tasks[task] = tasks[task]._replace(devices=shared)
    return replace(problem, tasks=tasks, ties=ties)


def groups(problem: Problem) -> list[tuple[int, ...]]:
    """For each task, the tasks that move with it, itself included. The ties must be closed."""
    found: list[tuple[int, ...]] = [(task,) for task in range(len(problem.tasks))]
    for tie in problem.ties:
        for task in tie:
            found[task] = tie
    return found
