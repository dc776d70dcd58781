"""Computes the values of constants, and of anything else that depends on no input."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from torch import Tensor

from npucc.interp.interpreter import Interpreter, Kernel, Store, with_constants
from npucc.interp.kernels import run_kernel
from npucc.interp.torch_types import from_array
from npucc_ir.diagnostics import Code, error
from npucc_ir.graph import Node, Value, in_dependency_order, with_ingredients
from npucc_ir.origin import Origin
from npucc_ir.tensors import Derived, Literal, Weight


def dependencies(value: Value) -> Sequence[Value]:
    if isinstance(value.data, Derived):
        return value.data.operands
    return value.producer.operands if value.producer else ()


def identity(constant: Value) -> Hashable:
    """A key that is equal for constants sure to be equal, also in two captures of one model."""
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


def evaluate(value: Value, given: Mapping[Value, Tensor] | None = None) -> Tensor:
    """Compute `value` from constants and from what is `given`."""
    given = given or {}
    nodes, twins = [], dict[Value, Value]()  # a derived constant becomes a node's result
    for each in in_dependency_order([value], lambda v: () if v in given else dependencies(v)):
        if isinstance(each.data, Derived):
            op, index = each.data.op, each.data.index
        elif each.producer and each not in given:
            op, index = each.producer.op, each.producer.results.index(each)
        else:
            continue
        nodes.append(Node(op, [twins.get(v, v) for v in dependencies(each)], Origin()))
        twins[each] = nodes[-1].results[index]
    return run_nodes(nodes, given, [twins.get(value, value)])[0]


def run_nodes(
    nodes: Sequence[Node], given: Mapping[Value, Tensor], wanted: Sequence[Value]
) -> list[Tensor]:
    """Run nodes in the graph's own types, and return the `wanted` values."""

    def bind(node: Node) -> Kernel:
        return with_constants(node, own_constant, partial(run_kernel, node.op))

    Interpreter(nodes, bind, set(wanted)).run(store := Store(given))
    return [_load(value) if value.is_constant else store.values[value] for value in wanted]


def own_constant(node: Node, index: int) -> Tensor:
    """A constant operand, as the model has it."""
    return _load(node.operands[index])


def _load(constant: Value) -> Tensor:
    match constant.data:
        case Literal(array):
            return from_array(array, constant.dtype)
        case Weight(_, load) if load is not None:
            tensor: Tensor = load()
            return tensor
        case Derived():
            return evaluate(constant)
    name = getattr(constant.data, "name", constant.name)
    raise error(
        Code.NO_WEIGHTS,
        f"the weight {name} has no data: the model was built on the meta device",
        help="load its weights, or color the graph without them with --dry-run",
    )
