"""How wide each tensor is if it goes to the NPU. It is planned before coloring, which prices it."""

from __future__ import annotations

from dataclasses import dataclass, field

from npucc_ir.graph import Node, Value
from npucc_ir.ops import Unit
from npucc_targets.cost import Precision


@dataclass(frozen=True)
class PrecisionPlan:
    """The scheme's bits, and the exceptions that overrides or measurement made."""

    default: Precision
    activation_bits: dict[Value, int] = field(default_factory=dict)
    weight_bits: dict[Node, int] = field(default_factory=dict)
    ignored: dict[Node, str] = field(default_factory=dict)  # in float on the host, by this selector

    def bits(self, value: Value) -> int:
        """The bits of a float activation."""
        return self.activation_bits.get(value, self.default.activation_bits)

    def of(self, node: Node) -> Precision:
        """What `node` computes in. A matrix op's result may be wider than its products' factors."""
        results = () if node.op.unit is Unit.MATRIX else node.results
        widths = (
            self.bits(value)
            for value in (*node.operands, *results)
            if value.dtype.is_float and not value.is_constant
        )
        return Precision(
            self.weight_bits.get(node, self.default.weight_bits),
            max(widths, default=self.default.activation_bits),
        )
