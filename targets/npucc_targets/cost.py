"""Estimates latency, in whole nanoseconds so that the solver's sums are exact."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from npucc_ir import ops
from npucc_ir.graph import Node, Value
from npucc_targets.schema import Target

# The widths at which the NPU holds the constants that are not weights.
BIAS_BITS = 32
TABLE_BITS = 16


class Precision(NamedTuple):
    weight_bits: int
    activation_bits: int


def device_bytes(value: Value, bits: int) -> int:
    """A value's size on the NPU, where a float tensor is an integer one of `bits` bits."""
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
        npu, op, types = self.target.npu, node.op, (node.operand_types, node.result_types)
        vector_work = op.vector_work(*types)
        if not vector_work:
            return 0
        vector_rate = (
            npu.strided_elements_per_cycle if op.is_strided else npu.vector_elements_per_cycle
        )
        cycles = op.macs(*types) * max(precision.weight_bits / 8, 1) / self._macs_per_cycle(node)
        cycles = (cycles + vector_work / vector_rate.value) * precision.activation_bits / 8
        serial, cores = npu.serial_share.value, self.target.core_modes[self.core_mode].cores
        compute_ns = cycles * (serial + (1 - serial) / cores) / npu.clock_ghz.value  # Amdahl's law
        weight_bits = sum(
            op.elements_read(index, *types)
            * (precision.weight_bits if index in op.weight_axes else TABLE_BITS)
            for index, operand in enumerate(node.operands)
            if operand.is_constant
        )
        busy = max(compute_ns, weight_bits / 8 / npu.memory_gb_per_s.value)
        return round(busy + npu.op_overhead_us.value * 1e3)

    def _macs_per_cycle(self, node: Node) -> float:
        """A node's rate. A grouped convolution fills an array row for each channel of a group."""
        npu = self.target.npu
        if isinstance(node.op, ops.Convolution) and node.op.groups > 1:
            rows = max(1, node.operands[1].shape[1])
            return min(npu.macs_per_cycle.value, rows * npu.depthwise_macs_per_cycle.value)
        return npu.macs_per_cycle.value

    def host_ns(self, node: Node) -> int:
        host, types = self.target.host, (node.operand_types, node.result_types)
        traffic = 0
        if not node.op.is_view:
            traffic = sum(result.nbytes for result in node.result_types) + sum(
                node.op.elements_read(index, *types) * operand.dtype.bits // 8
                for index, operand in enumerate(node.operands)
            )
        busy = max(node.macs / host.gmacs_per_s.value, traffic / host.memory_gb_per_s.value)
        return round(busy + host.op_overhead_us.value * 1e3)

    def transfer_ns(self, value: Value, bits: int) -> int:
        """One crossing of the link in either direction, with the host's conversions."""
        link, elements = self.target.link, value.type.elements
        microseconds = link.latency_us.value
        if value.dtype.is_float:
            microseconds += elements / link.quantized_elements_per_us.value
        if link.reordered_elements_per_us and value.rank >= 4:  # the NPU has channels last
            microseconds += elements / link.reordered_elements_per_us.value
        return round(microseconds * 1e3 + device_bytes(value, bits) / link.gb_per_s.value)
