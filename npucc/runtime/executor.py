"""Runs a graph's segments in order, moving tensors between devices as the schedule says."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npucc.runtime.devices import Device
from npucc_ir.graph import Graph, Node, Value


class Step(NamedTuple):
    device: Device
    nodes: Sequence[Node]
    uploads: Sequence[Value] = ()
    downloads: Sequence[Value] = ()


class Executor:
    def __init__(
        self, graph: Graph, host: Device, steps: Sequence[Step], constant: Callable[[Value], Tensor]
    ) -> None:
        self._graph = graph
        self._host = host
        self._steps = steps
        self._constant = constant
        self._last_read_by = _last_reads(steps)

    def __call__(
        self, inputs: Sequence[Tensor], observe: Callable[[Value, Tensor], None] | None = None
    ) -> list[Tensor]:
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return self._run(inputs, observe)
        finally:
            for device in {self._host, *(step.device for step in self._steps)}:
                device.memory.clear()

    def _run(
        self, inputs: Sequence[Tensor], observe: Callable[[Value, Tensor], None] | None
    ) -> list[Tensor]:
        host = self._host
        for value, tensor in zip(self._graph.inputs, inputs, strict=True):
            host.store(value, tensor)
            if observe:
                observe(value, tensor)
        for device, nodes, uploads, downloads in self._steps:
            for value in uploads:
                device.store(value, host.fetch(value))
            for node in nodes:
                device.run(node)
                for value in node.results if observe else ():
                    observe(value, device.fetch(value))  # type: ignore[misc]
                for value in self._last_read_by.get(node, ()):
                    del device.memory[value]
            for value in downloads:
                host.store(value, device.fetch(value))
        # Copies, because a result may be a view of an input, of state or of the mapped file.
        return [
            (self._constant(value) if value.is_constant else host.fetch(value)).clone(
                memory_format=torch.contiguous_format
            )
            for value in self._graph.outputs
        ]


def _last_reads(steps: Sequence[Step]) -> dict[Node, list[Value]]:
    """For each node, the values that its device can drop once it has run."""
    last: dict[tuple[Device, Value], Node] = {}
    for step in steps:
        for node in step.nodes:
            last |= {
                (step.device, v): node for v in (*node.operands, *node.results) if not v.is_constant
            }
    sent = {value for step in steps for value in (*step.uploads, *step.downloads)}
    by_node = defaultdict(list)
    for (_, value), node in last.items():
        if not value.output_slots and value not in sent:
            by_node[node].append(value)
    return by_node
