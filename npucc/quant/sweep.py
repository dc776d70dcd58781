"""Runs a graph one node at a time over all samples, so that each weight is read once and let go."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from npucc.interp.interpreter import Binding, Interpreter, Kernel, Store, call
from npucc.quant.resources import Resources, Spillable
from npucc_ir.diagnostics import Code, NpuccError, error
from npucc_ir.graph import Graph, Node, Value

_SMALL_WEIGHT = 1 << 22  # elements

Column = list[Spillable]  # one value, on every sample


class Sample(NamedTuple):
    name: str
    inputs: list[Spillable]
    kept: tuple[float, float] = (0, 1)  # as a `Piece` has it


class Visit(NamedTuple):
    """A node has run, or the inputs are in place. `live` has its operands and its new values."""

    node: Node | None
    new: Sequence[Value]
    live: dict[Value, Column]


class _Columns(Store):
    """Holds each live value on every sample, in memory or on disk."""

    def __init__(self, graph: Graph, samples: Sequence[Sample], resources: Resources) -> None:
        super().__init__(
            {v: [each.inputs[n] for each in samples] for n, v in enumerate(graph.inputs)}
        )
        self._samples, self._resources = samples, resources

    def compute(self, node: Node, variables: Sequence[Value], kernel: Kernel) -> None:
        def on(number: int) -> list[Spillable]:
            try:
                results = call(node, kernel, [self.values[v][number].get() for v in variables])
            except NpuccError as failure:
                raise about_sample(self._samples[number].name, failure) from failure
            return [self._resources.hold(result) for result in results]

        by_sample = self._resources.each(on, range(len(self._samples)))
        self.values.update(zip(node.results, map(list, zip(*by_sample, strict=True)), strict=True))


def sweep(
    graph: Graph,
    samples: Sequence[Sample],
    binding: Binding,
    resources: Resources,
    without: Container[Node] = (),
) -> Iterator[Visit]:
    store = _Columns(graph, samples, resources)
    yield Visit(None, graph.inputs, store.values)
    nodes = [node for node in graph.nodes if node not in without]
    for node in Interpreter(nodes, _bound_ahead(nodes, binding, resources)).steps(store):
        yield Visit(node, node.results, store.values)


def _bound_ahead(nodes: Sequence[Node], binding: Binding, resources: Resources) -> Binding:
    """Prepare each small layer's weights while the layer before it runs."""
    following = dict(pairwise(node for node in nodes if is_small_layer(node)))
    started: dict[Node, Callable[[], Kernel]] = {}

    def bind(node: Node) -> Kernel:
        kernel = started.pop(node)() if node in started else binding(node)
        if node in following:
            started[following[node]] = resources.soon(partial(binding, following[node]))
        return kernel

    return bind


def is_small_layer(node: Node) -> bool:
    """Whether its weights take so little memory that work on two such layers may overlap."""
    return node.op.is_gemm and node.operands[1].type.elements <= _SMALL_WEIGHT


def about_sample(name: str, failure: NpuccError) -> NpuccError:
    cause = failure.diagnostics[0]
    if cause.code not in (Code.BAD_INPUT, Code.GUARD_FAILED, Code.KERNEL_FAILED):
        return failure
    help = "every sample must be like the example inputs, in all but the values of its data"
    return error(
        Code.BAD_CALIBRATION, f"calibration {name}: {cause.message}", help=help, places=cause.places
    )
