"""Binds nodes to the simulator's own kernels, so that a sweep gives what the artifact will."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from npucc.artifact.manifest import Encoding, operand_role
from npucc.interp.const_eval import evaluate
from npucc.interp.integer_kernels import LoadedWeight
from npucc.interp.integer_ops import look_up, run_in_integers
from npucc.interp.integer_weight import IntegerWeight
from npucc.interp.quantized import Quantized, quantize
from npucc.quant.calibration import Calibration
from npucc.quant.float_binding import bind_float, with_constants
from npucc.quant.overrides import weight_keys
from npucc.quant.resources import Resources
from npucc.quant.sweep import Bound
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

    def npu_constant(self, node: Node, index: int) -> IntegerWeight | Quantized:
        return self.calibration.npu_constant(self.originals.get(node, node), index)

    def table(self, node: Node) -> IntegerWeight:
        return self.calibration.weights[self.originals.get(node, node).operands[0], 0].get()

    def activations(self) -> dict[Value, Encoding]:
        """The encodings of the values that are on the NPU."""
        held = (value for node in self.npu_nodes for value in (*node.variables, *node.results))
        return {value: self.encodings[value] for value in held if value.dtype.is_float}

    def weights(self) -> list[RoundedWeight]:
        used = {key for node in (*self.npu_nodes, *self.tables) for key in weight_keys(node)}
        return [weight for key, weight in self.calibration.weights.items() if key in used]

    def bind(self, node: Node, resources: Resources) -> Bound:
        """Between nodes, codes travel as the float32 numbers that they stand for."""
        if node.op.is_guard:
            return lambda operands: ()
        if node in self.npu_nodes:
            return self._bind_npu(node)
        if node in self.tables:
            table = self.table(node)
            merged = with_constants(node, lambda n: evaluate(node.operands[n]) if n else table)
            return lambda operands: (look_up(node, *merged(operands)),)
        return bind_float(node, resources)

    def _bind_npu(self, node: Node) -> Bound:
        def constant(index: int) -> Any:
            if operand_role(node, index) is None:
                return evaluate(node.operands[index])
            held = self.npu_constant(node, index)
            return (
                LoadedWeight(held, node.operands[index].shape)
                if isinstance(held, IntegerWeight)
                else held
            )

        merged = with_constants(node, constant)
        encodings = [self.encodings.get(value) for value in node.results]

        def run(operands: Sequence[Tensor]) -> Sequence[Tensor]:
            encoded = [
                quantize(tensor, self.encodings[value]) if value.dtype.is_float else tensor
                for value, tensor in zip(node.variables, operands, strict=True)
            ]
            results = run_in_integers(node.op, merged(encoded), encodings)
            return [each.real() if isinstance(each, Quantized) else each for each in results]

        return run
