"""The range of a tensor's values, the part of it that is worth codes, and its encoding."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.core.sentinels import MASK_SENTINEL, SENTINEL
from npucc.interp.quantized import code_range

_FLOAT = torch.finfo(torch.float32)
_BINS = 4096


class ValueRange(NamedTuple):
    """The range of a tensor's values. Zero is always inside, so that padding and ReLU are exact."""

    low: float = 0.0
    high: float = 0.0
    below: float | None = None  # a sentinel under the range
    above: float | None = None
    all_whole: bool = True
    typical: float = 0.0  # the mean magnitude

    def encoding(self, bits: int, headroom: float = 1.0) -> Encoding:
        lowest, highest = code_range(bits)
        lowest, highest = lowest + (self.below is not None), highest - (self.above is not None)
        low, high = (self.low, self.high) if self.low < self.high else (-1.0, 1.0)
        low, high = low * headroom, high * headroom
        scale = max((high - low) / (highest - lowest), _FLOAT.tiny)
        if self.all_whole:  # a power of two keeps 0/1 masks and positions exact
            scale = 2.0 ** math.ceil(math.log2(scale))
        zero_point = lowest - round(low / scale)
        return Encoding(
            bits=bits, scale=scale, zero_point=zero_point, below=self.below, above=self.above
        )


def range_of(x: Tensor, carries_mask: bool) -> ValueRange:
    if not x.numel():
        return ValueRange()
    x = x.float()
    low, high = (float(extreme) for extreme in x.aminmax())
    floor = MASK_SENTINEL if carries_mask else -SENTINEL
    if floor < low <= high < SENTINEL:
        all_whole = low.is_integer() and high.is_integer() and torch.equal(x, x.round())
        return ValueRange(
            min(low, 0), max(high, 0), all_whole=all_whole, typical=float(x.abs().mean())
        )
    under, over = x[x <= floor], x[x >= SENTINEL]
    return range_of(x[(x > floor) & (x < SENTINEL)], carries_mask)._replace(
        below=under.min().item() if under.numel() else None,
        above=over.max().item() if over.numel() else None,
    )


def joined(spans: Iterable[ValueRange], carries_mask: bool) -> ValueRange:
    lows, highs, belows, aboves, wholes, typicals = zip(*spans, strict=True)
    # A mask may have hidden nothing during calibration, and hide something later.
    below = min(filter(None, belows), default=_FLOAT.min if carries_mask else None)
    return ValueRange(
        min(lows),
        max(highs),
        below,
        max(filter(None, aboves), default=None),
        all(wholes),
        sum(typicals) / len(typicals),
    )


def histogram(x: Tensor, span: ValueRange) -> Tensor:
    """Counts across the span. Zeros are left out, since every encoding has them exactly."""
    x = x.float().contiguous()
    counts = torch.histc(x, _BINS, span.low, span.high).double()
    zero_bin = torch.histc(x.new_zeros(1), _BINS, span.low, span.high).argmax()
    counts[zero_bin] -= x.numel() - x.count_nonzero()
    return counts.clamp_(min=0)


def clipped_at_percentile(span: ValueRange, counts: Tensor, percentile: float) -> ValueRange:
    """Clip a range so that each tail loses what lies beyond the percentile."""
    edges = torch.linspace(span.low, span.high, _BINS + 1, dtype=torch.float64)
    tail = counts.sum() * (1 - percentile / 100)
    first, from_end = (int((side.cumsum(0) <= tail).sum()) for side in (counts, counts.flip(0)))
    low, high = edges[min(first, _BINS - 1)].item(), edges[max(_BINS - from_end, 1)].item()
    return span._replace(low=min(low, 0), high=max(high, 0))


def clipped_for_least_error(span: ValueRange, counts: Tensor, bits: int) -> ValueRange:
    """The ends at which rounding and saturation together give the least squared error."""
    edges = torch.linspace(span.low, span.high, _BINS + 1, dtype=torch.float64)
    centres = (edges[1:] + edges[:-1]) / 2
    kept = torch.logspace(0, -6, 97, base=2, dtype=torch.float64)[:, None]
    lows, highs = span.low * kept, span.high * kept
    under = (lows - centres).clamp_(min=0).square_() @ counts
    over = (centres - highs).clamp_(min=0).square_() @ counts
    steps = (highs.T - lows) / ((1 << bits) - 1)
    errors = under[:, None] + over + steps.square() / 12 * counts.sum()
    low, high = divmod(int(errors.argmin()), len(kept))
    return span._replace(low=lows[low].item(), high=highs[high].item())
