"""Runs a graph one node at a time over all samples, so that each weight is read once and let go."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from npucc.quant.resources import Resources, Spillable
from npucc.runtime.devices import diagnosed
from npucc_ir.diagnostics import Code, NpuccError, error
from npucc_ir.graph import Graph, Node, Value

# A node with its constants bound. It takes the other operands.
Bound = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Column = list[Spillable]  # one value, on every sample


class Sample(NamedTuple):
    name: str
    inputs: list[Spillable]


class Visit(NamedTuple):
    """A node has run, or the inputs are in place. `live` has its operands and its new values."""

    node: Node | None
    new: Sequence[Value]
    live: dict[Value, Column]


def sweep(
    graph: Graph, samples: Sequence[Sample], bind: Callable[[Node], Bound], resources: Resources
) -> Iterator[Visit]:
    nodes = graph.nodes
    last_use = {value: node for node in nodes for value in (*node.operands, *node.results)}
    live = {v: [sample.inputs[n] for sample in samples] for n, v in enumerate(graph.inputs)}
    yield Visit(None, graph.inputs, live)

    def run(node: Node, bound: Bound, number: int) -> list[Spillable]:
        try:
            results = bound([live[value][number].get() for value in node.variables])
        except Exception as failure:
            raise about_sample(samples[number].name, diagnosed(node, failure)) from failure
        return [resources.hold(result) for result in results]

    for node in nodes:
        by_sample = list(resources.map(partial(run, node, bind(node)), range(len(samples))))
        live |= {v: [held[n] for held in by_sample] for n, v in enumerate(node.results)}
        del by_sample
        yield Visit(node, node.results, live)
        for value in (*node.operands, *node.results):
            if last_use[value] is node:
                live.pop(value, None)


def about_sample(name: str, failure: NpuccError) -> NpuccError:
    cause = failure.diagnostics[0]
    if cause.code not in (Code.BAD_INPUT, Code.GUARD_FAILED, Code.KERNEL_FAILED):
        return failure
    help = "every sample must be like the example inputs, in all but the values of its data"
    return error(Code.BAD_CALIBRATION, f"calibration {name}: {cause.message}", help=help)
