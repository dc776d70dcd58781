"""Gives buffers offsets so that those alive together don't overlap, in as few bytes as it can."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

_CLOSE_ENOUGH = 1.01  # times the peak of live bytes
_BANDS_A_BUFFER = 256  # visited on average; beyond it first fit is quadratic, and is given up


class Buffer(NamedTuple):
    first: int  # the steps at which it is alive, both included
    last: int
    nbytes: int


# No one order is best for every graph. The first is for most.
_ORDERS: tuple[Callable[[Buffer], tuple[int, ...]], ...] = (
    lambda b: (-b.nbytes, b.first),
    lambda b: (-b.nbytes, -b.last),
    lambda b: (b.first - b.last, -b.nbytes),
    lambda b: ((b.first - b.last - 1) * b.nbytes,),
)
_PROMOTIONS = 8


def peak_live_bytes(buffers: Sequence[Buffer]) -> int:
    changes = [0] * (2 + max((buffer.last for buffer in buffers), default=0))
    for first, last, nbytes in buffers:
        changes[first] += nbytes
        changes[last + 1] -= nbytes
    return max(accumulate(changes))


def extent(buffers: Sequence[Buffer], offsets: Sequence[int]) -> int:
    return max((at + b.nbytes for b, at in zip(buffers, offsets, strict=True)), default=0)


def pack(buffers: Sequence[Buffer]) -> list[int]:
    goal = peak_live_bytes(buffers) * _CLOSE_ENOUGH
    layouts = []
    for key in _ORDERS:
        keys = [key(buffer) for buffer in buffers]
        order = sorted(range(len(buffers)), key=keys.__getitem__)
        if (offsets := _first_fit(buffers, order)) is None:
            break
        if extent(buffers, offsets) <= goal:
            return offsets
        layouts.append((offsets, order))
    if not layouts:
        return _as_they_come(buffers)
    best, order = min(layouts, key=lambda layout: extent(buffers, layout[0]))
    offsets = best
    for _ in range(_PROMOTIONS):  # what stuck out chooses first in the next round
        sticks_out = [at + b.nbytes > goal for b, at in zip(buffers, offsets, strict=True)]
        order = sorted(order, key=sticks_out.__getitem__, reverse=True)
        if not any(sticks_out) or (offsets := _first_fit(buffers, order)) is None:
            break
        best = min(best, offsets, key=lambda layout: extent(buffers, layout))
    return best


def _first_fit(buffers: Sequence[Buffer], order: Sequence[int]) -> list[int] | None:
    """Place each buffer in turn at the lowest address that is free for its whole life.

    Memory is cut into bands at every buffer's end. A band lists the steps at which it becomes
    busy and free, in turn.
    """
    edges = [0, 1 + sum(buffer.nbytes for buffer in buffers)]
    bands: list[list[int]] = [[]]
    offsets = [0] * len(buffers)
    budget = _BANDS_A_BUFFER * len(buffers)
    for index in order:
        first, last, nbytes = buffers[index]
        if not nbytes:
            continue
        low = 0
        for high, busy in enumerate(bands):
            at = bisect_left(busy, first + 1)
            if at % 2 or (at < len(busy) and busy[at] <= last):
                low = high + 1
            elif edges[high + 1] - edges[low] >= nbytes:
                break
        if (budget := budget - high) < 0:
            return None
        offsets[index] = edges[low]
        if edges[high + 1] > edges[low] + nbytes:
            edges.insert(high + 1, edges[low] + nbytes)
            bands.insert(high + 1, bands[high].copy())
        for busy in bands[low : high + 1]:
            at = bisect_left(busy, first + 1)
            busy[at:at] = first, last + 1
    return offsets


def _as_they_come(buffers: Sequence[Buffer]) -> list[int]:
    """Place buffers by best fit in order of time, as `malloc` would, which stays fast."""
    events = sorted(
        event
        for index, (first, last, nbytes) in enumerate(buffers)
        if nbytes
        for event in ((first, True, index), (last + 1, False, index))
    )
    offsets = [0] * len(buffers)
    holes: list[tuple[int, int]] = []  # as (size, start), in ascending order
    end_of: dict[int, int] = {}
    start_of: dict[int, int] = {}

    def add(start: int, end: int) -> None:
        if start < end:
            insort(holes, (end - start, start))
            end_of[start], start_of[end] = end, start

    def take(start: int) -> int:
        end = end_of.pop(start)
        del start_of[end], holes[bisect_left(holes, (end - start, start))]
        return end

    add(0, 2 * sum(buffer.nbytes for buffer in buffers))
    for _, is_born, index in events:
        nbytes = buffers[index].nbytes
        if is_born:
            offsets[index] = start = holes[bisect_left(holes, (nbytes, 0))][1]
            add(start + nbytes, take(start))
            continue
        start, end = offsets[index], offsets[index] + nbytes
        if start in start_of:
            take(start := start_of[start])
        add(start, take(end) if end in end_of else end)
    return offsets
