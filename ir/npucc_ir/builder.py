"""Adds nodes to a graph. The helpers leave out a node that would do nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from npucc_ir import ops
from npucc_ir.graph import Graph, Node, Value
from npucc_ir.origin import Origin
from npucc_ir.tensors import Literal
from npucc_ir.types import DType, TensorType


def literal(values: ArrayLike, dtype: DType) -> Value:
    with np.errstate(over="ignore"):
        array = np.array(values, dtype=dtype.numpy, order="C")
    if dtype is DType.BF16:  # round to nearest, ties to even, as PyTorch does
        bits = array.reshape(-1).view(np.uint32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
        array = np.where(np.isnan(array), array, rounded.view(np.float32).reshape(array.shape))
    return Value(TensorType(dtype, array.shape), data=Literal(array))


class Builder:
    def __init__(self, graph: Graph, before: Node | None = None) -> None:
        self.graph = graph
        self.before = before
        self.origin = before.origin if before else Origin()
        self.created: list[Node] = []

    def node(self, op: ops.Op, *operands: Value) -> Node:
        node = Node(op, operands, self.origin)
        self.graph.insert(node, self.before)
        self.created.append(node)
        return node

    def __call__(self, op: ops.Op, *operands: Value) -> Value:
        return self.node(op, *operands).result

    def roll_back(self) -> None:
        while self.created:
            self.graph.erase(self.created.pop())

    def with_scalar(self, op: ops.Op, x: Value, scalar: float) -> Value:
        """`op(x, scalar)`, with the scalar as precise as a Python number is in PyTorch."""
        is_narrow = x.dtype in (DType.F16, DType.BF16)
        return self(op, x, literal(scalar, DType.F32 if is_narrow else x.dtype))

    def full(self, shape: Iterable[int], fill: float, dtype: DType) -> Value:
        return self.expand(literal(fill, dtype), shape)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self(ops.Cast(dtype), x)

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return x if x.shape == shape else self(ops.Reshape(shape), x)

    def with_rank(self, x: Value, rank: int) -> Value:
        """Add leading axes of size 1, as broadcasting does."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def flatten(self, x: Value, start: int, stop: int) -> Value:
        """Merge axes [start, stop) into one."""
        return self.reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))

    def unsqueeze(self, x: Value, axis: int) -> Value:
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def expand(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        if math.prod(shape) == x.type.elements != 0:
            return self.reshape(x, shape)
        return self(ops.Expand(shape), x)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(order)
        return x if order == tuple(range(x.rank)) else self(ops.Transpose(order), x)

    def swap_axes(self, x: Value, first: int, second: int) -> Value:
        order = list(range(x.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(x, order)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        order.insert(destination % x.rank, order.pop(source))
        return self.transpose(x, order)

    def slice(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        axis %= x.rank
        if (start, stop, step) == (0, x.shape[axis], 1):
            return x
        return self(ops.Slice(axis, start, stop, step), x)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        axis %= parts[0].rank
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
        return parts[0] if len(parts) == 1 else self(ops.Concat(axis), *parts)

    def take(self, x: Value, axis: int, positions: ArrayLike) -> Value:
        return self(ops.Gather(axis % x.rank), x, literal(positions, DType.I64))

    def repeat_each(self, x: Value, axis: int, times: int) -> Value:
        """Repeat each element along an axis: `a, b` becomes `a, a, b, b`."""
        axis %= x.rank
        column = self.unsqueeze(x, axis + 1)
        repeated = self.expand(column, column.type.with_axis(axis + 1, times).shape)
        return self.flatten(repeated, axis, axis + 2)
