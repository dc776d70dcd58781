"""Limits on what the NPU runs. One object gives the check, the message and the manual's line."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from npucc_ir import ops
from npucc_ir.diagnostics import did_you_mean
from npucc_ir.graph import Node
from npucc_ir.types import DType
from npucc_targets.facts import Fact


def _known_kind(kind: str) -> str:
    if kind not in ops.OPS:
        raise ValueError(f"there is no op {kind}; {did_you_mean(kind, ops.OPS)}".rstrip("; "))
    return kind


OpKind = Annotated[str, AfterValidator(_known_kind)]


class BaseConstraint(Fact):
    ops: tuple[OpKind, ...] = ()  # all ops if empty

    def applies_to(self, kind: str) -> bool:
        return not self.ops or kind in self.ops

    @property
    def statement(self) -> str:
        raise NotImplementedError

    def violation(self, node: Node) -> str | None:
        """What was observed, if `node` breaks the limit."""
        raise NotImplementedError


class Refused(BaseConstraint):
    kind: Literal["refused"]
    ops: Annotated[tuple[OpKind, ...], Field(min_length=1)]

    @property
    def statement(self) -> str:
        return "the target file rules some operators out"

    def violation(self, node: Node) -> str | None:
        return f"{node.op.kind} is one"


class RefusedTypes(BaseConstraint):
    kind: Literal["refused-types"]
    types: tuple[DType, ...]

    @property
    def statement(self) -> str:
        return f"tensors must not be {' or '.join(self.types)}"

    def violation(self, node: Node) -> str | None:
        found = (v.dtype for v in (*node.operands, *node.results) if v.dtype in self.types)
        return next((f"one is {dtype}" for dtype in found), None)


class IntegerWidth(BaseConstraint):
    kind: Literal["integer-width"]
    limit: PositiveInt

    @property
    def statement(self) -> str:
        return f"integer arithmetic has at most {self.limit} bits"

    def violation(self, node: Node) -> str | None:
        wide = (v.dtype for v in node.results if v.dtype.is_integer and v.dtype.bits > self.limit)
        return next((f"this is {dtype}" for dtype in wide), None)


class MaxRank(BaseConstraint):
    kind: Literal["max-rank"]
    limit: PositiveInt

    @property
    def statement(self) -> str:
        return f"tensors have rank at most {self.limit}"

    def violation(self, node: Node) -> str | None:
        rank = max(value.rank for value in (*node.operands, *node.results))
        return f"one has rank {rank}" if rank > self.limit else None


class MaxWindow(BaseConstraint):
    kind: Literal["max-window"]
    of: Literal["kernel", "stride", "dilation"]
    limit: PositiveInt

    @property
    def statement(self) -> str:
        return f"the {self.of} is at most {self.limit}"

    def violation(self, node: Node) -> str | None:
        if self.of == "kernel" and isinstance(node.op, ops.Convolution):
            sizes = node.operands[1].shape[2:]
        else:
            sizes = getattr(node.op, self.of, ())
        return f"it is {'x'.join(map(str, sizes))}" if max(sizes, default=0) > self.limit else None


class LastAxisOnly(BaseConstraint):
    kind: Literal["last-axis-only"]

    @property
    def statement(self) -> str:
        return "an activation is worked along its last axis only"

    def violation(self, node: Node) -> str | None:
        axis = getattr(node.op, "axis", None)
        if axis is None or node.operands[0].is_constant or axis == node.operands[0].rank - 1:
            return None
        return f"this is axis {axis} of {node.operands[0].rank}"


Constraint = Annotated[
    Refused | RefusedTypes | IntegerWidth | MaxRank | MaxWindow | LastAxisOnly,
    Field(discriminator="kind"),
]
