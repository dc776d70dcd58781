"""Topological orders worth splitting. They differ where branches run side by side."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import networkx as nx

from npucc.color.problem import Problem
from npucc_ir.graph import in_dependency_order

_SHUFFLED_DEPTH = 8  # branches that differ by less may change places


def topological_orders(problem: Problem, shuffles: int) -> Iterator[Sequence[int]]:
    """The problem's own order, and then others in which tied tasks stay side by side."""
    yield range(len(problem.tasks))
    if not problem.ties:
        yield from _orders(problem.predecessors, shuffles)
        return
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(len(problem.tasks)))
    graph.add_edges_from((t, u) for u, before in enumerate(problem.predecessors) for t in before)
    graph.add_edges_from(pair for tie in problem.ties for pair in pairwise([*tie, tie[0]]))
    condensed = nx.condensation(graph)
    place = {block: index for index, block in enumerate(nx.topological_sort(condensed))}
    members = [sorted(condensed.nodes[block]["members"]) for block in place]
    predecessors = [[place[earlier] for earlier in condensed.pred[block]] for block in place]
    for order in _orders(predecessors, shuffles):
        yield [task for block in order for task in members[block]]


def _orders(predecessors: Sequence[Sequence[int]], shuffles: int) -> Iterator[Sequence[int]]:
    tasks = range(len(predecessors))
    depth: list[float] = []
    for before in predecessors:
        depth.append(1 + max([depth[task] for task in before], default=0))
    yield _depth_first(predecessors, depth)
    if not shuffles:
        return
    height = [0] * len(tasks)
    for task in reversed(tasks):
        for earlier in predecessors[task]:
            height[earlier] = max(height[earlier], height[task] + 1)
    yield sorted(tasks, key=depth.__getitem__)
    yield sorted(tasks, key=height.__getitem__, reverse=True)
    generator = random.Random(0)
    for _ in range(shuffles):
        yield _depth_first(predecessors, [d + _SHUFFLED_DEPTH * generator.random() for d in depth])


def _depth_first(predecessors: Sequence[Sequence[int]], urgency: Sequence[float]) -> list[int]:
    """Order tasks after their operands, the most urgent first, so that branches stay whole."""

    def ranked(tasks: Iterable[int]) -> list[int]:
        return sorted(tasks, key=urgency.__getitem__)[::-1]

    return list(in_dependency_order(ranked(range(len(urgency))), lambda t: ranked(predecessors[t])))
