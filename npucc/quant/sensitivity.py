"""How much error in the results comes of holding each activation in 8 bits.

A random direction in the results is carried back through the graph, node by node. Its product
with a tensor's rounding error is that error's effect, to first order, through all that follows.
So one pass forwards and one backwards measure every tensor.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import grad as nn_grad

from npucc.artifact.manifest import Encoding
from npucc.interp.const_eval import own_constant
from npucc.interp.interpreter import with_constants
from npucc.interp.kernels import run_kernel
from npucc.interp.quantized import quantize
from npucc.interp.torch_types import TORCH_DTYPES, widened
from npucc.quant.float_binding import is_weighted_linear, linear
from npucc.quant.output_error import element_weights
from npucc.quant.resources import Resources, Spillable
from npucc.quant.sweep import Column, Visit
from npucc.quant.weight_rows import WeightRows
from npucc_ir import ops
from npucc_ir.graph import Graph, Node, Value


def sensitivities(
    graph: Graph,
    visits: Iterable[Visit],
    shares: Mapping[Value, float],
    narrow: Mapping[Value, Encoding],
    is_real: Callable[[Value, int], Tensor | None],
    resources: Resources,
) -> dict[Value, float]:
    """For each value of `narrow`, the square of the relative error that its encoding causes.

    `is_real` gives the elements of a value on the nth sample that are no padding.
    """
    tape: dict[Value, Column] = {}
    for _, new, live in visits:
        tape |= {value: live[value] for value in new}
    backwards = _Backwards(tape, max(map(len, tape.values())), resources)
    for value, share in shares.items():
        backwards.seed(value, share, partial(is_real, value))
    errors = dict.fromkeys(narrow, 0.0)
    for node in [*reversed(graph.nodes), None]:
        for value in graph.inputs if node is None else node.results:
            if value in narrow:
                errors[value] = backwards.effect(value, narrow[value])
        if node is not None and all(value in tape for value in node.results):
            backwards.step(node)
    return errors


class _Backwards:
    def __init__(self, tape: dict[Value, Column], samples: int, resources: Resources) -> None:
        self._tape = tape
        self._numbers = range(samples)
        self._resources = resources
        self._gradients: dict[Value, list[Column]] = defaultdict(list)  # terms still to be summed
        self._random = torch.Generator().manual_seed(0)

    def seed(
        self, value: Value, share: float, is_real: Callable[[int], Tensor | None] = lambda _: None
    ) -> None:
        if not (value.dtype.is_float and value.type.elements) or value.type.unknown:
            return
        weights = element_weights([held.get() for held in self._tape[value]])
        weights *= math.sqrt(share / value.type.elements)
        directions = []
        for number in self._numbers:
            signs = torch.empty(value.shape).bernoulli_(generator=self._random).mul_(2).sub_(1)
            if (real := is_real(number)) is not None:
                signs *= real / real.float().mean().sqrt()
            directions.append(self._resources.hold(signs.mul_(weights)))
        self._gradients[value].append(directions)

    def _gradient(self, value: Value, number: int) -> Tensor:
        first, *rest = (column[number].get() for column in self._gradients[value])
        return sum(rest, first)

    def effect(self, value: Value, encoding: Encoding) -> float:
        def on(number: int) -> float:
            x = self._tape[value][number].get()
            terms = (quantize(x, encoding).real() - x).mul_(self._gradient(value, number))
            terms = torch.atleast_2d(terms.nan_to_num_(0, 0, 0))
            # Errors in one channel may all point one way, as when it is rounded to zero.
            by_channel = (
                terms.sum([n for n in range(terms.dim()) if n != axis])
                for axis in {1, terms.dim() - 1}
            )
            return max(float(sums.double().square().sum()) for sums in by_channel)

        if not self._gradients.get(value):
            return 0.0
        return sum(self._resources.each(on, self._numbers)) / len(self._numbers)

    def step(self, node: Node) -> None:
        operands = [
            v for v in dict.fromkeys(node.variables) if v.dtype.is_float or v.dtype.is_complex
        ]
        results = [value for value in node.results if self._gradients.get(value)]
        # A choice made on a tensor has no gradient, so the tensor counts as a result itself.
        is_choice = any(
            v.is_used and not (v.dtype.is_float or v.dtype.is_complex) for v in node.results
        )
        if operands and results:
            try:
                if is_weighted_linear(node):
                    carry = self._through_weight(node)
                elif isinstance(node.op, ops.Conv) and node.variables == node.operands[:1]:
                    carry = self._through_filters(node, node.op)
                else:
                    carry = self._through_kernel(node, operands, results)
                for value, column in zip(operands, zip(*carry, strict=True), strict=True):
                    self._gradients[value].append(list(column))
            except (RuntimeError, NotImplementedError):  # PyTorch can't differentiate it
                is_choice = True
        if is_choice:
            for value in operands:
                self.seed(value, 1)
        for value in node.results:
            del self._tape[value]
            self._gradients.pop(value, None)

    def _through_weight(self, node: Node) -> list[list[Spillable]]:
        weight, resources = WeightRows(node.operands[1]), self._resources

        def on(number: int) -> list[Spillable]:
            gradient = self._gradient(node.result, number).to(resources.device)
            parts = resources.map(
                lambda rows: linear(gradient[..., rows], weight.read(rows).to(gradient).T),
                weight.blocks,
            )
            return [resources.hold(sum(parts, next(parts)).cpu())]

        return resources.each(on, self._numbers)

    def _through_filters(self, node: Node, op: ops.Conv) -> list[list[Spillable]]:
        """Carry back through a convolution, without the pass forwards that autograd would make."""
        x, weight = node.operands[:2]
        filters = widened(own_constant(node, 1))
        if weight.rank == 4:
            filters = filters.contiguous(memory_format=torch.channels_last)
        input_gradient = getattr(nn_grad, f"conv{len(op.stride)}d_input")
        window = op.stride, op.padding, op.dilation, op.groups

        def on(number: int) -> list[Spillable]:
            gradient = self._gradient(node.result, number).to(filters.dtype)
            found = input_gradient(x.shape, filters, gradient, *window)
            return [self._resources.hold(found.nan_to_num_(0, 0, 0))]

        return self._resources.each(on, self._numbers)

    def _through_kernel(
        self, node: Node, operands: list[Value], results: list[Value]
    ) -> list[list[Spillable]]:
        def own(value: Value, tensor: Tensor) -> Tensor:
            # Autograd refuses tensors that were made in inference mode.
            tensor = tensor.clone() if tensor.is_inference() else tensor.detach()
            return (
                tensor.to(TORCH_DTYPES[value.dtype]) if node.op.needs_own_types else widened(tensor)
            )

        kernel = with_constants(
            node,
            lambda _, n: own(node.operands[n], own_constant(node, n)),
            partial(run_kernel, node.op),
        )

        def on(number: int) -> list[Spillable]:
            given = {value: own(value, self._tape[value][number].get()) for value in node.variables}
            leaves = [given[value].requires_grad_() for value in operands]
            with torch.enable_grad():
                computed = kernel([given[value] for value in node.variables])
            made = dict(zip(node.results, computed, strict=True))
            directions = [self._gradient(value, number).to(made[value].dtype) for value in results]
            found = torch.autograd.grad(
                [made[v] for v in results], leaves, directions, materialize_grads=True
            )
            return [self._resources.hold(widened(each).nan_to_num(0, 0, 0)) for each in found]

        return self._resources.each(on, self._numbers)
