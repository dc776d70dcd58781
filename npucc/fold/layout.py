"""Clean-up of reshapes, transposes, slices, concatenations and gathers."""

from __future__ import annotations

from bisect import bisect_left
from itertools import accumulate, pairwise

import numpy as np
import torch

from npucc.fold.index_maps import Rearrangement
from npucc.fold.match import before_reshape, made_by
from npucc.fold.rewriter import Replacement, Rewriter, rule
from npucc_ir import ops
from npucc_ir.graph import Value


@rule(ops.Reshape, fuses=False)
def reshape_chain(b: Rewriter, op: ops.Reshape, x: Value) -> Replacement:
    inner = made_by(x, ops.Reshape)
    return b.reshape(inner.x, op.shape) if inner else None


@rule(ops.Transpose, fuses=False)
def transpose_chain(b: Rewriter, op: ops.Transpose, x: Value) -> Replacement:
    if inner := made_by(x, ops.Transpose):
        return b.transpose(inner.x, (inner.op.order[axis] for axis in op.order))
    moved = [axis for axis in op.order if x.shape[axis] != 1]
    return b.reshape(x, b.root.result.shape) if moved == sorted(moved) else None


def _long_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.shape) if size != 1]


@rule(ops.Transpose, fuses=False)
def transposes_around_unit_axes(b: Rewriter, op: ops.Transpose, x: Value) -> Replacement:
    """Merge two transposes around a reshape that only adds or drops axes of size 1."""
    middle = before_reshape(x)
    inner = made_by(middle, ops.Transpose)
    if not inner or [n for n in x.shape if n != 1] != [n for n in middle.shape if n != 1]:
        return None
    sources = (inner.op.order[axis] for axis in _long_axes(middle))
    source_of = dict(zip(_long_axes(x), sources, strict=True))
    moved = (source_of[axis] for axis in op.order if axis in source_of)
    order = [next(moved) if size != 1 else axis for axis, size in enumerate(inner.x.shape)]
    return b.reshape(b.transpose(inner.x, order), b.root.result.shape)


@rule(ops.Expand, fuses=False)
def expand_chain(b: Rewriter, op: ops.Expand, x: Value) -> Replacement:
    inner = made_by(x, ops.Expand)
    return b.expand(inner.x, op.shape) if inner else None


@rule(ops.Slice, fuses=False)
def slice_chain(b: Rewriter, op: ops.Slice, x: Value) -> Replacement:
    inner = made_by(x, ops.Slice)
    if not inner or inner.op.axis != op.axis:
        return None
    kept = range(inner.op.start, inner.op.stop, inner.op.step)[op.start : op.stop : op.step]
    return b.slice(inner.x, op.axis, kept[0], kept[-1] + 1, kept.step) if kept else None


@rule(ops.Slice, fuses=False)
def slice_of_concat(b: Rewriter, op: ops.Slice, x: Value) -> Replacement:
    joined = made_by(x, ops.Concat)
    if not joined or joined.op.axis != op.axis:
        return None
    sizes = (part.shape[op.axis] for part in joined.operands)
    edges = b.remembered(("edges", x), lambda: list(accumulate(sizes, initial=0)))
    index = max(bisect_left(edges, op.stop) - 1, 0)
    if (start := edges[index]) > op.start:
        return None
    return b.slice(joined.operands[index], op.axis, op.start - start, op.stop - start, op.step)


@rule(ops.Slice, fuses=False)
def whole_parts_of_concat(b: Rewriter, op: ops.Slice, x: Value) -> Replacement:
    """Replace a slice of whole parts by those parts, as filling a buffer in pieces leaves."""
    joined = made_by(x, ops.Concat)
    if not joined or (joined.op.axis, op.step) != (op.axis, 1) or len(joined.operands) > 3:
        return None
    edges = list(accumulate((part.shape[op.axis] for part in joined.operands), initial=0))
    if op.start not in edges or op.stop not in edges or op.start == op.stop:
        return None
    return b.concat(joined.operands[edges.index(op.start) : edges.index(op.stop)], op.axis)


