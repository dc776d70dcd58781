"""Chooses the activations to hold in 8 bits: the most time won within a budget of error.

A node gets faster only if all the tensors that it computes with are narrow. At a given price of
error that is a closure problem, which a minimum cut solves; the price is found by bisection.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from ortools.graph.python import max_flow

_BISECTIONS = 24


class Speedup(NamedTuple):
    gain_ns: int
    needs: frozenset[int]  # the tensors that must all be narrow


def narrow_within(
    speedups: Sequence[Speedup], errors: Mapping[int, float], budget: float
) -> set[int]:
    """Choose the tensors of `errors` that win most in 8 bits, and sum to at most `budget`."""
    usable = [
        o
        for o in speedups
        if o.gain_ns > 0 and all(errors.get(n, math.inf) <= budget for n in o.needs)
    ]

    def spent(chosen: set[int]) -> float:
        return math.fsum(errors[each] for each in chosen)

    everything = {tensor for speedup in usable for tensor in speedup.needs}
    if spent(everything) <= budget:
        return everything
    # At this price, the whole budget costs all that there is to win.
    high = math.log(sum(speedup.gain_ns for speedup in usable) / budget) + 1
    low = high - 30
    under, over = set[int](), everything
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        tried = _worth_their_price(
            usable, {n: errors[n] * math.exp(middle) for n in sorted(everything)}
        )
        if spent(tried) <= budget:
            high, under = middle, tried
        else:
            low, over = middle, tried
    # Between two prices the choice jumps past the budget, so both sides are brought up to it.
    trimmed = _trimmed(over, usable, errors, budget)
    filled = (_filled(start, usable, errors, budget) for start in (under, trimmed))
    return max(filled, key=lambda chosen: sum(o.gain_ns for o in usable if o.needs <= chosen))


def _trimmed(
    chosen: set[int], speedups: Sequence[Speedup], errors: Mapping[int, float], budget: float
) -> set[int]:
    """Give up the tensor that wins least for its error, until the rest are within the budget."""
    while math.fsum(errors[n] for n in chosen) > budget:
        speedups = [speedup for speedup in speedups if speedup.needs <= chosen]
        wins: Counter[int] = Counter()
        for speedup in speedups:
            wins.update(dict.fromkeys(speedup.needs, speedup.gain_ns))
        worst = max(sorted(chosen), key=lambda n: errors[n] / (wins[n] + 1))
        chosen = {n for speedup in speedups if worst not in speedup.needs for n in speedup.needs}
    return chosen


def _filled(
    chosen: set[int], speedups: Sequence[Speedup], errors: Mapping[int, float], budget: float
) -> set[int]:
    def cost(speedup: Speedup) -> float:
        return math.fsum(errors[n] for n in speedup.needs - chosen)

    chosen, left = set(chosen), budget - math.fsum(errors[n] for n in chosen)
    for speedup in sorted(speedups, key=lambda speedup: cost(speedup) / speedup.gain_ns):
        if cost(speedup) <= left:
            left -= cost(speedup)
            chosen |= speedup.needs
    return chosen


def _worth_their_price(speedups: Sequence[Speedup], prices: Mapping[int, float]) -> set[int]:
    never = 1 + sum(speedup.gain_ns for speedup in speedups)
    source, sink = 0, 1
    vertex = {tensor: 2 + n for n, tensor in enumerate(prices)}
    arcs = [(vertex[tensor], sink, min(round(price), never)) for tensor, price in prices.items()]
    for number, speedup in enumerate(speedups, 2 + len(prices)):
        arcs.append((source, number, speedup.gain_ns))
        arcs += [(number, vertex[tensor], never) for tensor in sorted(speedup.needs)]
    network = max_flow.SimpleMaxFlow()
    network.add_arcs_with_capacity(*np.array(arcs, dtype=np.int64).T)
    network.solve(source, sink)
    taken = set(network.get_source_side_min_cut())
    return {tensor for tensor in prices if vertex[tensor] in taken}
