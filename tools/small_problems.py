"""Compares the allocator with brute force on seeded random problems.

    python tools/small_problems.py [COUNT]

Brute force tries every coloring, and prices it with code that the allocator doesn't use.
"""

from __future__ import annotations

import random
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import product

from npucc.color.checker import check_plan
from npucc.color.memory import plan_memory
from npucc.color.problem import UNLIMITED, Flow, Problem, Task
from npucc.color.schedule import schedule
from npucc.color.solver import NoPlan, solve
from npucc.core.devices import HOST


def random_problem(seed: int, size: int | None = None) -> Problem:
    """Any mix of chips, pins, ties, shared weights, state, capacities and a segment limit."""
    draw = random.Random(seed)
    chips = draw.choice([1, 1, 2, 3])
    count = size or draw.randint(2, {1: 9, 2: 6, 3: 5}[chips])
    everywhere = tuple(range(chips + 1))
    narrow = [(HOST,), (HOST,), everywhere[1:], (draw.choice(everywhere),)][: 2 if size else 4]
    weights = [draw.randint(1, 20) for _ in range(count)]
    tasks = [
        Task(
            draw.randint(0, 100),
            draw.randint(0, 25),
            draw.choice(narrow) if draw.random() < 0.3 else everywhere,
            tuple(sorted(draw.sample(range(count), draw.randint(0, 2)))),
        )
        for _ in range(count)
    ]
    largest_tensor = draw.choice([0, 6])
    flows = []
    for producer in [None, None, *range(count), *draw.sample(range(count), 1)]:
        first = 0 if producer is None else producer + 1
        later = range(first, min(count, first + 6))
        consumers = tuple(sorted(draw.sample(later, min(len(later), draw.randint(1, 2)))))
        is_output = draw.random() < (0.1 if consumers else 0.9)
        is_state = producer is None and draw.random() < 0.3
        nbytes, cost = draw.randint(0, largest_tensor), draw.randint(1, 15)
        flows.append(Flow(producer, consumers, is_output, cost, nbytes, is_state, "f32", "i8"))
    most = 20 + 12 * count // chips
    return Problem(
        tasks,
        flows,
        launch_ns=draw.choice([0, 5, 30]),
        capacities=tuple(
            draw.randint(most // 4, most) if seed % 3 else UNLIMITED for _ in range(chips)
        ),
        weights=weights,
        ties=[tuple(draw.sample(range(count), 2)) for _ in range(draw.choice([0, 0, 1, 2]))],
        max_segments=draw.choice([None, None, 1, 2, 3]),
    )


def brute_force(problem: Problem) -> int | None:
    """The least cost of any coloring that meets the constraints."""
    priced = []
    for devices in product(*(task.devices for task in problem.tasks)):
        if all(len({devices[task] for task in tie}) == 1 for tie in problem.ties):
            launches = _fewest_launches(problem, devices)
            if problem.max_segments is None or launches <= problem.max_segments:
                priced.append((_cost(problem, devices) + launches * problem.launch_ns, devices))
    # What activations need depends on their layout: that is the planner's, judged by the checker.
    for cost, devices in sorted(priced):
        if not check_plan(problem, plan_memory(problem, schedule(problem, devices))):
            return cost
    return None


def _cost(problem: Problem, devices: Sequence[int]) -> int:
    cost = sum(
        task.npu_ns if device else task.host_ns
        for task, device in zip(problem.tasks, devices, strict=True)
    )
    for flow in problem.flows:
        ends = {devices[task] for task in flow.consumers} | ({HOST} if flow.is_output else set())
        ends.add(HOST if flow.producer is None else devices[flow.producer])
        cost += flow.transfer_ns * len(ends - {HOST}) * (len(ends) > 1)
    return cost


def _fewest_launches(problem: Problem, devices: Sequence[int]) -> int:
    needs = [
        {f.producer for f in problem.flows if task in f.consumers and f.producer is not None}
        for task in range(len(devices))
    ]

    def run(done: frozenset[int], device: int) -> frozenset[int]:
        for task, needed in enumerate(needs):
            if devices[task] == device and needed <= done:
                done |= {task}
        return done

    launches, reached = 0, {run(frozenset(), HOST)}
    while all(len(done) < len(devices) for done in reached):
        reached = {run(run(done, chip), HOST) for done in reached for chip in problem.chips}
        launches += 1
    return launches


def verdict(problem: Problem) -> str:
    """How the allocator's answer compares. Any verdict in capitals is a fault."""
    found, optimum = solve(problem), brute_force(problem)
    if isinstance(found, NoPlan):
        return "no plan exists" if optimum is None else "MISSED A PLAN"
    if any(check_plan(problem, plan_memory(problem, s)) for s in (found.best, found.greedy)):
        return "REJECTED BY THE CHECKER"
    cost = found.best.cost_ns
    if cost != optimum or not found.lower_bound_ns <= cost <= found.greedy.cost_ns:
        return "NOT THE OPTIMUM"
    return "equal, and proven" if found.gap == 0 else "equal, with a gap left"


def main(count: int = 5000) -> int:
    verdicts = Counter[str]()
    for seed in range(count):
        verdicts[found := verdict(random_problem(seed))] += 1
        if found.isupper():
            print(f"seed {seed}: {found}")
    for found, times in verdicts.most_common():
        print(f"{times:6}  {found}")
    return any(found.isupper() for found in verdicts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
