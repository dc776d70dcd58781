"""Finds the values whose channels can be rescaled at no cost, by their place in the graph.

Dividing a channel by some factor is free if the constants that make it can take the division,
the weights that read it can take it back, and every op between the two commutes with it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from npucc.quant.weight_rows import quantized_source
from npucc_ir import ops
from npucc_ir.graph import Node, Value

Channels = tuple[Value, int]  # a value, and its axis of channels

_POINTWISE = (ops.Relu, ops.LeakyRelu, ops.Neg, ops.Cast, ops.Add, ops.Sub)
_SPATIAL = (ops.Pool, ops.Resampling)


@dataclass
class Region:
    """Values that share their channels, the nodes that make them, and the layers that read them."""

    values: dict[Value, int] = field(default_factory=dict)
    sources: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)


def regions(nodes: Collection[Node]) -> Iterator[Region]:
    """Those that lie wholly among `nodes`."""
    seen: set[Value] = set()
    for node in nodes:
        axis = _read_axis(node)
        if axis is not None and node.operands[0] not in seen:
            region = Region()
            is_closed = _flood(region, (node.operands[0], axis), nodes)
            seen.update(region.values)
            if is_closed:
                yield region


def _flood(region: Region, start: Channels, nodes: Collection[Node]) -> bool:
    stack = [start]
    while stack:
        value, axis = stack.pop()
        if value in region.values:
            if region.values[value] != axis:
                return False
            continue
        region.values[value] = axis
        if value.output_slots or value.producer is None or not value.dtype.is_float:
            return False
        for node in (value.producer, *value.users):
            is_producer = node is value.producer
            if node not in nodes:
                return False
            if is_producer and _made_axis(node) == axis:
                region.sources.append(node)
            elif not is_producer and _read_axis(node) == axis:
                region.readers.append(node)
            elif (linked := _linked(node, value, axis)) is not None:
                stack += linked
            else:
                return False
    return True


def _has_own_constants(node: Node) -> bool:
    """Whether all operands but the first are constants that can be changed for it alone."""
    constants = node.operands[1:]
    is_free = all(c.is_constant and c.has_one_user and not quantized_source(c) for c in constants)
    return bool(constants) and is_free and len(set(node.operands)) == len(node.operands)


def is_depthwise(node: Node) -> bool:
    return (
        isinstance(node.op, ops.Conv)
        and 1 < node.op.groups == node.operands[0].shape[1] == node.result.shape[1]
    )


def _read_axis(node: Node) -> int | None:
    is_dense = isinstance(node.op, ops.Linear) or (
        isinstance(node.op, ops.Conv) and node.op.groups == 1
    )
    return _made_axis(node) if (is_dense or is_depthwise(node)) and node.macs else None


def _made_axis(node: Node) -> int | None:
    if not _has_own_constants(node):
        return None
    if isinstance(node.op, ops.Linear | ops.LayerNorm | ops.RmsNorm):
        return node.result.rank - 1
    return 1 if isinstance(node.op, ops.Convolution | ops.GroupNorm | ops.BatchNorm) else None


def _linked(node: Node, value: Value, axis: int) -> list[Channels] | None:
    """What else has these channels, if `node` commutes with scaling them."""
    op = node.op
    if isinstance(op, ops.Glu):
        gate, gated = node.operands
        fits = value is not gate and gated.shape == node.result.shape
        return [(gated, axis), (node.result, axis)] if fits else None
    if isinstance(op, _POINTWISE):
        fits = all(each.shape == value.shape for each in (*node.operands, node.result))
        return [(each, axis) for each in (*node.operands, node.result)] if fits else None
    if len(node.operands) != 1 or len(node.results) != 1:
        return None
    is_operand = value is not node.result
    other = node.result if is_operand else node.operands[0]
    match op:
        case ops.Transpose(order):
            return [(other, order.index(axis) if is_operand else order[axis])]
        case ops.Reshape():
            place = (math.prod(value.shape[:axis]), value.shape[axis])
            same = (
                n
                for n, size in enumerate(other.shape)
                if (math.prod(other.shape[:n]), size) == place
            )
            return [(other, n) for n in same][:1] or None
        case ops.Slice() if op.axis != axis:
            return [(other, axis)]
        case ops.ReduceMean(axes) | ops.ReduceSum(axes) if axis not in axes:
            return [(other, axis)]
    return [(other, axis)] if isinstance(op, _SPATIAL) and axis == 1 else None
