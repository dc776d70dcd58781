"""Gives a tensor's channels scales of their own, a power of two apart, where one scale won't do.

That is so where a few values are thousands of times the rest, as in a language model's residual
stream, and in a layer's output whose channels are in different units.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.interp.quantized import code_range
from npucc.quant.graph_ends import is_layer
from npucc.quant.hazards import DISPARITY, Facts, is_near_outputs
from npucc.quant.measured_facts import MIN_ROWS
from npucc.quant.observer import ValueRange, channel_sizes, unevenness
from npucc.quant.resources import Resources
from npucc.quant.sweep import Column
from npucc_ir.graph import Node, Value, in_dependency_order

_OUTLYING = 512  # in typical values: one 16-bit scale then has 128 steps to one of them
_LEAST_RANGE = 64  # in typical values, which even a quiet channel keeps
_HEADROOM = 1.5


def channel_axis(
    members: Sequence[Value], npu_nodes: Container[Node], span: ValueRange, facts: Facts
) -> int | None:
    """The axis, from the end, along which values that share codes may have several scales."""
    first, maker = members[0], members[0].producer
    users = [user for member in members for user in member.users if user in npu_nodes]
    if not first.rank or not span.peak or any(map(is_layer, users)):
        return None  # a matrix op sums over channels, so they need one scale
    if maker and is_layer(maker) and not users and is_near_outputs(maker, facts):
        axis = maker.op.channel_axis
        return None if axis is None else axis % first.rank - first.rank
    keeps_rows = all(
        (user.op.is_view or user.op.is_elementwise) and user.result.shape[-1:] == first.shape[-1:]
        for user in users
        if user.keeps_encoding
    )
    is_rows = first.rank in (2, 3) and first.shape[-1] > 1 and keeps_rows
    return -1 if is_rows and _has_outliers(span) and _has_features_last(first) else None


def _has_features_last(value: Value) -> bool:
    """Whether a layer or norm made its last axis. Along time, the large values lie anywhere."""

    def alike(each: Value) -> list[Value]:
        node = each.producer
        is_passed_on = node and (node.op.is_elementwise or node.op.is_view)
        operands = node.variables if node and is_passed_on else ()
        return [v for v in operands if v.shape[-1:] == value.shape[-1:]]

    makers = (each.producer for each in in_dependency_order([value], alike))
    return any(node and node.op.channel_axis == -1 for node in makers)


def _has_outliers(span: ValueRange) -> bool:
    return span.peak > _OUTLYING * span.typical


class ChannelRanges(NamedTuple):
    axis: int
    span: ValueRange
    peaks: Tensor
    sizes: Tensor  # root mean squares

    @staticmethod
    def of(
        column: Column, axis: int, span: ValueRange, resources: Resources
    ) -> ChannelRanges | None:
        peaks, sizes = channel_sizes(column, axis, resources)
        rows = len(column) * column[0].get().numel() // len(peaks)
        return ChannelRanges(axis, span, peaks, sizes) if rows >= MIN_ROWS else None

    def encoding(self, bits: int) -> Encoding | None:
        """The encoding by channel, if it is worth having."""
        top = _HEADROOM * self.span.peak
        if _has_outliers(self.span):
            wanted = (4 * self.peaks).clamp(min=_LEAST_RANGE * self.span.typical)
        elif unevenness(self.sizes) >= 2 * DISPARITY[bits]:
            # A channel that has not yet had its rare large value will have it in proportion.
            wanted = _HEADROOM * self.peaks.maximum(self.span.peak * self.sizes / self.sizes.max())
        else:
            return None
        shifts = (top / wanted).log2().floor().nan_to_num(0, 0, 0).clamp(0, 30).long()
        if not shifts.any():
            return None
        scale = top / code_range(bits)[1]
        return Encoding(bits=bits, scale=scale, shifts=tuple(shifts.tolist()), axis=self.axis)
