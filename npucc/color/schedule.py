"""Orders a coloring into the fewest segments, and prices it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from npucc.color.problem import HOST, NPU, Plan, Problem, Segment


def stages(problem: Problem, devices: Sequence[int]) -> list[int]:
    """The earliest stage of each task. Even stages run on the host and odd ones on the NPU.

    A path that enters the NPU k times needs k segments, and running all early needs no more.
    """
    stage: list[int] = []
    for before, device in zip(problem.predecessors, devices, strict=True):
        ready = max((stage[task] for task in before), default=0)
        stage.append(ready + (ready % 2 != (device != HOST)))
    return stage


def schedule(problem: Problem, devices: Sequence[int]) -> Plan:
    stage = stages(problem, devices)
    tasks, uploads, downloads = (defaultdict[int, list[int]](list) for _ in range(3))
    for task, number in enumerate(stage):
        tasks[number].append(task)
    cost = sum(task.cost_ns(device) for task, device in zip(problem.tasks, devices, strict=True))
    for index, flow in enumerate(problem.flows):
        if flow.producer is not None and devices[flow.producer] != HOST:
            if flow.is_output or any(devices[task] == HOST for task in flow.consumers):
                downloads[stage[flow.producer]].append(index)
                cost += flow.transfer_ns
        elif needed_in := [stage[task] for task in flow.consumers if devices[task] != HOST]:
            uploads[min(needed_in)].append(index)
            cost += flow.transfer_ns
    segments = [
        Segment(NPU if n % 2 else HOST, tuple(tasks[n]), tuple(uploads[n]), tuple(downloads[n]))
        for n in sorted(tasks)
    ]
    launches = sum(segment.device != HOST for segment in segments)
    return Plan(list(devices), segments, cost + launches * problem.launch_ns)
