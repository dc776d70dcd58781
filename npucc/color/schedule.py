"""Orders a coloring into the fewest segments, and prices it."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from npucc.color.problem import Problem, Schedule, Segment, Transfer
from npucc.core.devices import HOST

# With several chips the fewest segments are a shortest common supersequence, which is NP-hard.
_SEARCHED_TASKS = 64
_BEAM = 128


def stages(problem: Problem, devices: Sequence[int]) -> list[int]:
    """The stage of each task. Even stages run on the host, and each odd one on one chip.

    A task joins its chip's first turn that is late enough. With one chip nothing is better: a
    path that enters it k times needs k segments, and running all early needs no more.
    """
    turns: dict[int, list[int]] = defaultdict(list)
    next_turn = 1
    if len(devices) <= _SEARCHED_TASKS and len(set(devices) - {HOST}) > 1:
        for chip in _fewest_turns(problem, devices):
            turns[chip].append(next_turn)
            next_turn += 2
    stage: list[int] = []
    for before, device in zip(problem.predecessors, devices, strict=True):
        ready = max([stage[task] for task in before]) if before else 0
        if device == HOST:
            stage.append(ready + ready % 2)
            continue
        own = turns[device]
        if not own or own[-1] < ready:
            own.append(next_turn)
            next_turn += 2
        stage.append(own[bisect_left(own, ready)])
    return stage


def _fewest_turns(problem: Problem, devices: Sequence[int]) -> tuple[int, ...]:
    """The order in which chips run, by a breadth-first search over sets of finished tasks."""
    needs = [sum(1 << task for task in set(before)) for before in problem.predecessors]

    def after(done: int, turn: int) -> int:
        for device in (turn, HOST):
            for task, needed in enumerate(needs):
                if devices[task] == device and needed & done == needed:
                    done |= 1 << task
        return done

    chips, everything = sorted(set(devices) - {HOST}), (1 << len(devices)) - 1
    reached: dict[int, tuple[int, ...]] = {after(0, HOST): ()}
    while everything not in reached:
        following: dict[int, tuple[int, ...]] = {}
        for done in sorted(reached, key=int.bit_count, reverse=True)[:_BEAM]:
            for chip in chips:
                if (more := after(done, chip)) != done:
                    following.setdefault(more, (*reached[done], chip))
        reached = following
    return reached[everything]


def schedule(problem: Problem, devices: Sequence[int]) -> Schedule:
    stage = stages(problem, devices)
    tasks = defaultdict(list)
    for task, number in enumerate(stage):
        tasks[number].append(task)
    cost = sum(task.cost_ns(device) for task, device in zip(problem.tasks, devices, strict=True))
    uploads, downloads = defaultdict(list), defaultdict(list)
    for index, flow in enumerate(problem.flows):
        home = HOST if flow.producer is None else devices[flow.producer]
        first_needed = {HOST: 0} if flow.is_output and home != HOST else {}
        for task in flow.consumers:
            if (device := devices[task]) != home:
                first_needed[device] = min(stage[task], first_needed.get(device, stage[task]))
        if first_needed and flow.producer is not None and home != HOST:
            downloads[stage[flow.producer]].append(Transfer(index, flow.host_type))
            cost += flow.transfer_ns
        for device, number in first_needed.items():
            if device != HOST:
                uploads[number].append(Transfer(index, flow.npu_type))
                cost += flow.transfer_ns
    segments = [
        Segment(devices[tasks[n][0]], tuple(tasks[n]), tuple(uploads[n]), tuple(downloads[n]))
        for n in sorted(tasks)
    ]
    launches = sum(segment.device != HOST for segment in segments)
    return Schedule(list(devices), segments, cost + launches * problem.launch_ns)
