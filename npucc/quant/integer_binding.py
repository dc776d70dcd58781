"""Binds nodes to the simulator's own kernels, so that a sweep gives what the artifact will."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from npucc.artifact.manifest import Encoding, quantized_key
from npucc.interp.bindings import bind_host, bind_simulated
from npucc.interp.const_eval import own_constant
from npucc.interp.integer_kernels import LoadedWeight
from npucc.interp.integer_weight import IntegerWeight
from npucc.interp.interpreter import Kernel
from npucc.interp.quantized import Quantized
from npucc.quant.calibration import Calibration
from npucc.quant.float_binding import bind_float
from npucc.quant.overrides import weight_keys
from npucc.quant.resources import Resources
from npucc.quant.weights import RoundedWeight
from npucc_ir.graph import Node, Value


@dataclass(frozen=True)
class Quantization:
    """All that makes a colored graph an integer one."""

    calibration: Calibration
    npu_nodes: Collection[Node]
    tables: Collection[Node]
    encodings: Mapping[Value, Encoding]
    smoothed: Mapping[Value, tuple[int, Tensor]]  # the axis of channels, and their divisors
    originals: Mapping[Node, Node] = field(default_factory=dict)  # if calibrated in another graph

    def activations(self) -> dict[Value, Encoding]:
        """The encodings of the values that are on the NPU."""
        held = (value for node in self.npu_nodes for value in (*node.variables, *node.results))
        return {value: self.encodings[value] for value in held if value.dtype.is_float}

    def weights(self) -> list[RoundedWeight]:
        used = {key for node in (*self.npu_nodes, *self.tables) for key in weight_keys(node)}
        return [weight for key, weight in self.calibration.weights.items() if key in used]

    def key_of(self, node: Node, index: int) -> str | None:
        return quantized_key(node, index, node in self.npu_nodes, node in self.tables)

    def quantized(self, node: Node, index: int) -> IntegerWeight | Quantized:
        """The integers of a constant operand that has a key."""
        original = self.originals.get(node, node)
        if node in self.tables:
            return self.calibration.weights[original.operands[0], 0].get()
        return self.calibration.npu_constant(original, index)

    def bind(self, node: Node, resources: Resources) -> Kernel:
        if node in self.npu_nodes:
            return bind_simulated(node, self._constant, self.encodings)
        if node in self.tables:
            return bind_host(node, self._constant)
        return bind_float(node, resources)

    def _constant(self, node: Node, index: int) -> LoadedWeight | Quantized | Tensor:
        if self.key_of(node, index) is None:
            return own_constant(node, index)
        held = self.quantized(node, index)
        return (
            LoadedWeight(held, node.operands[index].shape)
            if isinstance(held, IntegerWeight)
            else held
        )
