"""The part of a tensor's range that its readers can tell apart, as a sigmoid or GELU limits it."""

from __future__ import annotations

from collections.abc import Container

from torch import Tensor

from npucc_ir.graph import Node, Value, in_dependency_order


def readers(value: Value) -> list[Node | None]:
    """The nodes that compute with it, behind any reshapes. None stands for the caller."""
    held = in_dependency_order([value], lambda v: [n.result for n in v.users if n.keeps_encoding])
    return [
        reader
        for each in held
        for reader in (*each.users, *[None] * len(each.output_slots))
        if reader is None or not reader.keeps_encoding
    ]


def told_apart(value: Value, exact: Container[Node] = ()) -> tuple[float, float] | None:
    """The interval outside which all its readers are flat. Those in `exact` need it all."""
    ends = [None if n is None or n in exact else n.op.flat_outside for n in readers(value)]
    if not (ends and all(ends)):
        return None
    lows, highs = zip(*filter(None, ends), strict=True)
    return min(lows), max(highs)


def as_read(value: Value, tensor: Tensor) -> Tensor:
    """A tensor as its readers see it. What is left out of a range on purpose is no error."""
    ends = told_apart(value) if value.dtype.is_float else None
    return tensor.clamp(*ends) if ends else tensor
