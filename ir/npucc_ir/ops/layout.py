"""Ops that rearrange, select or place elements without computing on them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from npucc_ir.ops.base import (
    MANY,
    Op,
    Types,
    Unit,
    broadcast_shape,
    require,
    require_axis,
    require_same_dtype,
)
from npucc_ir.types import DType, Shape, TensorType


class Move(Op):
    unit = Unit.MOVE
    keeps_codes = passes_sentinels = True

    def elements_read(self, index: int, operands: Types, results: Types) -> int:
        return min(operands[index].elements, results[0].elements)

    def vector_work(self, operands: Types, results: Types) -> int:
        return results[0].elements


class Reshape(Move, kind="reshape"):
    shape: Shape

    is_view = True
    scaled_operands = (0,)

    def carried_axis(self, axis: int, x: TensorType, result: TensorType) -> int | None:
        places = [(math.prod(self.shape[:n]), size) for n, size in enumerate(self.shape)]
        place = (math.prod(x.shape[:axis]), x.shape[axis])
        return places.index(place) if place in places else None

    def infer(self, operands: Types) -> TensorType:
        fits = min(self.shape, default=0) >= 0 and math.prod(self.shape) == operands[0].elements
        require(fits, "the number of elements must not change")
        return operands[0].with_shape(self.shape)

    def vector_work(self, operands: Types, results: Types) -> int:
        return 0


class Transpose(Move, kind="transpose"):
    order: tuple[int, ...]

    is_strided = True
    scaled_operands = (0,)

    def carried_axis(self, axis: int, x: TensorType, result: TensorType) -> int | None:
        return self.order.index(axis)

    def infer(self, operands: Types) -> TensorType:
        (x,) = operands
        require(sorted(self.order) == list(range(x.rank)), "the order must permute all axes")
        return x.with_shape(x.shape[axis] for axis in self.order)

    def vector_work(self, operands: Types, results: Types) -> int:
        moved = [axis for axis in self.order if operands[0].shape[axis] != 1]
        return 0 if moved == sorted(moved) else results[0].elements


class Expand(Move, kind="expand"):
    shape: Shape

    def infer(self, operands: Types) -> TensorType:
        (x,) = operands
        require(broadcast_shape(x.shape, self.shape) == self.shape, "only axes of size 1 can grow")
        return x.with_shape(self.shape)


class Slice(Move, kind="slice"):
    axis: int
    start: int
    stop: int
    step: int = 1

    scaled_operands = (0,)

    def infer(self, operands: Types) -> TensorType:
        (x,) = operands
        require_axis(self.axis, x)
        inside = 0 <= self.start <= self.stop <= x.shape[self.axis] and self.step > 0
        require(inside, "the bounds must lie inside the axis")
        return x.with_axis(self.axis, len(range(self.start, self.stop, self.step)))


class Concat(Op, kind="concat"):
    axis: int
    arity = range(1, MANY)
    joins = passes_sentinels = True

    def infer(self, operands: Types) -> TensorType:
        for operand in operands:
            require_axis(self.axis, operand)
        rest = {t.with_axis(self.axis, 0) for t in operands}
        require(len(rest) == 1, "operands may differ along the axis only")
        return operands[0].with_axis(self.axis, sum(t.shape[self.axis] for t in operands))


class Pad(Op, kind="pad"):
    before: tuple[int, ...]
    after: tuple[int, ...]
    value: float = 0

    joins = passes_sentinels = True

    def mixed_axes(self, x: TensorType) -> Iterable[int]:
        return [axis for axis in range(x.rank) if self.before[axis] or self.after[axis]]

    def infer(self, operands: Types) -> TensorType:
        (x,) = operands
        require(len(self.before) == len(self.after) == x.rank, "every axis needs its amounts")
        require(min(self.before + self.after, default=0) >= 0, "amounts must not be negative")
        return x.with_shape(map(sum, zip(self.before, x.shape, self.after, strict=True)))


def _index_shape(indices: Types) -> Shape:
    require(all(t.dtype.is_integer for t in indices), "indices must be integers")
    return broadcast_shape(*(t.shape for t in indices))


class GatherNd(Move, kind="gather_nd"):
    """`x[..., i, j]`: consecutive axes from `axis` on, indexed by tensors that broadcast."""

    axis: int
    arity = range(2, MANY)

    def infer(self, operands: Types) -> TensorType:
        x, *indices = operands
        end = self.axis + len(indices)
        require_axis(end - 1, x)
        return x.with_shape(x.shape[: self.axis] + _index_shape(indices) + x.shape[end:])


class Gather(GatherNd, kind="gather"):
    """`x[..., index]` along one axis. A negative index counts from the end."""

    arity = range(2, 3)


class GatherElements(Move, kind="gather_elements"):
    axis: int
    arity = range(2, 3)

    def infer(self, operands: Types) -> TensorType:
        x, index = operands
        require_axis(self.axis, x)
        require(index.rank == x.rank, "the index must have the operand's rank")
        return x.with_shape(_index_shape([index]))


class Embedding(Move, kind="embedding"):
    from_end: bool = False  # a negative id counts from the end, and is no error

    arity = range(2, 3)
    is_lookup = True

    def infer(self, operands: Types) -> TensorType:
        table, ids = operands
        require(table.rank == 2, "the table must be a matrix")
        return table.with_shape((*_index_shape([ids]), table.shape[1]))


class ScatterNd(Op, kind="scatter_nd"):
    """A copy of `x` with `x[i, j] = values`; the operands are x, values and the indices."""

    arity = range(3, MANY)
    joins = passes_sentinels = True

    def infer(self, operands: Types) -> TensorType:
        x, values, *indices = operands
        require_same_dtype([x, values])
        require_axis(len(indices) - 1, x)
        written = _index_shape(indices) + x.shape[len(indices) :]
        require(broadcast_shape(values.shape, written) == written, "values must fit their place")
        return x


class MaskedScatter(Op, kind="masked_scatter"):
    """A copy of `x` whose masked elements are taken, in order, from a source."""

    arity = range(3, 4)
    joins = passes_sentinels = True

    def infer(self, operands: Types) -> TensorType:
        x, mask, source = operands
        require_same_dtype([x, source])
        require(mask.dtype is DType.BOOL, "the mask must be boolean")
        require(broadcast_shape(x.shape, mask.shape) == x.shape, "the mask must fit the operand")
        return x
