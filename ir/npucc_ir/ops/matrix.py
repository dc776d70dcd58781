"""Matrix products, recurrent layers and mixtures of experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from npucc_ir.ops.base import (
    Op,
    OverAllAxes,
    OverLastAxis,
    Types,
    Unit,
    broadcast_shape,
    require,
    require_same_dtype,
)
from npucc_ir.types import DType, TensorType


class MatrixOp(Op):
    unit = Unit.MATRIX

    def vector_work(self, operands: Types, results: Types) -> int:
        return results[0].elements


class Linear(MatrixOp, OverLastAxis, kind="linear"):
    """`x @ weight.T + bias`; the bias is optional."""

    arity = range(2, 4)
    weight_axes: ClassVar[Mapping[int, int]] = {1: 0}
    bias_operands = (2,)
    channel_axis = -1
    is_gemm = True

    @property
    def is_dense(self) -> bool:
        return True

    def infer(self, operands: Types) -> TensorType:
        x, weight, *bias = operands
        require_same_dtype(operands)
        require(weight.rank == 2 and x.shape[-1:] == weight.shape[1:], "the weight must fit x")
        require(all(t.shape == weight.shape[:1] for t in bias), "one bias an output feature")
        return x.with_axis(-1, weight.shape[0])

    def macs(self, operands: Types, results: Types) -> int:
        return results[0].elements * operands[0].shape[-1]


class Matmul(MatrixOp, OverLastAxis, kind="matmul"):
    arity = range(2, 3)
    is_gemm = True

    def infer(self, operands: Types) -> TensorType:
        a, b = operands
        require_same_dtype(operands)
        require(min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-2], "inner sizes must agree")
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        return a.with_shape((*batch, a.shape[-2], b.shape[-1]))

    def macs(self, operands: Types, results: Types) -> int:
        return results[0].elements * operands[0].shape[-1]


class Recurrent(MatrixOp, OverAllAxes):
    """One recurrent layer in one direction, with PyTorch's order of gates.

    Operands: x [steps, batch, features], input and hidden weights, input and hidden biases, and
    the initial states [batch, hidden]. Results: every step's output and the final states.
    """

    reverse: bool
    gates: ClassVar[int]
    arity = range(6, 7)
    weight_axes: ClassVar[Mapping[int, int]] = {1: 0, 2: 0}
    bias_operands = (3, 4)

    def infer(self, operands: Types) -> Types:
        require_same_dtype(operands)
        x, states = operands[0], operands[5:]
        require(x.rank == 3 and states[0].rank == 2, "x must have rank 3 and a state rank 2")
        (steps, batch, features), hidden = x.shape, states[0].shape[1]
        rows = self.gates * hidden
        expected = [(rows, features), (rows, hidden), (rows,), (rows,)]
        expected += [(batch, hidden)] * len(states)
        require([t.shape for t in operands[1:]] == expected, "weights and states must fit x")
        return x.with_shape((steps, batch, hidden)), *states

    def macs(self, operands: Types, results: Types) -> int:
        steps, batch, _ = operands[0].shape
        return steps * batch * (operands[1].elements + operands[2].elements)

    def vector_work(self, operands: Types, results: Types) -> int:
        return 2 * self.gates * results[0].elements


class Rnn(Recurrent, kind="rnn"):
    activation: str  # tanh or relu
    gates = 1


class Gru(Recurrent, kind="gru"):
    gates = 3


class Lstm(Recurrent, kind="lstm"):
    gates = 4
    arity = range(7, 8)


class MoeDispatch(Op, kind="moe_dispatch"):
    """Groups rows by the expert each is routed to.

    From one expert id a row: the sorted ids, the order that sorts them, and where each expert's
    rows end.
    """

    experts: int

    def infer(self, operands: Types) -> Types:
        (ids,) = operands
        require(ids.rank == 1 and ids.dtype is DType.I64, "ids must be a vector of i64")
        return ids, ids, TensorType(DType.I32, (self.experts,))


class MoeLinear(MatrixOp, kind="moe_linear"):
    """Each expert's rows times its own weight [experts, out, in]; the third operand ends them."""

    arity = range(3, 4)
    weight_axes: ClassVar[Mapping[int, int]] = {1: 1}

    def infer(self, operands: Types) -> TensorType:
        x, weight, ends = operands
        require_same_dtype([x, weight])
        require(weight.rank == 3 and x.shape[1:] == weight.shape[2:], "the weights must fit x")
        require(ends.dtype.is_integer and ends.shape == weight.shape[:1], "one end an expert")
        return x.with_axis(1, weight.shape[1])

    def elements_read(self, index: int, operands: Types, results: Types) -> int:
        rows, (experts, outputs, inputs) = operands[0].shape[0], operands[1].shape
        return min(rows, experts) * outputs * inputs if index == 1 else operands[index].elements

    def macs(self, operands: Types, results: Types) -> int:
        return results[0].elements * operands[0].shape[-1]


class MoeCombine(Op, kind="moe_combine"):
    """Undoes a dispatch, and sums each token's rows under its routing weights [tokens, k].

    Operands: the rows, the order that the dispatch gave, and the routing weights.
    """

    arity = range(3, 4)

    def infer(self, operands: Types) -> TensorType:
        rows, order, weights = operands
        require(rows.rank == weights.rank == 2, "rows and weights must be matrices")
        require(order.shape == rows.shape[:1] == (weights.elements,), "one weight a row")
        return weights.with_axis(1, rows.shape[1])
