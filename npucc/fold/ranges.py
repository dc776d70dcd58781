"""Describes a constant matrix of visible pairs as a short list of ranges."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from npucc_ir.ops import Range

# Global tokens beside a window make two or three runs. Many more are a pattern, not ranges.
_MAX_RUNS = 3


def plan_ranges(visible: NDArray[np.bool_]) -> tuple[Range, ...] | None:
    """Disjoint ranges that cover exactly `visible` [queries, keys], or None if too many."""
    edges = np.diff(visible.astype(np.int8), axis=1, prepend=0, append=0)
    if np.count_nonzero(edges, axis=1).max(initial=0) > 2 * _MAX_RUNS:
        return None
    rows, starts = np.nonzero(edges > 0)
    stops = np.nonzero(edges < 0)[1]
    finished: list[Range] = []
    growing: list[Range] = []
    for row, start, stop in zip(rows.tolist(), starts.tolist(), stops.tolist(), strict=True):
        finished += [each for each in growing if each.query_stop < row]
        growing = [each for each in growing if each.query_stop >= row]
        for index, each in enumerate(growing):
            if each.query_stop == row and (grown := _grown(each, start, stop)):
                growing[index] = grown
                break
        else:
            growing.append(Range(row, row + 1, start, stop))
    ranges = sorted(finished + growing)
    is_short = len(ranges) <= max(len(visible) * 3 // 4, 2 * _MAX_RUNS)
    return tuple(ranges) if is_short else None


def _grown(so_far: Range, start: int, stop: int) -> Range | None:
    """`so_far` with one more query, which sees keys [start, stop), if that continues its shape."""
    rows = so_far.query_stop - so_far.query_start
    slides = start - (so_far.key_start + so_far.sliding * (rows - 1))
    advances = stop - so_far.key_stop
    if not {slides, advances} <= {0, 1}:
        return None
    if rows > 1 and (advances, slides) != (so_far.causal, so_far.sliding):
        return None
    first, last = so_far.query_start, so_far.query_stop + 1
    return Range(first, last, so_far.key_start, stop, bool(advances), bool(slides))
