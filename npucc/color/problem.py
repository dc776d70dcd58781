"""The placement problem and its answer, as plain data. Costs are whole nanoseconds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

HOST = 0
NPU = 1


def device_name(device: int) -> str:
    return "host" if device == HOST else f"npu:{device - NPU}"


@dataclass(frozen=True)
class Task:
    host_ns: int
    npu_ns: int
    devices: tuple[int, ...]  # where it is legal and not pinned away from; never empty

    def cost_ns(self, device: int) -> int:
        return self.host_ns if device == HOST else self.npu_ns


@dataclass(frozen=True)
class Flow:
    """A tensor. It crosses the link once if any consumer is on the other side from its producer."""

    producer: int | None  # None for an input, which starts on the host
    consumers: tuple[int, ...]
    is_output: bool  # it must end on the host
    transfer_ns: int


@dataclass(frozen=True)
class Problem:
    """Minimize the cost of tasks, plus transfers, plus a launch for each NPU segment."""

    tasks: Sequence[Task]  # in a topological order
    flows: Sequence[Flow]
    launch_ns: int

    @cached_property
    def predecessors(self) -> list[list[int]]:
        before: list[list[int]] = [[] for _ in self.tasks]
        for flow in self.flows:
            if flow.producer is not None:
                for consumer in flow.consumers:
                    before[consumer].append(flow.producer)
        return before


@dataclass(frozen=True)
class Segment:
    """Tasks that run in one go on one device, with the flows that it sends and receives."""

    device: int
    tasks: tuple[int, ...]
    uploads: tuple[int, ...] = ()  # from the host, before it runs
    downloads: tuple[int, ...] = ()  # to the host, after it has run


@dataclass(frozen=True)
class Plan:
    devices: Sequence[int]  # for each task
    segments: Sequence[Segment]
    cost_ns: int
