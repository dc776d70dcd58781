"""Allocates the profiled graphs of github.com/msr-fiddle/dnn-partitioning, beside two peers.

    python tools/outside_graphs.py FOLDER

The objective is npucc's, not the paper's: the sum of node and transfer times. The peers are
greedy, and the best split of a topological order into one stretch for each device, over several
orders, found here with code that the allocator doesn't use.
"""

from __future__ import annotations

import json
import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import networkx as nx

from npucc.color.checker import check_plan
from npucc.color.memory import plan_memory
from npucc.color.problem import Flow, Problem, Task
from npucc.color.solver import Solution, solve
from npucc.core.devices import HOST


def _ns(milliseconds: float) -> int:
    return round(milliseconds * 1e6)


def read_problem(path: Path) -> Problem:
    data = json.loads(path.read_text())
    by_id = {node["id"]: node for node in data["nodes"]}
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(by_id)
    graph.add_edges_from((edge["sourceId"], edge["destId"]) for edge in data["edges"])
    place = {node: index for index, node in enumerate(nx.lexicographical_topological_sort(graph))}
    everywhere = tuple(range(1 + data["maxFPGAs"]))
    tasks, classes = [], defaultdict(list)
    for index, node in enumerate(by_id[each] for each in place):
        devices = everywhere if node["supportedOnFpga"] else (HOST,)
        tasks.append(Task(_ns(node["cpuLatency"]), _ns(node["fpgaLatency"]), devices, (index,)))
        if "colorClass" in node:
            classes[node["colorClass"]].append(index)
    costs = {edge["sourceId"]: _ns(edge["cost"]) for edge in data["edges"]}
    return Problem(
        tasks,
        [
            Flow(place[node], tuple(sorted(place[user] for user in graph[node])), False, cost)
            for node, cost in costs.items()
        ],
        launch_ns=0,
        capacities=(int(data["maxSizePerFPGA"]),) * data["maxFPGAs"],
        weights=[int(by_id[node]["size"]) for node in place],
        ties=[tuple(members) for members in classes.values() if len(members) > 1],
    )


def _orders(problem: Problem) -> Iterator[Sequence[int]]:
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(len(problem.tasks)))
    graph.add_edges_from((t, u) for u, before in enumerate(problem.predecessors) for t in before)
    yield range(len(problem.tasks))
    graph.add_edges_from(pair for tie in problem.ties for pair in pairwise([*tie, tie[0]]))
    blocks = nx.condensation(graph)  # tied tasks stay side by side
    for order in (
        nx.topological_sort(blocks),
        nx.dfs_postorder_nodes(blocks.reverse()),
        reversed(list(nx.topological_sort(blocks.reverse()))),
        reversed(list(nx.dfs_postorder_nodes(blocks))),
    ):
        yield [task for block in order for task in sorted(blocks.nodes[block]["members"])]


def best_contiguous_ns(problem: Problem, order: Sequence[int]) -> float:
    """Each chip takes one stretch of `order`, and the host what is between them."""
    stretches = [list(_stretches(problem, order, start)) for start in range(len(order))]
    best = [0.0] + [math.inf] * len(order)  # for each prefix, with the chips so far
    for _ in problem.chips:
        more = best.copy()
        for start, task in enumerate(order):
            best[start + 1] = min(best[start + 1], best[start] + problem.tasks[task].host_ns)
            more[start + 1] = min(more[start + 1], more[start] + problem.tasks[task].host_ns)
            for stop, cost in stretches[start]:
                more[stop] = min(more[stop], best[start] + cost)
        best = more
    return best[-1]


def _stretches(problem: Problem, order: Sequence[int], start: int) -> Iterator[tuple[int, int]]:
    """The stop and cost of each stretch from `start` that fits a chip and splits no tie."""
    tie_of = {task: tie for tie in problem.ties for task in tie}
    ends_inside, members_inside = Counter[int](), Counter[tuple[int, ...]]()
    cost = held = split_ties = 0
    for stop, index in enumerate(order[start:], start + 1):
        task = problem.tasks[index]
        held += sum(problem.weights[weight] for weight in task.weights)
        if held > min(problem.capacities) or task.devices == (HOST,):
            return
        cost += task.npu_ns
        for number in problem.touched[index]:
            flow = problem.flows[number]
            ends_inside[number] += 1
            opened, closed = ends_inside[number] == 1, ends_inside[number] > len(flow.consumers)
            cost += flow.transfer_ns * (opened - closed)
        if tie := tie_of.get(index):
            members_inside[tie] += 1
            split_ties += (members_inside[tie] == 1) - (members_inside[tie] == len(tie))
        if not split_ties:
            yield stop, cost


def main(folder: str) -> None:
    print("| graph | nodes | chips | npucc, ms | contiguous, ms | greedy, ms | gain | gap | time |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for path in sorted(Path(folder).glob("*.json")):
        problem, started = read_problem(path), time.perf_counter()
        found = solve(problem)
        seconds = time.perf_counter() - started
        if not isinstance(found, Solution) or check_plan(problem, plan_memory(problem, found.best)):
            sys.exit(f"{path.name} got no valid plan")
        contiguous = min(best_contiguous_ns(problem, order) for order in _orders(problem))
        cost, greedy = found.best.cost_ns, found.greedy.cost_ns
        print(
            f"| {path.stem} | {len(problem.tasks)} | {len(problem.chips)} | {cost / 1e6:.1f}"
            f" | {contiguous / 1e6:.1f} | {greedy / 1e6:.1f} | {1 - cost / greedy:.1%}"
            f" | {found.gap:.1%} | {seconds:.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
