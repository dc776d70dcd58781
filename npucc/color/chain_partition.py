"""The best split of a topological order into one stretch for each chip, by dynamic programming.

Transfers go through the host, so each belongs to one chip, and a plan's cost is a sum over chips.
What a stretch costs and holds is tabulated for all starts and stops at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from npucc.color.min_cut import Mask, critical_chain
from npucc.color.problem import Problem
from npucc.core.devices import HOST, NPU

Table = NDArray[np.int64]
# For stretches [start, stop): the least and most start, the least and most stop, and an amount.
Rectangle = tuple[int, int, int, int, int]

_MAX_BORDERS = 1024  # a longer order is split only at a few places where little crosses
_FEW_BORDERS = 384
_NEVER = 1 << 60


class Stretches:
    """Tabulates each stretch of an order, as if one chip ran the wanted tasks in it."""

    def __init__(self, problem: Problem, order: Sequence[int], wanted: Mask) -> None:
        self._problem = problem
        self._order = [task for task in order if wanted[task]]
        self._place = {task: place for place, task in enumerate(self._order)}
        self._end = len(self._order)
        self._borders = self._choose_borders()

        tasks = [problem.tasks[task] for task in self._order]
        launches = self._table(self._reentries(wanted)) + 1
        extra_ns = self._running([task.npu_ns - task.host_ns for task in tasks])
        self._costs = self._table(self._transfers()) + problem.launch_ns * launches
        self._costs += extra_ns[None, :] - extra_ns[:, None]
        self._held = self._table(
            [r for n, users in problem.holdings for r in self._holding_any(users, 0, n)]
        )
        self._must_be_placed = self._running([task.devices[0] != HOST for task in tasks])
        self._chips = problem.chips[: problem.max_segments]
        is_illegal = np.tri(len(self._borders), dtype=bool) | (self._table(self._split_ties()) > 0)
        if problem.max_segments is not None:
            is_illegal |= launches > problem.max_segments // max(1, len(self._chips))
        self._costs[is_illegal] = _NEVER

    def split(self, reserves: Sequence[int]) -> list[int] | None:
        """The cheapest coloring in which chips take stretches in order. A chip may go without."""
        problem, forced = self._problem, self._must_be_placed
        skips = np.triu(forced[:, None] == forced[None, :])  # the stretches fit for the host
        best = np.where(skips[0], 0, _NEVER)  # for each border, of all that comes before it
        choices = []
        for chip in self._chips:
            barred = self._running([chip not in problem.tasks[t].devices for t in self._order])
            fits = self._held <= problem.capacity(chip) - reserves[chip - NPU]
            fits &= (barred[:, None] == barred[None, :]) & (self._costs < _NEVER)
            totals = np.where(fits & (best < _NEVER)[:, None], best[:, None] + self._costs, _NEVER)
            starts, ending = totals.argmin(0), totals.min(0)
            skipping = np.where(skips, ending[:, None], _NEVER)
            stops, using = skipping.argmin(0), skipping.min(0)
            choices.append((chip, using < best, starts, stops))
            best = np.minimum(best, using)
        if best[-1] == _NEVER:
            return None
        devices, border = [HOST] * len(problem.tasks), len(self._borders) - 1
        for chip, is_used, starts, stops in reversed(choices):
            if is_used[border]:
                stop = stops[border]
                border = starts[stop]
                for task in self._order[self._borders[border] : self._borders[stop]]:
                    devices[task] = chip
        return devices

    def _choose_borders(self) -> Table:
        if self._end <= _MAX_BORDERS:
            return np.arange(self._end + 1)
        changes = np.zeros(self._end + 2)
        spans: list[tuple[Sequence[int | None], int]] = [
            ([flow.producer, *flow.consumers], flow.transfer_ns) for flow in self._problem.flows
        ]
        spans += [(tie, 1 << 40) for tie in self._problem.ties]
        for tasks, cost in spans:
            if places := self._places(tasks):
                changes[places[0] + 1] += cost
                changes[places[-1] + 1] -= cost
        crossing = changes.cumsum()
        buckets = np.array_split(np.arange(1, self._end), _FEW_BORDERS)
        return np.array([0, *(b[crossing[b].argmin()] for b in buckets), self._end])

    def _places(self, tasks: Sequence[int | None]) -> list[int]:
        return sorted([self._place[task] for task in tasks if task in self._place])

    def _running(self, amounts: Sequence[int]) -> Table:
        sums: Table = np.cumsum([0, *amounts], dtype=np.int64)[self._borders]
        return sums

    def _table(self, rectangles: Sequence[Rectangle]) -> Table:
        """Sum rectangles into a table, whose entry [i, j] is the stretch from border i to j."""
        if not rectangles:
            return np.zeros((len(self._borders),) * 2, dtype=np.int64)
        *edges, amounts = np.array(rectangles, dtype=np.int64).T
        top, bottom, left, right = np.searchsorted(self._borders, np.add(edges, [[0], [1]] * 2))
        corners = np.zeros((len(self._borders) + 1,) * 2, dtype=np.int64)
        for rows, sign in ((top, 1), (bottom, -1)):
            np.add.at(corners, (rows, left), sign * amounts)
            np.add.at(corners, (rows, right), -sign * amounts)
        return corners.cumsum(0).cumsum(1)[:-1, :-1]

    def _holding_any(self, tasks: Sequence[int], least_start: int, amount: int) -> list[Rectangle]:
        """The stretches with any of `tasks`, each under the first of them that it has."""
        return [
            (before + 1, place, place + 1, self._end, amount)
            for before, place in pairwise([least_start - 1, *self._places(tasks)])
        ]

    def _transfers(self) -> list[Rectangle]:
        found = []
        for flow in self._problem.flows:
            if flow.producer is None or flow.producer not in self._place:
                found += self._holding_any(flow.consumers, 0, flow.transfer_ns)
                continue
            made, readers = self._place[flow.producer], self._places(flow.consumers)
            found += self._holding_any(flow.consumers, made + 1, flow.transfer_ns)
            is_for_host = flow.is_output or len(readers) < len(flow.consumers)
            last_stop = self._end if is_for_host else max(readers, default=made)
            found.append((0, made, made + 1, last_stop, flow.transfer_ns))
        return found

    def _reentries(self, wanted: Mask) -> list[Rectangle]:
        """Where a chain of dependent tasks leaves for the host and comes back."""
        chain = critical_chain(self._problem, wanted)
        steps = [(step, self._place[task]) for step, task in enumerate(chain) if wanted[task]]
        return [
            (0, left, back + 1, self._end, 1)
            for (step, left), (later, back) in pairwise(steps)
            if later > step + 1
        ]

    def _split_ties(self) -> list[Rectangle]:
        """The stretches with some of a tie's tasks, less those with all."""
        found = []
        for tie in self._problem.ties:
            found += self._holding_any(tie, 0, 1)
            if len(places := self._places(tie)) == len(tie):
                found.append((0, places[0], places[-1] + 1, self._end, -1))
        return found
