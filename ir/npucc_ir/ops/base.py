"""What every op defines: attributes, type rule, work and behaviour under quantization."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, dataclass_transform

from npucc_ir.types import Shape, TensorType, broadcast

Types = Sequence[TensorType]

OPS: dict[str, type[Op]] = {}


class TypeRuleError(Exception):
    """Operands that an op's type rule refuses."""


def require(condition: object, expectation: str) -> None:
    if not condition:
        raise TypeRuleError(expectation)


def require_axis(axis: int, tensor: TensorType) -> None:
    require(0 <= axis < tensor.rank, "the axis must be one of the operand's")


def require_same_dtype(operands: Types) -> None:
    require(len({t.dtype for t in operands}) == 1, "operands must have one element type")


def broadcast_shape(*shapes: Shape) -> Shape:
    shape = broadcast(*shapes)
    if shape is None:
        raise TypeRuleError("shapes must broadcast")
    return shape


class Unit(Enum):
    """The kind of work an op is, which decides its cost and how it is quantized."""

    MATRIX = "matrix"  # accumulates integer products exactly
    VECTOR = "vector"  # computes between quantized operands and results
    MOVE = "move"  # rearranges its first operand, whose encoding the result keeps


@dataclass_transform(frozen_default=True)
class _Attributes:
    """Makes each subclass a frozen dataclass, so that equal ops compare and hash as equal."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Op(_Attributes):
    """An operator with its attributes. A subclass's fields are the attributes.

    `class RmsNorm(Op)` registers the kind `rms_norm`; `abstract=True` registers nothing.
    """

    kind: ClassVar[str]
    unit: ClassVar[Unit] = Unit.VECTOR
    arity: ClassVar[range] = range(1, 2)
    # Operands that hold weights when they are constant, each with its axis of output channels.
    weight_axes: ClassVar[Mapping[int, int]] = {}
    bias_operands: ClassVar[tuple[int, ...]] = ()

    def __init_subclass__(cls, *, abstract: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not abstract:
            cls.kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
            OPS[cls.kind] = cls

    @property
    def label(self) -> str:
        """The operator's name in reports and selectors."""
        return self.kind

    @property
    def stem(self) -> str:
        """What its nodes are named after."""
        return self.kind

    @property
    def must_run(self) -> bool:
        """Whether it is kept even if nothing uses its results."""
        return False

    @property
    def is_deterministic(self) -> bool:
        """Whether equal operands give equal results, so that it may be merged or precomputed."""
        return True

    def result_types(self, operands: Types) -> Types:
        try:
            require(len(operands) in self.arity, "wrong number of operands")
            results = self.infer(operands)
        except TypeRuleError as error:
            raise TypeRuleError(f"{self} on {', '.join(map(str, operands))}: {error}") from None
        return (results,) if isinstance(results, TensorType) else results

    def infer(self, operands: Types) -> TensorType | Types:
        raise NotImplementedError

    def macs(self, operands: Types, results: Types) -> int:
        """Multiply-accumulates in matrix products and convolutions."""
        return 0

    def elements_read(self, index: int, operands: Types, results: Types) -> int:
        """How much of operand `index` one call touches."""
        return operands[index].elements

    def vector_work(self, operands: Types, results: Types) -> int:
        """Elements that pass through the vector unit."""
        return max((t.elements for t in (*operands, *results)), default=0)


MANY = 1 << 30
