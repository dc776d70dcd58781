"""The numbers that a block of a weight's rows may be rounded to."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.interp.integer_weight import IntegerWeight, pack
from npucc.interp.quantized import code_range

_SMALLEST_SCALE = 1e-20
# With only 16 levels, clipping a few weights is often worth the finer step.
_ROW_CLIPS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4)
_GROUP_CLIPS = (1.15, 1.07, 1.0, 0.93, 0.86)


class Levels(NamedTuple):
    """Whole multiples of `step` from `low` to `high`. All three broadcast to the weights."""

    step: Tensor
    low: Tensor
    high: Tensor

    def nearest(self, weights: Tensor) -> Tensor:
        return (weights / self.step).round_().clamp_(self.low, self.high)

    def error(self, weights: Tensor, importance: Tensor) -> Tensor:
        missed = self.nearest(weights).mul_(self.step).sub_(weights)
        return missed.square_().mul_(importance).sum(-1, keepdim=True)


class Grid(NamedTuple):
    """The scales, steps and zeros of an `IntegerWeight`, each with a last axis of size 1."""

    bits: int
    columns: int
    scales: Tensor
    group_size: int = 0
    steps: Tensor | None = None
    zeros: Tensor | None = None

    def levels(self) -> Levels:
        if self.steps is None or self.zeros is None:
            return Levels(self.scales, *map(self.scales.new_tensor, code_range(self.bits)))
        by_group = _group_levels(self.scales, self.steps, self.zeros, self.bits)
        return Levels(*map(self._by_column, by_group))

    def encode(self, multiples: Tensor) -> IntegerWeight:
        scales = self.scales[:, 0].cpu()
        if self.steps is None or self.zeros is None:
            return IntegerWeight(pack(multiples, self.bits).cpu(), self.bits, self.columns, scales)
        codes = pack(multiples + self._by_column(self.zeros), self.bits).cpu()
        steps, zeros = self.steps[..., 0].to(torch.int8), pack(self.zeros[..., 0], self.bits)
        return IntegerWeight(
            codes, self.bits, self.columns, scales, self.group_size, steps.cpu(), zeros.cpu()
        )

    def _by_column(self, by_group: Tensor) -> Tensor:
        return by_group.expand(-1, -1, self.group_size).flatten(1)[:, : self.columns]


def choose_grid(weights: Tensor, bits: int, group_size: int, importance: Tensor | None) -> Grid:
    """Choose a block's grid. `importance` weighs each column's error; groups are for 4 bits."""
    rows, columns = weights.shape
    if not weights.numel():
        return Grid(bits, columns, weights.new_ones(rows, 1))
    peaks = torch.maximum(weights.amax(1, keepdim=True), -weights.amin(1, keepdim=True))
    full = Grid(bits, columns, (peaks / code_range(bits)[1]).clamp_(min=_SMALLEST_SCALE))
    if bits == 8:
        return full
    importance = weights.new_ones(columns) if importance is None else importance
    if group_size:
        return _by_groups(weights, bits, min(group_size, columns), peaks, importance)
    clipped = [full._replace(scales=full.scales * clip) for clip in _ROW_CLIPS]
    errors = torch.stack([grid.levels().error(weights, importance) for grid in clipped])
    return full._replace(
        scales=torch.stack([g.scales for g in clipped]).gather(0, errors.argmin(0)[None])[0]
    )


def _by_groups(weights: Tensor, bits: int, size: int, peaks: Tensor, importance: Tensor) -> Grid:
    """Choose each group's step, as a whole multiple of its row's scale so the row fits 8 bits."""
    lowest, highest = code_range(bits)
    scales = (peaks / code_range(8)[1]).clamp_(min=_SMALLEST_SCALE)
    padding = (0, -weights.shape[1] % size)
    grouped, importance = (
        F.pad(t, padding).unflatten(-1, (-1, size)) for t in (weights, importance)
    )
    low = grouped.amin(-1, keepdim=True).clamp_(max=0) / scales[..., None]
    high = grouped.amax(-1, keepdim=True).clamp_(min=0) / scales[..., None]
    tried = []
    for clip in _GROUP_CLIPS:
        steps = ((high - low) * (clip / (highest - lowest))).round_().clamp_(min=1)
        centring = (lowest + highest - (low + high) / steps) / 2
        for zeros in (centring.floor(), centring.ceil()):
            zeros = zeros.clamp(lowest, highest)
            error = _group_levels(scales, steps, zeros, bits).error(grouped, importance)
            tried.append((error, steps, zeros))
    errors, *choices = (torch.stack(each) for each in zip(*tried, strict=True))
    steps, zeros = (each.gather(0, errors.argmin(0)[None])[0] for each in choices)
    return Grid(bits, weights.shape[1], scales, size, steps, zeros)


def _group_levels(scales: Tensor, steps: Tensor, zeros: Tensor, bits: int) -> Levels:
    (lowest, highest), (floor, ceiling) = code_range(bits), code_range(8)
    low = torch.maximum(lowest - zeros, (floor / steps).ceil_())
    high = torch.minimum(highest - zeros, (ceiling / steps).floor_())
    return Levels(scales[..., None] * steps, low, high)
