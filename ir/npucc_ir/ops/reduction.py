"""Ops that combine elements along axes: reductions, softmax, norms and top-k."""

from __future__ import annotations

from collections.abc import Iterable

from npucc_ir.ops.base import Op, OverAllAxes, OverLastAxis, Types, require, require_axis
from npucc_ir.types import DType, TensorType


class Reduce(Op):
    """A reduction. The reduced axes stay, with size 1."""

    axes: tuple[int, ...]

    def mixed_axes(self, x: TensorType) -> Iterable[int]:
        return self.axes

    def infer(self, operands: Types) -> TensorType:
        (x,) = operands
        require(self.axes and list(self.axes) == sorted(set(self.axes)), "axes must be ascending")
        for axis in self.axes:
            require_axis(axis, x)
            x = x.with_axis(axis, 1)
        return x


class ReduceSum(Reduce, kind="reduce_sum"):
    scaled_operands = (0,)


class ReduceMean(Reduce, kind="reduce_mean"):
    scaled_operands = (0,)


class ReduceMax(Reduce, kind="reduce_max"):
    selects = True


class ReduceMin(Reduce, kind="reduce_min"):
    selects = True


# fmt: off
class ReduceProd(Reduce, kind="reduce_prod"): ...
class ReduceL2(Reduce, kind="reduce_l2"): ...
# fmt: on


class Normalizing(Op):
    is_strided = True

    def vector_work(self, operands: Types, results: Types) -> int:
        return 2 * results[0].elements  # one pass for the statistic and one to apply it


class AxisNormalizing(Normalizing):
    axis: int

    mask_operands = (0,)

    def infer(self, operands: Types) -> TensorType:
        require_axis(self.axis, operands[0])
        require(operands[0].dtype.is_float, "the operand must be floating-point")
        return operands[0]


class Softmax(AxisNormalizing, kind="softmax"):
    bounds = (0, 1)


class LogSoftmax(AxisNormalizing, kind="log_softmax"):
    passes_sentinels = True


def _per_feature(operands: Types, axis: int) -> TensorType:
    x, *parameters = operands
    require_axis(axis, x)
    require(all(t.dtype.is_float for t in operands), "operands must be floating-point")
    require(all(t.shape == (x.shape[axis],) for t in parameters), "one parameter a feature")
    return x


class LayerNorm(Normalizing, OverLastAxis, kind="layer_norm"):
    """Normalizes the last axis in at least 32 bits, with an optional weight and bias."""

    eps: float
    arity = range(1, 4)
    channel_axis = -1

    def infer(self, operands: Types) -> TensorType:
        return _per_feature(operands, operands[0].rank - 1)


class RmsNorm(Normalizing, OverLastAxis, kind="rms_norm"):
    """Divides by the last axis's RMS in at least 32 bits. A weight applies in its own type."""

    eps: float
    arity = range(1, 3)
    channel_axis = -1

    def infer(self, operands: Types) -> TensorType:
        return _per_feature(operands, operands[0].rank - 1)


class GroupNorm(Normalizing, OverAllAxes, kind="group_norm"):
    groups: int
    eps: float
    arity = range(1, 4)
    channel_axis = 1

    def infer(self, operands: Types) -> TensorType:
        x = _per_feature(operands, 1)
        require(self.groups > 0 and x.shape[1] % self.groups == 0, "groups must divide channels")
        return x


class BatchNorm(Op, kind="batch_norm"):
    """`x * scale + shift` along axis 1, with the running statistics already in both."""

    arity = range(3, 4)
    channel_axis = 1

    def infer(self, operands: Types) -> TensorType:
        return _per_feature(operands, 1)


class Topk(Op, kind="topk"):
    k: int
    axis: int
    largest: bool = True
    sorted: bool = True

    selects = True

    def infer(self, operands: Types) -> Types:
        (x,) = operands
        require_axis(self.axis, x)
        require(0 <= self.k <= x.shape[self.axis], "k must not exceed the axis")
        values = x.with_axis(self.axis, self.k)
        return values, values.with_dtype(DType.I64)
