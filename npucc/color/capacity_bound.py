"""A lower bound for chips that are full, where every byte of activations displaces a weight.

A chip could make room by leaving out the tasks with the largest activations, and a pool of chips
seems to do that for free. A real chip then sends their tensors over its link. So chips are put in
classes by the largest task that they run: each class has less room than the next, and pays less
on its link for each byte that it holds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from npucc.color.min_cut import Network
from npucc.color.problem import Problem, Task
from npucc.color.relaxation import rooms
from npucc.core.devices import HOST, NPU

_CLASSES = 4
# The pooled cut counts this share of each transfer and launch, and the tolls count the rest.
_POOLED_SHARE = Fraction(7, 10)
_TOLL_ROUNDS = 6


class _Class(NamedTuple):
    working_bytes: int  # of the largest task that such a chip may run
    room: int  # for weights and state
    toll_ns: Fraction  # the least that its transfers and launches cost, for each byte held


def capacity_bound_ns(problem: Problem, chain: Sequence[int], prices: Sequence[Fraction]) -> int:
    """The least bound over the classes that the largest chip may have, each at its best price."""
    working, capacity = problem.working_bytes, max(problem.capacities)
    sizes = {n for n, task in zip(working, problem.tasks, strict=True) if task.devices[-1] != HOST}
    *larger, rest = sorted(sizes | {0}, reverse=True)[:_CLASSES]
    most = max(rooms(problem))
    classes = [_Class(n, max(0, min(most, capacity - n)), _toll(problem, chain, n)) for n in larger]
    classes.append(_Class(rest, most, _toll(problem, chain, rest)))
    return min(_bound(problem, chain, classes[n:], prices) for n in range(len(classes)))


def _bound(
    problem: Problem, chain: Sequence[int], classes: Sequence[_Class], prices: Sequence[Fraction]
) -> int:
    """The bound if one chip is of the first class, and each other of the class that gains most."""
    up, down = _POOLED_SHARE.as_integer_ratio()
    tasks = [
        task._replace(devices=(HOST,))
        if nbytes > classes[0].working_bytes and task.devices[0] == HOST
        else task
        for task, nbytes in zip(problem.tasks, problem.working_bytes, strict=True)
    ]
    flows = [flow._replace(transfer_ns=flow.transfer_ns * up // down) for flow in problem.flows]
    network = Network(replace(problem, tasks=tasks, flows=flows, ties=()))
    bounds = []
    for price in (Fraction(0), *prices):
        _, value = network.cut([chain], problem.launch_ns * up // down, price)
        gains = [
            max(Fraction(0), price - (1 - _POOLED_SHARE) * c.toll_ns) * c.room for c in classes
        ]
        bounds.append(value - gains[0] - (len(problem.chips) - 1) * max(gains))
    return math.ceil(max(bounds))


def _toll(problem: Problem, chain: Sequence[int], working_bytes: int) -> Fraction:
    """The least ratio of link cost to bytes held, over sets of small tasks (Dinkelbach's method).

    The ratio is lowered to that of any set which gains at it, until none does.
    """
    held = [0] * len(problem.tasks)
    for nbytes, users in problem.holdings:
        for user in users:
            held[user] += nbytes  # too many if it is shared, which only lowers the toll
    may_run = [
        task.devices[-1] != HOST and nbytes <= working_bytes
        for task, nbytes in zip(problem.tasks, problem.working_bytes, strict=True)
    ]
    everything = sum(nbytes for nbytes, may in zip(held, may_run, strict=True) if may)
    dearest = sum(flow.transfer_ns for flow in problem.flows) + problem.launch_ns * len(chain)
    toll = Fraction(dearest + 1, max(1, everything))
    for _ in range(_TOLL_ROUNDS):
        gains = [
            math.ceil(toll * n) if n and may else 0 for n, may in zip(held, may_run, strict=True)
        ]
        tasks = [
            Task(gain, 0, (HOST, NPU) if may else (HOST,))
            for gain, may in zip(gains, may_run, strict=True)
        ]
        network = Network(replace(problem, tasks=tasks, ties=()))
        chosen, value = network.cut([chain], problem.launch_ns, Fraction(0))
        if value == sum(gains):
            return toll
        link_ns = value - sum(gain for gain, on in zip(gains, chosen, strict=True) if not on)
        # A nanosecond less for each task makes up for rounding the gains up.
        taken = [nbytes for nbytes, on in zip(held, chosen, strict=True) if on and nbytes]
        toll = Fraction(max(0, link_ns - len(taken)), sum(taken))
    return Fraction(0)
