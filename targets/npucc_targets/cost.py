"""Estimates latency, in whole nanoseconds so that the solver's sums are exact."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from npucc_ir import ops
from npucc_ir.graph import Node, Value
from npucc_targets.schema import Target


class Precision(NamedTuple):
    weight_bits: int
    activation_bits: int


def device_bytes(value: Value, bits: int) -> int:
    """Its size on the NPU, where a float tensor is an integer one of `bits` bits."""
    return -(-value.type.elements * bits // 8) if value.dtype.is_float else value.type.nbytes


@dataclass(frozen=True)
class CostModel:
    """A roofline for each device: compute and memory traffic overlap, and the slower one counts."""

    target: Target
    core_mode: str

    @property
    def launch_ns(self) -> int:
        return round(self.target.npu.launch_us.value * 1e3)

    def npu_ns(self, node: Node, precision: Precision) -> int:
        npu, types = self.target.npu, (node.operand_types, node.result_types)
        vector_work = node.op.vector_work(*types)
        if not vector_work:
            return 0
        cycles_per_ns = npu.clock_ghz.value * self.target.core_modes[self.core_mode].cores
        passes = precision.activation_bits / 8 * max(precision.weight_bits / 8, 1)
        cycles = node.macs * passes / (npu.macs_per_cycle.value * npu.matrix_efficiency.value)
        cycles += vector_work * precision.activation_bits / 8 / npu.vector_elements_per_cycle.value
        weight_bytes = sum(
            node.op.elements_read(index, *types)
            * (precision.weight_bits if index in node.op.weight_axes else 16)
            / 8
            for index, operand in enumerate(node.operands)
            if operand.is_constant
        )
        busy = max(cycles / cycles_per_ns, weight_bytes / npu.memory_gb_per_s.value)
        return round(busy + npu.op_overhead_us.value * 1e3)

    def host_ns(self, node: Node) -> int:
        host, types = self.target.host, (node.operand_types, node.result_types)
        traffic = 0
        if not isinstance(node.op, ops.Reshape):
            traffic = sum(result.nbytes for result in node.result_types) + sum(
                node.op.elements_read(index, *types) * operand.dtype.bits // 8
                for index, operand in enumerate(node.operands)
            )
        busy = max(node.macs / host.gmacs_per_s.value, traffic / host.memory_gb_per_s.value)
        return round(busy + host.op_overhead_us.value * 1e3)

    def transfer_ns(self, value: Value, bits: int) -> int:
        """One crossing of the link in either direction, with the host's conversion."""
        link = self.target.link
        converting_us = value.type.elements / link.converted_elements_per_us.value
        moving_ns = device_bytes(value, bits) / link.gb_per_s.value
        return round((link.latency_us.value + converting_us) * 1e3 + moving_ns)
