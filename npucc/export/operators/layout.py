"""The ops that rearrange, select or place elements, in ONNX."""

from __future__ import annotations

import math

from npucc.export.operators.registry import exports
from npucc.export.writer import Writer
from npucc_ir import ops
from npucc_ir.graph import Node
from npucc_ir.types import DType, Shape, broadcast


@exports(ops.Reshape, ops.Transpose, ops.Expand, ops.Slice, ops.Pad)
def rearranged(w: Writer, op: ops.Op, node: Node, x: str) -> str:
    match op:
        case ops.Transpose(order):
            return w("Transpose", x, perm=order) if order else x
        case ops.Expand(shape):
            return w("Expand", x, w.ints(shape))
        case ops.Slice(axis, start, stop, step):
            return w.slice(x, axis, start, stop, step)
        case ops.Pad(before, after, value):
            return w("Pad", x, w.ints(before + after), w.constant(value, node.result.dtype))
    return w.reshape(x, node.result.shape)


@exports(ops.Concat)
def concat(w: Writer, op: ops.Concat, node: Node, *parts: str) -> str:
    return w("Concat", *parts, axis=op.axis)


def _indices(w: Writer, node: Node, names: tuple[str, ...]) -> list[str]:
    """The node's last operands, as int64."""
    pairs = zip(names, node.operands[-len(names) :], strict=True)
    return [name if value.dtype is DType.I64 else w.cast(name, DType.I64) for name, value in pairs]


@exports(ops.Gather, ops.Embedding, ops.GatherElements)
def gather(w: Writer, op: ops.Op, node: Node, x: str, index: str) -> str:
    name = "GatherElements" if isinstance(op, ops.GatherElements) else "Gather"
    return w(name, x, *_indices(w, node, (index,)), axis=getattr(op, "axis", 0))


@exports(ops.GatherNd)
def gather_nd(w: Writer, op: ops.GatherNd, node: Node, x: str, *indices: str) -> str:
    shape, end = node.operands[0].shape, op.axis + len(indices)
    flat = w.ints(0)
    for index, size in zip(_indices(w, node, indices), shape[op.axis : end], strict=True):
        flat = w("Add", w("Mul", flat, w.ints(size)), w("Mod", index, w.ints(size)))
    merged = (*shape[: op.axis], math.prod(shape[op.axis : end]), *shape[end:])
    return w("Gather", w.reshape(x, merged), flat, axis=op.axis)


def _expanded(w: Writer, x: str, shape: Shape) -> str:
    return w("Expand", x, w.ints(shape))


@exports(ops.ScatterNd)
def scatter_nd(w: Writer, op: ops.Op, node: Node, x: str, values: str, *indices: str) -> str:
    shape = broadcast(*(value.shape for value in node.operands[2:])) or ()
    columns = [w.reshape(_expanded(w, i, shape), (*shape, 1)) for i in _indices(w, node, indices)]
    values = _expanded(w, values, shape + node.result.shape[len(indices) :])
    return w("ScatterND", x, w("Concat", *columns, axis=-1), values)


@exports(ops.MaskedScatter)
def masked_scatter(w: Writer, op: ops.Op, node: Node, x: str, mask: str, source: str) -> str:
    shape = node.result.shape
    chosen = w.cast(w.reshape(_expanded(w, mask, shape), [-1]), DType.I64)
    positions = w("Mul", w("CumSum", chosen, w.ints(0), exclusive=1), chosen)
    return w("Where", mask, w.reshape(w("Gather", w.reshape(source, [-1]), positions), shape), x)
