"""Computes the values of constants, and of anything else that depends on no input."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence

import torch

from npucc.interp.kernels import run_kernel
from npucc.interp.torch_types import from_array
from npucc_ir.diagnostics import Code, error
from npucc_ir.graph import Value, in_dependency_order, with_ingredients
from npucc_ir.tensors import Derived, Literal, Weight


def dependencies(value: Value) -> Sequence[Value]:
    if isinstance(value.data, Derived):
        return value.data.operands
    return value.producer.operands if value.producer else ()


def identity(constant: Value) -> Hashable:
    """Equal for constants that are sure to be equal, also in two captures of one model."""
    known: dict[Value, Hashable] = {}
    for each in with_ingredients([constant]):
        match each.data:
            case Literal(array):
                known[each] = each.type, hashlib.sha256(array.tobytes()).digest()
            case Derived(op, operands, index):
                known[each] = op, index, *(known[operand] for operand in operands)
            case Weight(name) if name and not name.startswith("tensor_"):  # a path in the model
                known[each] = each.type, name
            case data:
                known[each] = data
    return known[constant]


def evaluate(value: Value, given: Mapping[Value, torch.Tensor] | None = None) -> torch.Tensor:
    """The tensor of `value`, computed from constants and from what is `given`."""
    known = dict(given or {})
    for each in in_dependency_order([value], lambda v: () if v in known else dependencies(v)):
        if each not in known:
            known[each] = _compute(each, [known[operand] for operand in dependencies(each)])
    return known[value]


def _compute(value: Value, operands: list[torch.Tensor]) -> torch.Tensor:
    match value.data:
        case Literal(array):
            return from_array(array, value.dtype)
        case Derived(op, _, index):
            return run_kernel(op, operands)[index]
        case Weight(name, load):
            if load is None:
                raise error(
                    Code.NO_WEIGHTS,
                    f"the weight {name} has no data: the model was built on the meta device",
                    help="load its weights, or color the graph without them with --dry-run",
                )
            tensor: torch.Tensor = load()
            return tensor
    if value.producer is None:
        raise ValueError(f"{value} is an input, and no tensor was given for it")
    return run_kernel(value.producer.op, operands)[value.producer.results.index(value)]
