"""How a node of a compiled graph computes: on the host, or on the NPU in integers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.interp.integer_kernels import LoadedWeight
from npucc.interp.integer_ops import look_up, run_in_integers, run_native_call
from npucc.interp.interpreter import Binding, Kernel, with_constants
from npucc.interp.kernels import run_kernel
from npucc.interp.lookup_tables import is_worth_a_table, tabulated
from npucc.interp.quantized import Quantized, quantize
from npucc_ir import ops
from npucc_ir.graph import Node, Value

# Gives a node's constant operand in the form that its device holds it in.
Constants = Callable[[Node, int], Any]


def bind_host(node: Node, constant: Constants) -> Kernel:
    """Compute in the graph's own types. A table may be in integers."""

    def compute(operands: Sequence[Any]) -> Sequence[Tensor]:
        if node.op.is_lookup and isinstance(operands[0], LoadedWeight):
            return (look_up(node, operands[0].weight, operands[1]),)
        return run_kernel(node.op, operands)

    return with_constants(node, constant, compute)


def bind_integer(node: Node, constant: Constants, encodings: Mapping[Value, Encoding]) -> Kernel:
    """Compute as the NPU does, from codes to codes."""
    own = [encodings.get(value) for value in node.results]
    if node.op.needs_own_types:
        return with_constants(node, constant, lambda operands: run_native_call(node, operands, own))
    kernel = with_constants(node, constant, lambda given: run_in_integers(node.op, given, own))
    if is_worth_a_table(node, encodings):
        return tabulated(kernel, encodings[node.operands[0]], encodings[node.result])
    return kernel


def bind_simulated(node: Node, constant: Constants, encodings: Mapping[Value, Encoding]) -> Kernel:
    """Compute as the NPU does, with codes going in and out as the numbers that they stand for."""
    kernel = bind_integer(node, constant, encodings)

    def on_reals(variables: Sequence[Tensor]) -> Sequence[Tensor]:
        pairs = zip(node.variables, variables, strict=True)
        codes = [quantize(x, encodings[v]) if v.dtype.is_float else x for v, x in pairs]
        return [each.real() if isinstance(each, Quantized) else each for each in kernel(codes)]

    return on_reals


def without_guards(binding: Binding) -> Binding:
    """Skip the guards, for a run whose rounding or types differ from those they were made for."""
    return lambda node: (lambda _: ()) if node.op.is_guard else binding(node)


def without_dynamic_rounding(binding: Binding) -> Binding:
    """Skip a model's rounding by each call's own range, as the NPU does in integers."""
    return lambda node: tuple if isinstance(node.op, ops.DynamicFakeQuantize) else binding(node)
