"""Lowerings of operators that read or write at positions given by tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npucc.frontend.lower.elementwise import where
from npucc.frontend.lower.registry import Lowerer, Operand, Unsupported, axis_of, lowers
from npucc_ir import ops
from npucc_ir.builder import literal
from npucc_ir.graph import Value
from npucc_ir.types import DType, broadcast

Indices = Sequence[Value | None]


@lowers("embedding")
def embedding(b: Lowerer, weight: Value, indices: Value, padding_idx: int) -> Value:
    return b(ops.Embedding(), weight, indices)  # `padding_idx` affects gradients only


@lowers("index_select", takes_complex=True)
def index_select(b: Lowerer, x: Value, dim: int, index: Value) -> Value:
    return b(ops.Gather(axis_of(x, dim)), x, b.with_rank(index, 1))


@lowers("take", takes_complex=True)
def take(b: Lowerer, x: Value, index: Value) -> Value:
    return b(ops.Gather(0), b.flatten(x, 0, x.rank), index)


@lowers("gather")
def gather(b: Lowerer, x: Value, dim: int, index: Value) -> Value:
    return b(ops.GatherElements(axis_of(x, dim)), x, index)


def _indexed_axes(indices: Indices) -> tuple[list[int], list[Value], bool]:
    """The indexed axes, their indices, and whether those axes are next to each other."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if any(index.dtype in (DType.BOOL, DType.U8) for index in given):
        raise Unsupported("it is indexed by a mask")
    return axes, given, axes == list(range(axes[0], axes[-1] + 1))


def _to_front(x: Value, axes: list[int]) -> list[int]:
    return axes + [axis for axis in range(x.rank) if axis not in axes]


@lowers("index.Tensor", takes_complex=True)
def index(b: Lowerer, x: Value, indices: Indices) -> Value:
    axes, given, adjacent = _indexed_axes(indices)
    if len(given) == 1:
        return b(ops.Gather(axes[0]), x, *given)
    if adjacent:
        return b(ops.GatherNd(axes[0]), x, *given)
    return b(ops.GatherNd(0), b.transpose(x, _to_front(x, axes)), *given)


@lowers("index_put")
def index_put(b: Lowerer, x: Value, indices: Indices, values: Value) -> Value:
    *skipped, last = indices
    if last and last.dtype is DType.BOOL and not any(skipped) and values.type.elements == 1:
        trailing = (1,) * (x.rank - len(skipped) - last.rank)
        return where(b, b.reshape(last, last.shape + trailing), b.reshape(values, ()), x)
    axes, given, adjacent = _indexed_axes(indices)
    index_rank = len(broadcast(*(each.shape for each in given)) or ())
    rank = x.rank - len(axes) + index_rank
    values = b.reshape(values, ((1,) * rank + values.shape)[values.rank :])
    if adjacent:  # the indices' axes then stand where the indexed ones did, not in front
        values = b.transpose(values, _to_front(values, list(range(axes[0], axes[0] + index_rank))))
    order = _to_front(x, axes)
    written = b(ops.ScatterNd(), b.transpose(x, order), b.promoted(values), *given)
    return b.transpose(written, map(order.index, range(x.rank)))


@lowers("index_copy")
def index_copy(b: Lowerer, x: Value, dim: int, index: Value, source: Value) -> Value:
    return index_put(b, x, [*[None] * axis_of(x, dim), b.with_rank(index, 1)], source)


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(b: Lowerer, x: Value, dim: int, index: Value, value: Operand) -> Value:
    return index_copy(b, x, dim, index, b.promoted(value))


@lowers("scatter.src scatter.value")
def scatter(
    b: Lowerer, x: Value, dim: int, index: Value, src: Value | None = None, value: float = 0
) -> Value:
    axis = axis_of(x, dim)
    if index.rank != x.rank:
        raise Unsupported("its index has another rank")
    values = b.promoted(src or value)
    for each in range(values.rank):
        values = b.slice(values, each, 0, index.shape[each])
    grid = [literal(line, DType.I64) for line in np.indices(index.shape, sparse=True)]
    return b(ops.ScatterNd(), x, values, *grid[:axis], index, *grid[axis + 1 :])


@lowers("masked_scatter")
def masked_scatter(b: Lowerer, x: Value, mask: Value, source: Value) -> Value:
    return b(ops.MaskedScatter(), b.expand(x, b.result.shape), mask, source)
