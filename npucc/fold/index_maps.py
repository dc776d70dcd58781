"""Follows each element through rearranging ops, so that a rule matches what they do.

`rotate_half` or `repeat_kv` can be spelled in many ways. Numbering the elements and running the
spelling on the numbers tells whether it is the one, however it was written.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from npucc.interp.const_eval import evaluate
from npucc.interp.kernels import run_kernel
from npucc_ir import ops
from npucc_ir.graph import Value, in_dependency_order
from npucc_ir.types import Shape

_DEPTH = 8
_MAX_ELEMENTS = 1 << 28


def _moved_operands(value: Value, signed: bool) -> Sequence[Value]:
    """The operands whose elements `value` is made of, if it only moves (or negates) them."""
    if value.producer is None:
        return ()
    op, operands = value.producer.op, value.producer.operands
    if isinstance(op, ops.Concat) or (signed and isinstance(op, ops.Neg)):
        return operands
    if isinstance(op, ops.Move) and all(each.literal is not None for each in operands[1:]):
        return operands[:1]
    if signed and isinstance(op, ops.Mul):
        for x, signs in (operands, operands[::-1]):
            if signs.literal is not None and bool((np.abs(signs.literal) == 1).all()):
                return (x,)
    return ()


class Rearrangement:
    """How `values` are made by moving the elements of some leaves, a few ops further up."""

    def __init__(
        self, values: Sequence[Value], *, stop_at: Collection[Value] = (), signed: bool = False
    ) -> None:
        self._moved: dict[Value, Sequence[Value]] = {}
        frontier = list(values)
        for _ in range(_DEPTH):
            fresh = [
                v for v in dict.fromkeys(frontier) if v not in self._moved and v not in stop_at
            ]
            self._moved |= {value: _moved_operands(value, signed) for value in fresh}
            frontier = [operand for value in fresh for operand in self._moved[value]]
        self.values = list(values)
        self.members = list(in_dependency_order(values, lambda v: self._moved.get(v, ())))
        self.leaves = [value for value in self.members if not self._moved.get(value)]

    @property
    def is_traceable(self) -> bool:
        return 0 < sum(leaf.type.elements for leaf in self.leaves) <= _MAX_ELEMENTS

    @property
    def key(self) -> Hashable:
        """A key that is equal for rearrangements spelled alike, on whichever tensors."""
        place = {value: index for index, value in enumerate(self.members)}

        def spelling(value: Value) -> Hashable:
            if value.producer is None or not self._moved.get(value):
                return value.shape
            return value.producer.op, tuple(place.get(x, x) for x in value.producer.operands)

        return tuple(map(spelling, self.members)), tuple(place[value] for value in self.values)

    def trace(self) -> dict[Value, Tensor]:
        """Every member with its elements' numbers, counted from 1 and negative where negated."""
        numbers: dict[Value, Tensor] = {}
        first = 1
        for leaf in self.leaves:
            stop = first + leaf.type.elements
            numbers[leaf] = torch.arange(first, stop, dtype=torch.int32).view(leaf.shape)
            first = stop
        for value in self.members:
            if value not in numbers and (node := value.producer):
                moved = self._moved[value]
                operands = [numbers[x] if x in moved else evaluate(x).int() for x in node.operands]
                (numbers[value],) = run_kernel(node.op, operands)
        return numbers


def transposition(source: Tensor, wanted: Tensor) -> Shape | None:
    """The order of `source`'s axes that lists its numbers as `wanted` does, if there is one."""
    if source.numel() != wanted.numel():
        return None
    flat = wanted.reshape(-1)
    order: list[int] = []
    remaining = [axis for axis in range(source.dim()) if source.shape[axis] > 1]
    step = 1
    while remaining:  # the innermost axis is the one whose second element comes next
        seconds = {
            int(source.select(axis, 1)[(0,) * (source.dim() - 1)]): axis for axis in remaining
        }
        if (axis := seconds.get(int(flat[step]))) is None:
            return None
        order.insert(0, axis)
        remaining.remove(axis)
        step *= source.shape[axis]
    ordered = iter(order)
    full = tuple(next(ordered) if size > 1 else axis for axis, size in enumerate(source.shape))
    return full if torch.equal(source.permute(full).reshape(-1), flat) else None
