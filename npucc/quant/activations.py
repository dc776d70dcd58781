"""Observes the float tensors that the NPU computes or is sent, and gives each its encoding."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from npucc.artifact.manifest import Encoding
from npucc.color.precision import PrecisionPlan, encoding_leaders
from npucc.options.compile import Options
from npucc.quant import observer
from npucc.quant.overrides import QuantPlan
from npucc.quant.resources import Resources
from npucc.quant.sweep import Column
from npucc_ir import ops
from npucc_ir.graph import Graph, Node, Value, in_dependency_order

_SPARE_RANGE = 1024  # in typical values: 16 bits then have 64 steps to one of them


def mask_carriers(graph: Graph) -> set[Value]:
    """The values from which a mask's sentinel can reach a softmax."""
    ends = [v for n in graph.nodes for i, v in enumerate(n.operands) if i in n.op.mask_operands]

    def sources(value: Value) -> Sequence[Value]:
        node = value.producer
        return node.operands if node and node.op.passes_sentinels else ()

    return set(in_dependency_order(ends, sources))


class Activations:
    """Collects ranges. Values that hand on each other's codes share a leader, which is observed."""

    def __init__(
        self,
        graph: Graph,
        nodes: Collection[Node],
        quant_plan: QuantPlan,
        options: Options,
        samples: int,
    ) -> None:
        self.leaders = encoding_leaders(nodes)
        self.carriers = mask_carriers(graph)
        self._quant_plan = quant_plan
        self._options = options
        self._members: dict[Value, list[Value]] = defaultdict(list)
        for value, leader in self.leaders.items():
            self._members[leader].append(value)
        self._samples = samples
        self._spans: dict[Value, dict[int, observer.ValueRange]] = {}

    def observe(self, value: Value, column: Column, resources: Resources) -> None:
        if value not in self._members:
            return
        members = self._members[value]
        carries_mask = not self.carriers.isdisjoint(members)
        spans = resources.map(lambda held: observer.range_of(held.get(), carries_mask), column)
        span = observer.joined(spans, carries_mask)
        self._spans[value] = {8: span, 16: span}
        method = self._quant_plan.observers.get(value, self._options.observer)
        # A result's or a softmax's largest values are the ones that matter.
        is_all_needed = carries_mask or span.all_whole or any(each.output_slots for each in members)
        is_narrow = self._options.chooses_bits or self._quant_plan.precisions.bits(value) == 8
        if is_narrow and method != "minmax" and not is_all_needed:
            # Of many samples, each gives every nth element, and together they cover every place.
            every = 1 + len(column) // 16
            parts = resources.map(
                lambda n: observer.histogram(column[n].get().view(-1)[n % every :: every], span),
                range(len(column)),
            )
            counts = sum(parts, next(parts))
            self._spans[value][8] = (
                observer.clipped_for_least_error(span, counts, 8)
                if method == "mse"
                else observer.clipped_at_percentile(span, counts, self._options.percentile)
            )

    def is_cut(self, value: Value) -> bool:
        """Whether it has the range of what a ReLU or clip leaves of it."""
        maker = self.leaders.get(value, value).producer
        return maker is not None and value in maker.operands

    def encoding(self, value: Value, bits: int) -> Encoding:
        leader = self.leaders[value]
        span = self._spans[leader][bits]
        is_plain = span.below is None and span.above is None and not span.all_whole
        if (
            bits == 8
            and self._options.dynamic_activations
            and is_plain
            and all(map(_stays_in_rows, self._members[leader]))
        ):
            return Encoding(bits=bits, scale=1, per_token=True)
        return span.encoding(bits, self._headroom(leader, bits))

    def _headroom(self, value: Value, bits: int) -> float:
        """How far to widen a range: new inputs reach further the fewer the samples were."""
        if bits == 16:
            # Where a few values are thousands of times the rest, the rest need every code.
            # So may a result's small channels, which nothing after it averages.
            span = self._spans[value][bits]
            affordable = _SPARE_RANGE * span.typical / (span.high - span.low or 1)
            few, many = (2, 1.25) if any(v.output_slots for v in self._members[value]) else (4, 2)
            return max(1.02, min(affordable, few if self._samples < 8 else many))
        channels = value.shape[1 if value.rank > 3 else -1] if value.rank else 1
        rows = self._samples * value.type.elements / max(channels, 1)
        return 1 + min(4 / math.sqrt(max(rows, 1)), 0.5)

    def encodings(self, plan: PrecisionPlan) -> dict[Value, Encoding]:
        by_leader = {leader: self.encoding(leader, plan.bits(leader)) for leader in self._members}
        return {value: by_leader[leader] for value, leader in self.leaders.items()}


def _stays_in_rows(value: Value) -> bool:
    """Whether it is rows of features, and all its users can take a scale for each row."""

    def takes_rows(user: Node) -> bool:
        if user.keeps_encoding:
            keeps_order = user.op.is_view or user.op.is_elementwise
            return keeps_order and user.result.shape[-1:] == value.shape[-1:]
        if user.op.unit is ops.Unit.MATRIX:
            return user.op.channel_axis == -1 and value not in user.operands[1:]
        return True

    return value.rank in (2, 3) and value.shape[-1] > 1 and all(map(takes_rows, value.users))
