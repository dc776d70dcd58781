"""Checks the invariants that every pass must leave a graph with."""

from __future__ import annotations

from npucc_ir.gc_control import gc_paused
from npucc_ir.graph import Graph, Node, Value, with_ingredients
from npucc_ir.ops import TypeRuleError
from npucc_ir.tensors import Derived, Literal


class InvalidGraphError(Exception):
    pass


@gc_paused()
def verify(graph: Graph) -> None:
    """Raise an error that lists every broken invariant."""
    faults: list[str] = []
    nodes = graph.nodes
    defined = set(graph.inputs)
    for node in nodes:
        faults += [f"{node.name}: {fault}" for fault in _node_faults(node, defined)]
        defined.update(node.results)
    marked = {(slot, value) for value in set(graph.outputs) for slot in value.output_slots}
    for slot, value in enumerate(graph.outputs):
        if value not in defined and not value.is_constant:
            faults.append(f"output {slot} is never defined")
        if (slot, value) not in marked:
            faults.append(f"output {slot} is not marked as one")
    present = set(nodes)
    for value in defined:
        for user, positions in value.users.items():
            if user not in present or any(user.operands[at] is not value for at in positions):
                faults.append(f"%{value.name} lists {user.name}, which doesn't use it")
    for value in with_ingredients(graph.constants()):
        if not _constant_fits(value):
            faults.append(f"%{value.name}: the constant's data is not {value.type}")
    if faults:
        raise InvalidGraphError("\n".join(faults))


def _node_faults(node: Node, defined: set[Value]) -> list[str]:
    faults = []
    for value in node.operands:
        if value not in defined and not value.is_constant:
            faults.append(f"uses %{value.name} before it is defined")
        if node not in value.users:
            faults.append(f"is missing from the users of %{value.name}")
    try:
        if list(node.op.result_types(node.operand_types)) != node.result_types:
            faults.append("its results are not of the types that its op gives")
    except TypeRuleError as error:
        faults.append(str(error))
    return faults


def _constant_fits(value: Value) -> bool:
    match value.data:
        case Literal(array):
            return (array.shape, array.dtype.name) == (value.shape, value.dtype.numpy)
        case Derived(op, operands, index):
            types = op.result_types([operand.type for operand in operands])
            return all(operand.is_constant for operand in operands) and types[index] == value.type
    return True
