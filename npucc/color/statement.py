"""States a graph's placement as a plain problem, priced and sized by its precision plan."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from npucc.artifact.manifest import keeps_encoding, operand_role
from npucc.color.problem import Flow, Problem, Task
from npucc.precision import PrecisionPlan
from npucc_ir.graph import Node, Value
from npucc_targets.cost import CostModel, device_bytes

ALIGNMENT = 64  # of every slot, so that any element type and vector load suits it
_TABLE_BITS = 16
_BIAS_BITS = 32
_SCALE_BYTES = 4


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def state_problem(
    nodes: Sequence[Node],
    values: Sequence[Value],
    costs: CostModel,
    precisions: PrecisionPlan,
    state: Collection[Value],
) -> Problem:
    """Task i is `nodes[i]` and flow i is `values[i]`. Devices and limits are still to be set."""
    weights: dict[tuple[Value, str | None, int], int] = {}  # one for each form of a constant
    tasks = []
    for node in nodes:
        precision = precisions.of(node)
        held = {
            weights.setdefault(_held_form(node, index, precision.weight_bits), len(weights))
            for index, operand in enumerate(node.operands)
            if operand.is_constant
        }
        tasks.append(
            Task(costs.host_ns(node), costs.npu_ns(node, precision), (), tuple(sorted(held)))
        )
    position = {node: index for index, node in enumerate(nodes)}
    slot_bits = _slot_bits(values, precisions)
    flows = [
        Flow(
            position[value.producer] if value.producer else None,
            tuple(sorted([position[user] for user in value.users])),
            bool(value.output_slots),
            costs.transfer_ns(value, precisions.bits(value)),
            aligned(device_bytes(value, slot_bits[value])),
            value in state,
            value.dtype,
            f"i{precisions.bits(value)}" if value.dtype.is_float else value.dtype,
        )
        for value in values
    ]
    return Problem(tasks, flows, costs.launch_ns, weights=[size for _, _, size in weights])


def _held_form(node: Node, index: int, weight_bits: int) -> tuple[Value, str | None, int]:
    """A constant operand, its role, and its bytes on a chip."""
    value, role = node.operands[index], operand_role(node, index)
    if role is None:
        nbytes = value.type.nbytes
    elif index in node.op.weight_axes:
        channels = value.shape[: node.op.weight_axes[index] + 1]
        nbytes = device_bytes(value, weight_bits)
        nbytes += _SCALE_BYTES * value.type.with_shape(channels).elements
    else:
        nbytes = device_bytes(value, _BIAS_BITS if role == "bias" else _TABLE_BITS)
    return value, role, aligned(nbytes)


def _slot_bits(values: Sequence[Value], precisions: PrecisionPlan) -> dict[Value, int]:
    """A move hands on its operand's codes, which may be wider than the plan says of its result."""
    bits: dict[Value, int] = {}
    for value in values:
        bits[value] = precisions.bits(value)
        if value.producer and keeps_encoding(value.producer):
            bits[value] = max(bits[value], bits.get(value.producer.operands[0], _TABLE_BITS))
    return bits
