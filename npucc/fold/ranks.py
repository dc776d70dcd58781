"""Lowers the rank of a node that has more axes than the target takes."""

from __future__ import annotations

import dataclasses
import math
from itertools import groupby

from npucc.fold.legalize import legalizes
from npucc.fold.rewriter import Replacement, Rewriter
from npucc_ir import ops
from npucc_ir.graph import Value
from npucc_ir.types import Shape


def _sizes(shape: Shape, groups: list[list[int]]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


@legalizes(ops.Transpose)
def transpose_in_steps(b: Rewriter, op: ops.Transpose, x: Value) -> Replacement:
    """Split a transpose into rank-4 ones, each of which brings one run of axes forward."""
    if x.rank <= 4:
        return None
    shape = x.shape
    current = [axis for axis in range(x.rank) if shape[axis] != 1]
    wanted = [axis for axis in op.order if shape[axis] != 1]
    for done, axis in enumerate(wanted):
        start = stop = current.index(axis)
        while stop < len(current) and current[stop] == wanted[done + stop - start]:
            stop += 1
        if start != done:
            groups = [current[:done], current[done:start], current[start:stop], current[stop:]]
            x = b.transpose(b.reshape(x, _sizes(shape, groups)), (0, 2, 1, 3))
            current = groups[0] + groups[2] + groups[1] + groups[3]
    return b.reshape(x, b.root.result.shape)


@legalizes(ops.Elementwise, ops.Expand)
def merged_broadcast_axes(b: Rewriter, op: ops.Op, *operands: Value) -> Replacement:
    """Merge neighbouring axes along which the same operands are broadcast."""
    shape = b.root.result.shape
    padded = [(1,) * (len(shape) - x.rank) + x.shape for x in operands]
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    groups = [list(run) for _, run in groupby(axes, lambda axis: [s[axis] == 1 for s in padded])]
    if len(groups) >= len(shape):
        return None
    merged = [
        b.reshape(x, _sizes(s, groups)) if x.rank else x
        for x, s in zip(operands, padded, strict=True)
    ]
    op = ops.Expand(_sizes(shape, groups)) if isinstance(op, ops.Expand) else op
    return b.reshape(b(op, *merged), shape)


@legalizes(ops.Slice, ops.Concat, ops.AxisNormalizing, ops.Reduce)
def merged_bystander_axes(b: Rewriter, op: ops.Op, *operands: Value) -> Replacement:
    """Reduce an op along one axis to three axes: those before it, itself, and those after it."""
    axes = op.axes if isinstance(op, ops.Reduce) else (vars(op)["axis"],)
    first, stop, rank = axes[0], axes[-1] + 1, operands[0].rank
    groups = [list(range(first)), list(range(first, stop)), list(range(stop, rank))]
    groups = groups if stop < rank else groups[:2]
    if rank <= len(groups) or len(axes) != stop - first:
        return None
    changes: dict[str, object] = {"axes": (1,)} if isinstance(op, ops.Reduce) else {"axis": 1}
    merged = [b.reshape(x, _sizes(x.shape, groups)) for x in operands]
    return b.reshape(b(dataclasses.replace(op, **changes), *merged), b.root.result.shape)


RULES = [transpose_in_steps, merged_broadcast_axes, merged_bystander_axes]
