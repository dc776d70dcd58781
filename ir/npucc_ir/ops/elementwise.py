"""Ops that compute each element of the result from the same element of their operands."""

from __future__ import annotations

import dataclasses
import math

from npucc_ir.ops.base import OPS, Op, Types, broadcast_shape, require, require_same_dtype
from npucc_ir.types import DType, TensorType


class Elementwise(Op):
    is_elementwise = True

    def carried_axis(self, axis: int, x: TensorType, result: TensorType) -> int | None:
        return axis if x.shape == result.shape else None


class Unary(Elementwise):
    """An op on one operand. One without attributes is the ATen operator that its kind names."""

    def infer(self, operands: Types) -> TensorType:
        dtype = operands[0].dtype
        require(dtype.is_float or dtype.is_integer, "the operand must be a real number")
        return operands[0]


class FloatUnary(Unary):
    def infer(self, operands: Types) -> TensorType:
        require(operands[0].dtype.is_float, "the operand must be floating-point")
        return operands[0]


# fmt: off
class Abs(Unary, kind="abs"): ...
class Sqrt(FloatUnary, kind="sqrt"): ...
class Exp(FloatUnary, kind="exp"): ...
class Erf(FloatUnary, kind="erf"): ...
class Sin(FloatUnary, kind="sin"): ...
class Cos(FloatUnary, kind="cos"): ...
class LogSigmoid(FloatUnary, kind="log_sigmoid"): ...
# fmt: on


class Neg(Unary, kind="neg"):
    scaled_operands = (0,)


class Ceil(FloatUnary, kind="ceil"):
    gives_whole_numbers = True


class Floor(FloatUnary, kind="floor"):
    gives_whole_numbers = True


class Reciprocal(FloatUnary, kind="reciprocal"):
    pole_operands = (0,)


class Rsqrt(FloatUnary, kind="rsqrt"):
    pole_operands = (0,)


class Log(FloatUnary, kind="log"):
    compresses = True
    pole_operands = (0,)


class Sigmoid(FloatUnary, kind="sigmoid"):
    bounds, flat_outside = (0, 1), (-12, 12)


class Hardsigmoid(FloatUnary, kind="hardsigmoid"):
    bounds, flat_outside = (0, 1), (-3, 3)


class Tanh(FloatUnary, kind="tanh"):
    bounds, flat_outside = (-1, 1), (-6, 6)


class Silu(FloatUnary, kind="silu"):
    flat_outside = (-15, math.inf)


class Mish(FloatUnary, kind="mish"):
    flat_outside = (-15, math.inf)


class Hardswish(FloatUnary, kind="hardswish"):
    flat_outside = (-3, math.inf)


class Relu(FloatUnary, kind="relu"):
    scaled_operands = (0,)
    clamps = True


class Gelu(FloatUnary, kind="gelu"):
    approximate: str = "none"  # or "tanh", or "sigmoid" for x * sigmoid(1.702 x)

    @property
    def flat_outside(self) -> tuple[float, float]:
        return -9 if self.approximate == "sigmoid" else -5, math.inf


class LeakyRelu(FloatUnary, kind="leaky_relu"):
    slope: float

    scaled_operands = (0,)


class Elu(FloatUnary, kind="elu"):
    alpha: float


class Softplus(FloatUnary, kind="softplus"):
    beta: float
    threshold: float


class Clip(Unary, kind="clip"):
    low: float | None
    high: float | None

    clamps = passes_sentinels = True


class Pow(Unary, kind="pow"):
    exponent: float

    @property
    def compresses(self) -> bool:
        return 0 < self.exponent < 0.5

    @property
    def pole_operands(self) -> tuple[int, ...]:
        return (0,) if self.exponent < 0 else ()


class Cast(Elementwise, kind="cast"):
    dtype: DType

    scaled_operands = (0,)
    keeps_codes = passes_sentinels = True

    def infer(self, operands: Types) -> TensorType:
        return operands[0].with_dtype(self.dtype)

    def vector_work(self, operands: Types, results: Types) -> int:
        return 0 if operands[0].dtype.is_float and self.dtype.is_float else results[0].elements


class Binary(Elementwise):
    arity = range(2, 3)

    def infer(self, operands: Types) -> TensorType:
        a, b = operands
        # As in PyTorch, a Python scalar beside a 16-bit float is not first rounded to 16 bits.
        if not (a.dtype in (DType.F16, DType.BF16) and b == TensorType(DType.F32, ())):
            require_same_dtype(operands)
        return a.with_shape(broadcast_shape(a.shape, b.shape))


class Additive(Binary):
    scaled_operands = (0, 1)
    passes_sentinels = True


# fmt: off
class Add(Additive, kind="add"): ...
class Sub(Additive, kind="sub"): ...
class Mul(Binary, kind="mul"): ...
class Maximum(Binary, kind="maximum"): ...
class Minimum(Binary, kind="minimum"): ...
# fmt: on


class Div(Binary, kind="div"):
    pole_operands = (1,)


class Glu(Binary, kind="glu"):
    """`activation(gate) * value`, the middle of a gated MLP."""

    activation: str  # silu, sigmoid, relu, gelu or gelu_tanh

    scaled_operands = (1,)


class Compare(Binary, kind="compare"):
    relation: str  # eq, ne, lt, le, gt or ge

    def infer(self, operands: Types) -> TensorType:
        return super().infer(operands).with_dtype(DType.BOOL)


class Logic(Elementwise):
    arity = range(2, 3)

    def infer(self, operands: Types) -> TensorType:
        require(all(t.dtype is DType.BOOL for t in operands), "operands must be boolean")
        return operands[0].with_shape(broadcast_shape(*(t.shape for t in operands)))


# fmt: off
class And(Logic, kind="and"): ...
class Or(Logic, kind="or"): ...
class Xor(Logic, kind="xor"): ...
# fmt: on


class Not(Logic, kind="not"):
    arity = range(1, 2)


class Where(Elementwise, kind="where"):
    arity = range(3, 4)
    joins = passes_sentinels = True

    def infer(self, operands: Types) -> TensorType:
        require(operands[0].dtype is DType.BOOL, "the condition must be boolean")
        require_same_dtype(operands[1:])
        return operands[1].with_shape(broadcast_shape(*(t.shape for t in operands)))


def plain_unary_ops() -> list[type[Op]]:
    return [cls for cls in OPS.values() if issubclass(cls, Unary) and not dataclasses.fields(cls)]
