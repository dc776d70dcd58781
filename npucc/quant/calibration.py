"""What calibration finds: the activations' ranges, and the constants as the NPU holds them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from torch import Tensor

from npucc.artifact.manifest import Encoding, operand_role
from npucc.interp.const_eval import evaluate, identity
from npucc.interp.integer_weight import IntegerWeight
from npucc.interp.quantized import Quantized, quantize
from npucc.quant.activations import Activations
from npucc.quant.measured_facts import MeasuredFacts
from npucc.quant.observer import joined, range_of
from npucc.quant.overrides import WeightKey, weight_keys
from npucc.quant.resources import Spillable
from npucc.quant.sentinels import Sentinels
from npucc.quant.weights import RoundedWeight, not_finite
from npucc_ir.graph import Node, Value
from npucc_targets.cost import BIAS_BITS, TABLE_BITS

# By each weight's identity and settings, so that entry points round a shared weight once.
RoundedWeights = dict[Hashable, RoundedWeight]


@dataclass(frozen=True)
class Calibration:
    activations: Activations
    weights: Mapping[WeightKey, RoundedWeight]
    outputs: Mapping[Value, Mapping[int, Spillable]]  # the float results, by sample
    facts: MeasuredFacts

    def npu_constant(self, node: Node, index: int) -> IntegerWeight | Quantized:
        """A constant operand that has a role, as the NPU holds it."""
        value, role = node.operands[index], operand_role(node, index)
        if role == "table":
            return quantize_table(evaluate(value), self.activations.sentinels.of(value))
        if role != "bias":
            return self.weights[value, node.op.weight_axes[index]].get()
        corrected = (self.weights[key].biases.get(identity(value)) for key in weight_keys(node))
        bias = next((each for each in corrected if each is not None), evaluate(value))
        if not bias.isfinite().all():
            raise not_finite(node)
        return quantize_bias(bias)


def quantize_bias(bias: Tensor) -> Quantized:
    """Quantize a bias on its own scale. In a dead channel, the accumulator's is too fine for it."""
    peak = bias.abs().max().item() if bias.numel() else 0
    return quantize(bias, Encoding(bits=BIAS_BITS, scale=max(peak, 1e-20) / (1 << BIAS_BITS - 2)))


def quantize_table(table: Tensor, sentinels: Sentinels) -> Quantized:
    """Quantize any other constant: a norm's gain, a position table, a mask."""
    span = joined([range_of(table, sentinels)], sentinels)
    return quantize(table, span.encoding(TABLE_BITS))
