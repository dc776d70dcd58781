"""Rounds each weight of a graph during a sweep, once all the layers that share it have run."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable
from functools import partial

from npucc.interp.const_eval import identity
from npucc.options.compile import Options
from npucc.quant.calibration import RoundedWeights
from npucc.quant.layer_inputs import LayerInputs
from npucc.quant.overrides import QuantPlan, WeightKey, WeightSettings, weight_keys
from npucc.quant.resources import Resources
from npucc.quant.sweep import Column, is_small_layer
from npucc.quant.weight_rows import WeightRows
from npucc.quant.weights import RoundedWeight, Use, round_weight
from npucc_ir import ops
from npucc_ir.graph import Node, Value


class Rounder:
    """Rounds weights in jobs that it gives to `start`, which `Resources.beside` makes.

    Those that `rounded` has from an earlier sweep are taken from there.
    """

    def __init__(
        self,
        layers: Collection[Node],
        plan: QuantPlan,
        options: Options,
        real_share: float,
        rounded: RoundedWeights,
        resources: Resources,
        start: Callable[[Callable[[], None], bool], None],
    ) -> None:
        self._plan, self._options, self._resources = plan, options, resources
        self._real_share = real_share  # of the rows, which are no padding
        self._rounded, self._start = rounded, start
        self._users = Counter(key for node in layers for key in weight_keys(node))
        self._uses: dict[WeightKey, list[Use]] = defaultdict(list)
        self._identities: dict[WeightKey, Hashable] = {}
        self._weights: dict[WeightKey, RoundedWeight] = {}
        self._latest: dict[tuple[Value, int], LayerInputs] = {}
        self._lock = threading.Lock()

    def visit(self, node: Node, inputs: Column) -> None:
        for key in weight_keys(node):
            self._uses[key].append((node, inputs))
            if len(self._uses[key]) < self._users[key]:
                continue
            settings, uses = self._plan.weights[node], self._uses.pop(key)
            shared = self._identities[key] = identity(key[0]), key[1], settings
            if shared in self._rounded:
                self._weights[key] = self._rounded[shared]
            else:
                self._start(partial(self._round, key, uses, settings), not is_small_layer(node))

    def finish(self) -> dict[WeightKey, RoundedWeight]:
        """Add the weights to `rounded` and give them: in the graph's order, whichever job won."""
        self._rounded |= {shared: self._weights[key] for key, shared in self._identities.items()}
        return {key: self._weights[key] for key in self._identities}

    def _round(self, key: WeightKey, uses: list[Use], settings: WeightSettings) -> None:
        self._weights[key] = round_weight(
            WeightRows(*key), uses, self._rows, settings, self._options, self._resources
        )

    def _rows(self, uses: list[Use], bits: int) -> LayerInputs:
        """These layers' rows. Linear ones that read one tensor, as q, k and v do, share them."""
        (node, _), *others = uses
        x = node.operands[0]
        is_shared = not others and isinstance(node.op, ops.Linear) and not x.has_one_user
        with self._lock:
            inputs = self._latest.get((x, bits)) if is_shared else None
            inputs = inputs or LayerInputs(uses, bits, self._real_share, self._resources)
            self._latest = {(x, bits): inputs} if is_shared else {}
        return inputs
