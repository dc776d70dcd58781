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
from npucc.quant.resources import Resources, in_memory_order
from npucc.quant.sentinels import NO_SENTINELS, Sentinels
from npucc.quant.sweep import Column

_FLOAT = torch.finfo(torch.float32)
_BINS = 4096
_LARGEST_ROW = 4  # times the median


class ValueRange(NamedTuple):
    """The range of a tensor's values. Zero is always inside, so that padding and ReLU are exact."""

    low: float = 0.0
    high: float = 0.0
    below: float | None = None  # a sentinel under the range
    above: float | None = None
    all_whole: bool = True
    typical: float = 0.0  # the mean magnitude

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def encoding(self, bits: int, headroom: float = 1.0) -> Encoding:
        lowest, highest = code_range(bits)
        lowest, highest = lowest + (self.below is not None), highest - (self.above is not None)
        low, high = (self.low, self.high) if self.low < self.high else (-1.0, 1.0)
        if self.all_whole and high - low < highest - lowest:  # headroom must not cost exactness
            headroom = min(headroom, (highest - lowest) / (high - low + 1))
        low, high = low * headroom, high * headroom
        scale = max((high - low) / (highest - lowest), _FLOAT.tiny)
        if self.all_whole:  # a power of two keeps 0/1 masks and positions exact
            scale = 2.0 ** math.ceil(math.log2(scale))
        zero_point = lowest - round(low / scale)
        return Encoding(
            bits=bits, scale=scale, zero_point=zero_point, below=self.below, above=self.above
        )


def range_of(x: Tensor, expected: Sentinels = NO_SENTINELS) -> ValueRange:
    if not x.numel():
        return ValueRange()
    x = in_memory_order(x).float()
    low, high = float(x.amin()), float(x.amax())  # `aminmax` takes longer than both
    floor = -SENTINEL if expected.below is None else MASK_SENTINEL
    ceiling = SENTINEL if expected.above is None else -MASK_SENTINEL
    if floor < low <= high < ceiling:
        all_whole = low.is_integer() and high.is_integer() and torch.equal(x, x.round())
        typical = float((x if low >= 0 else x.abs()).mean())
        return ValueRange(min(low, 0), max(high, 0), all_whole=all_whole, typical=typical)
    under, over = x[x <= floor], x[x >= ceiling]
    return range_of(x[(x > floor) & (x < ceiling)])._replace(
        below=under.min().item() if under.numel() else None,
        above=over.max().item() if over.numel() else None,
    )


def joined(spans: Iterable[ValueRange], expected: Sentinels = NO_SENTINELS) -> ValueRange:
    lows, highs, belows, aboves, wholes, typicals = zip(*spans, strict=True)
    # A mask may have hidden nothing during calibration, and hide something later.
    return ValueRange(
        min(lows),
        max(highs),
        min(filter(None, belows), default=expected.below),
        max(filter(None, aboves), default=expected.above),
        all(wholes),
        sum(typicals) / len(typicals),
    )


def capped_rows(rows: Tensor) -> Tensor:
    """Shrink the rows that dwarf the rest, as a language model's first token does.

    Weights would be fitted to them at the cost of all others, though a norm shrinks their errors.
    """
    norms = rows.norm(dim=1, keepdim=True)
    awake = norms[norms > 0]
    return rows * (_LARGEST_ROW * awake.median() / norms).clamp_(max=1) if len(awake) else rows


def channel_sizes(
    column: Column, axis: int, resources: Resources, caps_rows: bool = False
) -> tuple[Tensor, Tensor]:
    """Each channel's largest magnitude, and its root mean square, perhaps of capped rows."""

    def of(x: Tensor) -> tuple[Tensor, Tensor]:
        rows = x.float().movedim(axis, -1).reshape(-1, x.shape[axis])
        return rows.abs().amax(0), (capped_rows(rows) if caps_rows else rows).square().mean(0)

    peaks, energies = zip(*resources.each(lambda held: of(held.get()), column), strict=True)
    return torch.stack(peaks).amax(0), torch.stack(energies).mean(0).sqrt()


def unevenness(sizes: Tensor) -> float:
    """The ratio of the largest size to the smallest that isn't 0."""
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return float(sizes.max() / sizes.min()) if len(sizes) else 1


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
