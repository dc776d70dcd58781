"""Tells a tensor's sentinels from its data, by their values alone."""

from __future__ import annotations

from torch import Tensor

from npucc.core.sentinels import MASK_SENTINEL, SENTINEL

_GAP = 30  # a finite value must be this many times all others to count as a sentinel


def sentinel_places(x: Tensor) -> Tensor | None:
    """Where a tensor holds infinities, or alike values that dwarf all others; None if nowhere."""
    sizes = x.abs()
    if not sizes.numel() or sizes.max() < -MASK_SENTINEL:
        return None
    is_infinite = ~(sizes < SENTINEL)
    is_large = (sizes >= -MASK_SENTINEL) & ~is_infinite
    large, rest = sizes[is_large], sizes[sizes < -MASK_SENTINEL]
    # Two masks may add up.
    if len(large) and len(rest) and max(_GAP * rest.max(), large.max() / 2.1) <= large.min():
        return is_infinite | is_large
    return is_infinite


def without_sentinels(x: Tensor) -> Tensor:
    places = sentinel_places(x)
    return x if places is None else x.masked_fill(places, 0)
