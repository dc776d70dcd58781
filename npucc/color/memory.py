"""The static memory plan: what each chip holds, and at which offset."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate

from npucc.color.packing import Buffer, extent, pack, peak_live_bytes
from npucc.color.problem import ChipMemory, Plan, Problem, Schedule, Segment
from npucc.core.devices import HOST


def plan_memory(problem: Problem, schedule: Schedule) -> Plan:
    by_chip = defaultdict(list)
    for segment in schedule.segments:
        if segment.device != HOST:
            by_chip[segment.device].append(segment)
    memory = {chip: _chip_memory(problem, by_chip[chip]) for chip in sorted(by_chip)}
    return Plan(schedule.devices, schedule.segments, schedule.cost_ns, memory)


def _chip_memory(problem: Problem, segments: list[Segment]) -> ChipMemory:
    steps = []  # the flows that each touches; a task's results never share its operands' slots
    for segment in segments:
        steps.append([transfer.flow for transfer in segment.uploads])
        steps += [problem.touched[task] for task in segment.tasks]
        steps.append([transfer.flow for transfer in segment.downloads])
    last = {flow: step for step, flows in enumerate(steps) for flow in flows}
    first = {flow: step for step in reversed(range(len(steps))) for flow in steps[step]}
    state = [flow for flow in last if problem.flows[flow].is_state]
    activations = [flow for flow in last if not problem.flows[flow].is_state]

    *state_offsets, state_bytes = accumulate((problem.flows[f].nbytes for f in state), initial=0)
    buffers = [Buffer(first[f], last[f], problem.flows[f].nbytes) for f in activations]
    packed = pack(buffers)
    offsets = [*state_offsets, *(state_bytes + offset for offset in packed)]
    weights = {w for s in segments for task in s.tasks for w in problem.tasks[task].weights}
    return ChipMemory(
        weight_bytes=sum(problem.weights[weight] for weight in weights),
        state_bytes=state_bytes,
        activation_bytes=extent(buffers, packed),
        peak_live_bytes=peak_live_bytes(buffers),
        offsets=dict(zip([*state, *activations], offsets, strict=True)),
    )
