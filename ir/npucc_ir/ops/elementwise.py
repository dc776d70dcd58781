"""Ops that compute each element of the result from the same element of their operands."""

from __future__ import annotations

from npucc_ir.ops.base import Op, Types, broadcast_shape, require, require_same_dtype
from npucc_ir.types import DType, TensorType


class Elementwise(Op, abstract=True):
    pass


class Unary(Elementwise, abstract=True):
    def infer(self, operands: Types) -> TensorType:
        dtype = operands[0].dtype
        require(dtype.is_float or dtype.is_integer, "the operand must be a real number")
        return operands[0]


class FloatUnary(Unary, abstract=True):
    def infer(self, operands: Types) -> TensorType:
        require(operands[0].dtype.is_float, "the operand must be floating-point")
        return operands[0]


class Activation(FloatUnary, abstract=True):
    pass


# fmt: off
class Abs(Unary): ...
class Neg(Unary): ...
class Ceil(FloatUnary): ...
class Floor(FloatUnary): ...
class Reciprocal(FloatUnary): ...
class Sqrt(FloatUnary): ...
class Rsqrt(FloatUnary): ...
class Exp(FloatUnary): ...
class Log(FloatUnary): ...
class Erf(FloatUnary): ...
class Sin(FloatUnary): ...
class Cos(FloatUnary): ...
class Relu(Activation): ...
class Sigmoid(Activation): ...
class Tanh(Activation): ...
class Silu(Activation): ...
class Mish(Activation): ...
class Hardswish(Activation): ...
class Hardsigmoid(Activation): ...
class LogSigmoid(Activation): ...
# fmt: on


class Gelu(Activation):
    approximate: str = "none"  # or "tanh", or "sigmoid" for x * sigmoid(1.702 x)


class LeakyRelu(Activation):
    slope: float


class Elu(Activation):
    alpha: float


class Softplus(Activation):
    beta: float
    threshold: float


class Clip(Unary):
    low: float | None
    high: float | None


class Pow(Unary):
    exponent: float


class Cast(Elementwise):
    dtype: DType

    def infer(self, operands: Types) -> TensorType:
        return operands[0].with_dtype(self.dtype)

    def vector_work(self, operands: Types, results: Types) -> int:
        return 0 if operands[0].dtype.is_float and self.dtype.is_float else results[0].elements


class Binary(Elementwise, abstract=True):
    arity = range(2, 3)

    def infer(self, operands: Types) -> TensorType:
        a, b = operands
        # As in PyTorch, a Python scalar beside a 16-bit float is not first rounded to 16 bits.
        if not (a.dtype in (DType.F16, DType.BF16) and b == TensorType(DType.F32, ())):
            require_same_dtype(operands)
        return a.with_shape(broadcast_shape(a.shape, b.shape))


# fmt: off
class Add(Binary): ...
class Sub(Binary): ...
class Mul(Binary): ...
class Div(Binary): ...
class Maximum(Binary): ...
class Minimum(Binary): ...
# fmt: on


class Glu(Binary):
    """`activation(gate) * value`, the middle of a gated MLP."""

    activation: str  # silu, sigmoid, relu, gelu or gelu_tanh


class Compare(Binary):
    relation: str  # eq, ne, lt, le, gt or ge

    def infer(self, operands: Types) -> TensorType:
        return super().infer(operands).with_dtype(DType.BOOL)


class Logic(Elementwise, abstract=True):
    arity = range(2, 3)

    def infer(self, operands: Types) -> TensorType:
        require(all(t.dtype is DType.BOOL for t in operands), "operands must be boolean")
        return operands[0].with_shape(broadcast_shape(*(t.shape for t in operands)))


# fmt: off
class And(Logic): ...
class Or(Logic): ...
class Xor(Logic): ...
# fmt: on


class Not(Logic):
    arity = range(1, 2)


class Where(Elementwise):
    arity = range(3, 4)

    def infer(self, operands: Types) -> TensorType:
        require(operands[0].dtype is DType.BOOL, "the condition must be boolean")
        require_same_dtype(operands[1:])
        return operands[1].with_shape(broadcast_shape(*(t.shape for t in operands)))
