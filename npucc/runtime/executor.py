"""Runs a graph's segments in order, moving tensors between devices as the schedule says."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from npucc.runtime.devices import Device, diagnosed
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

    @cached_property
    def _bound(self) -> list[list[tuple[Node, Callable[[], None], Sequence[Value]]]]:
        """For each step its nodes, what runs them, and what its device may drop after each."""
        last_read_by = _last_reads(self._steps)
        return [
            [(node, step.device.bind(node), last_read_by.get(node, ())) for node in step.nodes]
            for step in self._steps
        ]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        try:
            with torch.inference_mode(), torch.autocast("cpu", enabled=False):
                self._run(inputs)
            with torch.no_grad():
                return self._outputs()
        finally:
            for device in {self._host, *(step.device for step in self._steps)}:
                device.memory.clear()

    def _run(self, inputs: Sequence[Tensor]) -> None:
        host = self._host
        for value, tensor in zip(self._graph.inputs, inputs, strict=True):
            host.store(value, tensor)
        for (device, _, uploads, downloads), nodes in zip(self._steps, self._bound, strict=True):
            for value in uploads:
                device.store(value, host.fetch(value))
            for node, run, dropped in nodes:
                try:
                    run()
                except Exception as failure:
                    raise diagnosed(node, failure) from failure
                for value in dropped:
                    del device.memory[value]
            for value in downloads:
                host.store(value, device.fetch(value))

    def _outputs(self) -> list[Tensor]:
        # Copies, because a result may be a view of an input, of state or of the mapped file.
        return [
            (self._constant(value) if value.is_constant else self._host.fetch(value)).clone(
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
