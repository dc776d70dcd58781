"""One sweep of the float graph that observes each activation and rounds each weight."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

from npucc.artifact.manifest import operand_role
from npucc.interp.const_eval import evaluate, identity
from npucc.interp.integer_weight import IntegerWeight
from npucc.interp.quantized import Quantized
from npucc.options.compile import Options
from npucc.quant.activations import Activations
from npucc.quant.constants import quantize_bias, quantize_table
from npucc.quant.overrides import QuantPlan, WeightKey, weight_keys
from npucc.quant.resources import Resources
from npucc.quant.sweep import Column, Visit
from npucc.quant.weight_rows import WeightRows
from npucc.quant.weights import RoundedWeight, Use, not_finite, round_weight
from npucc_ir.graph import Node, Value

# By each weight's identity and settings, so that entry points round a shared weight once.
RoundedWeights = dict[Hashable, RoundedWeight]


@dataclass(frozen=True)
class Calibration:
    activations: Activations
    weights: Mapping[WeightKey, RoundedWeight]
    outputs: Mapping[Value, Column]  # the float results of the first samples

    def npu_constant(self, node: Node, index: int) -> IntegerWeight | Quantized:
        """A constant operand that has a role, as the NPU holds it."""
        value, role = node.operands[index], operand_role(node, index)
        if role == "table":
            return quantize_table(evaluate(value), value in self.activations.carriers)
        if role != "bias":
            return self.weights[value, node.op.weight_axes[index]].get()
        corrected = (self.weights[key].biases.get(identity(value)) for key in weight_keys(node))
        bias = next((each for each in corrected if each is not None), evaluate(value))
        if not bias.isfinite().all():
            raise not_finite(node)
        return quantize_bias(bias)


def calibrate(
    visits: Iterable[Visit],
    activations: Activations,
    layers: Collection[Node],
    quant_plan: QuantPlan,
    options: Options,
    kept_samples: int,
    rounded: RoundedWeights,
    resources: Resources,
) -> Calibration:
    """The weights of `layers` are rounded, each once the last layer that shares it has run."""
    users = Counter(key for node in layers for key in weight_keys(node))
    uses: dict[WeightKey, list[Use]] = defaultdict(list)
    weights, outputs, earlier = {}, {}, dict(rounded)
    for node, new, live in visits:
        if node is not None and node in layers:
            for key in weight_keys(node):
                uses[key].append((node, live.get(node.operands[0], [])))
                if len(uses[key]) == users[key]:
                    settings, own = quant_plan.weights[node], uses.pop(key)
                    if (shared := (identity(key[0]), key[1], settings)) not in earlier:
                        rounded[shared] = round_weight(
                            WeightRows(*key), own, settings, options, resources
                        )
                    weights[key] = rounded[shared]
                    del own
        for value in new:
            activations.observe(value, live[value], resources)
            if value.output_slots:
                outputs[value] = live[value][:kept_samples]
    return Calibration(activations, weights, outputs)
