"""Watches a tensor's values, and chooses the encoding that covers them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.runtime.quantized import code_range

# Beyond these a value is a sentinel and enters no range. On its way to a softmax, a value is one
# much sooner: older models mask with -10000.
_SENTINEL = 1e30
_MASK_SENTINEL = -9e3
_FLOAT_MIN = torch.finfo(torch.float32).min


@dataclass
class MinMaxObserver:
    carries_mask: bool = False
    low: float = 0.0  # zero is always in the range, so that padding and ReLU are exact
    high: float = 0.0
    below: float | None = None
    above: float | None = None
    all_whole: bool = True

    def observe(self, x: Tensor) -> None:
        if not x.numel():
            return
        x = x.float()
        low, high = x.min().item(), x.max().item()
        floor = _MASK_SENTINEL if self.carries_mask else -_SENTINEL
        if not floor < low <= high < _SENTINEL:
            if (under := x[x <= floor]).numel():
                self.below = under.min().item()
            if (over := x[x >= _SENTINEL]).numel():
                self.above = over.max().item()
            self.observe(x[(x > floor) & (x < _SENTINEL)])
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.all_whole = self.all_whole and torch.equal(x, x.round())

    def encoding(self, bits: int, headroom: float = 1.0) -> Encoding:
        # A mask may have hidden nothing during calibration, and hide something later.
        below = _FLOAT_MIN if self.carries_mask and self.below is None else self.below
        lowest, highest = code_range(bits)
        lowest, highest = lowest + (below is not None), highest - (self.above is not None)
        low, high = (self.low, self.high) if self.low < self.high else (-1.0, 1.0)
        low, high = low * headroom, high * headroom
        scale = max((high - low) / (highest - lowest), torch.finfo(torch.float32).tiny)
        if self.all_whole:  # a power of two keeps 0/1 masks and positions exact
            scale = 2.0 ** math.ceil(math.log2(scale))
        zero_point = lowest - round(low / scale)
        return Encoding(
            bits=bits, scale=scale, zero_point=zero_point, below=below, above=self.above
        )