def _is_read_once(value: Value) -> bool:
    return value.has_one_user and sum(map(len, value.users.values())) == 1


@rule(ops.Concat, fuses=False)
def concat_chain(b: Rewriter, op: ops.Concat, *parts: Value) -> Replacement:
    """Flatten nested concatenations, starting from the last so that it takes linear time."""
    if any(user.op == op or isinstance(user.op, ops.Slice) for user in b.root.users):
        return None
    flat, waiting = [], list(reversed(parts))
    while waiting:
        part = waiting.pop()
        if part.producer and part.producer.op == op and _is_read_once(part):
            waiting += reversed(part.producer.operands)
        else:
            flat.append(part)
    return b.concat(flat, op.axis) if flat != list(parts) else None


@rule(ops.Concat, fuses=False)
def rejoined_pieces(b: Rewriter, op: ops.Concat, *parts: Value) -> Replacement:
    """Drop a concatenation that puts the pieces of one tensor back as they were."""
    slices = [made_by(before_reshape(part), ops.Slice) for part in parts]
    whole = slices[0].x if slices[0] else None
    if whole is None or not all(piece and piece.x is whole for piece in slices):
        return None
    result = b.root.result
    pieces = Rearrangement([result], stop_at=[whole])
    if whole.type.elements != result.type.elements or pieces.leaves != [whole]:
        return None

    def is_identity() -> bool:
        numbers = pieces.trace()
        return torch.equal(numbers[result].reshape(-1), numbers[whole].reshape(-1))

    matches = pieces.is_traceable and b.remembered(("rejoined", pieces.key), is_identity)
    return b.reshape(whole, result.shape) if matches else None


@rule(ops.Concat, fuses=False)
def adjacent_slices(b: Rewriter, op: ops.Concat, *parts: Value) -> Replacement:
    slices = [piece for part in parts if (piece := made_by(part, ops.Slice))]
    if len(slices) != len(parts) or any(s.op.axis != op.axis or s.op.step != 1 for s in slices):
        return None
    if any(a.x is not z.x or a.op.stop != z.op.start for a, z in pairwise(slices)):
        return None
    return b.slice(slices[0].x, op.axis, slices[0].op.start, slices[-1].op.stop)


@rule(ops.Concat, fuses=False)
def concat_of_transposes(b: Rewriter, op: ops.Concat, *parts: Value) -> Replacement:
    turned = [
        each for part in parts if part.has_one_user and (each := made_by(part, ops.Transpose))
    ]
    if len(turned) != len(parts) or len({each.op for each in turned}) != 1:
        return None
    order = turned[0].op.order
    return b.transpose(b.concat([each.x for each in turned], order[op.axis]), order)


@rule(ops.GatherNd, fuses=False)
def static_gather(b: Rewriter, op: ops.GatherNd, x: Value, *indices: Value) -> Replacement:
    """Simplify a gather at known positions to one axis, and evenly spaced ones to a slice."""
    arrays = [index.literal for index in indices if index.literal is not None]
    sizes = x.shape[op.axis : op.axis + len(indices)]
    if x.is_constant or len(arrays) != len(indices) or not b.root.result.type.elements:
        return None
    if any(((a < -size) | (a >= size)).any() for a, size in zip(arrays, sizes, strict=True)):
        return None  # it will fail when it runs, and say where
    positions = np.asarray(np.ravel_multi_index(tuple(arrays), sizes, mode="wrap"))
    flat = b.flatten(x, op.axis, op.axis + len(indices))
    first, last, steps = positions.flat[0], positions.flat[-1], np.diff(positions.reshape(-1))
    step = int(steps[0]) if steps.size else 1
    if step > 0 and (steps == step).all():
        return b.reshape(
            b.slice(flat, op.axis, int(first), int(last) + 1, step), b.root.result.shape
        )
    return b.take(flat, op.axis, positions) if len(indices) > 1 else None


RULES = [
    reshape_chain,
    transpose_chain,
    transposes_around_unit_axes,
    expand_chain,
    slice_chain,
    slice_of_concat,
    adjacent_slices,
    rejoined_pieces,
    concat_of_transposes,
    static_gather,
]
