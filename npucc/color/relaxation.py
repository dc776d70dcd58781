"""Lower bounds by Lagrangian relaxation: memory and segments get a price in place of a limit.

At any prices, the cheapest cut less the price of all that the limits allow is a bound. The two
cuts at the best price, one over the limit and one under it, are the seeds of good plans.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from npucc.color.min_cut import Mask, Network, critical_chain, entries
from npucc.color.problem import Problem
from npucc.core.devices import HOST

_MAX_PROBES = 24  # in one search for a price
_MAX_CHAINS = 8
_MAX_TOTAL_NS = 1 << 58  # the cut's sums must fit 64 bits


class Probe(NamedTuple):
    """The cheapest cut at some prices."""

    byte_ns: Fraction
    segment_ns: int  # on top of the launch's real cost
    on_npu: Mask
    value: int
    held_bytes: int
    entries: Fraction  # the mean over the chains


class Bracket(NamedTuple):
    over: Probe
    under: Probe


def held_bytes(problem: Problem, on_npu: Mask) -> int:
    return sum(nbytes for nbytes, users in problem.holdings if any(on_npu[t] for t in users))


def rooms(problem: Problem) -> list[int]:
    """The most weights and state that each chip can hold beside the activations of their users."""
    working = problem.working_bytes
    needs = sorted((min(working[t] for t in users), nbytes) for nbytes, users in problem.holdings)
    held = list(zip(needs, accumulate(nbytes for _, nbytes in needs), strict=True))
    return [
        max([0, *(min(total, capacity - beside) for (beside, _), total in held)])
        for capacity in problem.capacities
    ]


class Relaxation:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._network = Network(problem)
        self._probes: list[Probe] = []
        self._rebated: dict[Fraction, int] = {}
        self.chains: list[list[int]] = []

    @cached_property
    def pools(self) -> list[int]:
        """What one chip can hold, then two, and so on."""
        return list(accumulate(sorted(rooms(self._problem), reverse=True)))

    def probe(self, byte_ns: Fraction = Fraction(0), segment_ns: int = 0) -> Probe:
        problem = self._problem
        on_npu, value = self._network.cut(self.chains, problem.launch_ns + segment_ns, byte_ns)
        entered = Fraction(sum(entries(chain, on_npu) for chain in self.chains), len(self.chains))
        self._probes.append(
            Probe(byte_ns, segment_ns, on_npu, value, held_bytes(problem, on_npu), entered)
        )
        return self._probes[-1]

    def price_memory(self, limit: int, segment_ns: int) -> Bracket:
        return self._search(
            lambda price: self.probe(price, segment_ns),
            lambda probe: (probe.byte_ns, probe.held_bytes),
            limit,
            most=sum(holding.nbytes for holding in self._problem.holdings),
        )

    def price_segments(self, limit: int, byte_ns: Fraction) -> Bracket:
        """Find a segment's price. A branch on which a cut dodges the price joins the chains."""
        while True:
            bracket = self._search(
                lambda price: self.probe(byte_ns, math.ceil(price)),
                lambda probe: (Fraction(probe.segment_ns), probe.entries),
                limit,
                most=len(self.chains[0]),
            )
            chain = critical_chain(self._problem, bracket.under.on_npu)
            is_honest = entries(chain, bracket.under.on_npu) <= limit
            if is_honest or chain in self.chains or len(self.chains) == _MAX_CHAINS:
                return bracket
            self.chains.append(chain)

    def _search(
        self,
        probe: Callable[[Fraction], Probe],
        price_and_usage: Callable[[Probe], tuple[Fraction, Fraction | int]],
        limit: int,
        most: int,
    ) -> Bracket:
        """Find the best price, where the concave, piecewise linear bound's tangents meet."""
        over = under = probe(Fraction(0))
        price = Fraction(1 + sum(task.host_ns for task in self._problem.tasks), max(1, most))
        while price_and_usage(under)[1] > limit:
            if (price := 8 * price) * most > _MAX_TOTAL_NS:
                return Bracket(under, under)  # the pins alone exceed the limit
            over, under = under, probe(price)
        for _ in range(_MAX_PROBES if over is not under else 0):
            (low, more), (high, less) = price_and_usage(over), price_and_usage(under)
            price = ((under.value - high * less) - (over.value - low * more)) / (more - less)
            middle = probe(max(low, min(high, price)))
            usage = price_and_usage(middle)[1]
            over, under = (middle, under) if usage > limit else (over, middle)
            if not less < usage < more:
                break
        return Bracket(over, under)

    def count_chips_at(self, byte_ns: Fraction) -> None:
        """Also bound plans by the launch, upload and download that each chip in use must have."""
        if byte_ns not in self._rebated:
            self._rebated[byte_ns] = self._network.cut((), 0, byte_ns, self._least_transfer_ns)[1]

    @cached_property
    def _least_transfer_ns(self) -> int:
        """What a chip in use pays at least, once on the way in and once on the way out."""
        problem = self._problem
        used = [flow for flow in problem.flows if flow.consumers or flow.is_output]
        reading = {task for flow in used for task in flow.consumers}
        passing = reading & {flow.producer for flow in used}
        if any(t.devices != (HOST,) and i not in passing for i, t in enumerate(problem.tasks)):
            return 0
        return min((flow.transfer_ns for flow in used), default=0)

    def bound_ns(self) -> int:
        """The least of the bounds on plans that use no chip, one chip, two chips and so on."""
        problem = self._problem
        segments = problem.max_segments
        chip_ns = problem.launch_ns + 2 * self._least_transfer_ns if self._rebated else 0
        bounds = []
        if all(task.devices[0] == HOST for task in problem.tasks):
            bounds.append(sum(task.host_ns for task in problem.tasks))
        for chips, pool in enumerate(self.pools[:segments], 1):
            values = [
                probe.value - probe.byte_ns * pool - probe.segment_ns * (segments or 0)
                for probe in self._probes
            ]
            values += [
                value - byte_ns * pool + chips * chip_ns for byte_ns, value in self._rebated.items()
            ]
            bounds.append(math.ceil(max(values, default=0)))
        return min(bounds, default=0)
