"""Why each node is where it is."""

from __future__ import annotations

from collections import Counter

from npucc.color.coloring import Coloring
from npucc.color.problem import HOST, Flow, Task
from npucc.report import Reason
from npucc.units import duration


def reasons(coloring: Coloring, greedy: bool) -> list[Reason]:
    shifts = _transfer_shifts(coloring)
    found = []
    for index, node in enumerate(coloring.nodes):
        standing, task = coloring.standings[node], coloring.problem.tasks[index]
        if standing.ignored_by:
            text = f"kept in float, and so on the host, by --ignore {standing.ignored_by}"
            found.append(Reason(kind="ignored", text=text))
        elif standing.npu_refusals:
            text = "; ".join(filter(None, [f"npu: {standing.npu_text}", standing.host_refusal]))
            found.append(Reason(kind="illegal", text=text))
        elif standing.pins:
            pins = " and ".join(f"--pin {pin}" for pin in standing.pins)
            found.append(Reason(kind="pinned", text=f"pinned by {pins}"))
        elif greedy:
            text = "the greedy allocator puts every legal operator on the NPU"
            found.append(Reason(kind="greedy", text=text))
        else:
            text = _cost_text(task, coloring.plan.devices[index], shifts[index])
            found.append(Reason(kind="cost", text=text))
    return found


def _cost_text(task: Task, device: int, transfer_shift_ns: int) -> str:
    here, there = (task.host_ns, task.npu_ns) if device == HOST else (task.npu_ns, task.host_ns)
    other = "NPU" if device == HOST else "host"
    text = f"an estimated {duration(here / 1e3)} here and {duration(there / 1e3)} on the {other}"
    if there > here:
        return text
    if transfer_shift_ns > 0:
        text += f"; moving it would add {duration(transfer_shift_ns / 1e3)} of transfers"
    if there + transfer_shift_ns < here:
        text += "; moving it would need another NPU launch"
    return text


def _transfer_shifts(coloring: Coloring) -> Counter[int]:
    """For each task, how much more the transfers would cost if it alone changed sides."""
    devices = coloring.plan.devices
    shifts: Counter[int] = Counter()

    def ends(flow: Flow) -> list[int | None]:
        return [flow.producer, *flow.consumers, *[None] * flow.is_output]

    for flow in coloring.problem.flows:
        on_host = [task is None or devices[task] == HOST for task in ends(flow)]
        sides = Counter(on_host)
        for task, side in zip(ends(flow), on_host, strict=True):
            if task is not None:
                shifts[task] += flow.transfer_ns * ((sides[side] > 1) - (len(sides) > 1))
    return shifts
