"""The minimum cut that relaxes the problem: launches are charged along one chain of tasks only.

Each time a chain of dependent tasks enters the NPU, any schedule needs another segment. So the
cut's value is a lower bound, whichever chain is taken, and its coloring is a good candidate.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from ortools.graph.python import max_flow

from npucc.color.problem import HOST, NPU, Problem
from npucc.color.schedule import stages


def critical_chain(problem: Problem, devices: Sequence[int]) -> list[int]:
    """The path that needs the most segments under `devices`, and of those the longest."""
    stage = stages(problem, devices)
    rank: list[tuple[int, int]] = []
    parent: list[int | None] = []
    for task, before in enumerate(problem.predecessors):
        best = max(before, key=rank.__getitem__, default=None)
        parent.append(best)
        rank.append((stage[task], 1 if best is None else rank[best][1] + 1))
    chain = []
    last = max(range(len(rank)), key=rank.__getitem__, default=None)
    while last is not None:
        chain.append(last)
        last = parent[last]
    return chain[::-1]


def minimum_cut(problem: Problem, chain: Sequence[int]) -> tuple[list[int], int]:
    """A coloring, and a lower bound on the cost of every plan. The source's side is the NPU."""
    count = len(problem.tasks)
    npu, host = count, count + 1
    never = 1 + sum(task.host_ns + task.npu_ns + problem.launch_ns for task in problem.tasks)
    never += sum(flow.transfer_ns for flow in problem.flows)
    # An arc (a, b, c) costs c when a is on the NPU and b on the host.
    arcs: list[tuple[int, int, int]] = [(npu, host, 0)]
    for index, task in enumerate(problem.tasks):
        arcs.append((npu, index, task.host_ns if HOST in task.devices else never))
        arcs.append((index, host, task.npu_ns if NPU in task.devices else never))
    arcs += [(task, before, problem.launch_ns) for before, task in pairwise([host, *chain])]
    spare = count + 2
    for flow in problem.flows:
        producer = host if flow.producer is None else flow.producer
        consumers = [*flow.consumers, *[host] * flow.is_output]
        if len(consumers) == 1:
            arcs += [
                (producer, consumers[0], flow.transfer_ns),
                (consumers[0], producer, flow.transfer_ns),
            ]
        elif consumers:  # a spare vertex for each direction makes all consumers share one transfer
            down, up, spare = spare, spare + 1, spare + 2
            arcs += [(producer, down, flow.transfer_ns), (up, producer, flow.transfer_ns)]
            arcs += [(down, consumer, never) for consumer in consumers]
            arcs += [(consumer, up, never) for consumer in consumers]

    network = max_flow.SimpleMaxFlow()
    network.add_arcs_with_capacity(*np.array(arcs, dtype=np.int64).T)
    if network.solve(npu, host) != network.OPTIMAL:
        raise OverflowError("the costs are too large for a minimum cut")
    on_npu = set(network.get_source_side_min_cut())
    return [NPU if task in on_npu else HOST for task in range(count)], network.optimal_flow()
