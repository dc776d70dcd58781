"""Replays a finished plan. It shares no code with the solver, whose mistakes it must catch."""

from __future__ import annotations

from collections import Counter, defaultdict

from npucc.color.problem import HOST, Plan, Problem, device_name


def check_plan(problem: Problem, plan: Plan) -> list[str]:
    """Everything that is wrong with `plan`."""
    runs = Counter(task for segment in plan.segments for task in segment.tasks)
    faults = [f"task {t} runs {runs[t]} times" for t in range(len(problem.tasks)) if runs[t] != 1]
    reads, writes = defaultdict[int, list[int]](list), defaultdict[int | None, list[int]](list)
    for index, flow in enumerate(problem.flows):
        writes[flow.producer].append(index)
        for consumer in flow.consumers:
            reads[consumer].append(index)
    present = {(index, HOST) for index in writes[None]}

    def need(flow: int, device: int, by: str) -> None:
        if (flow, device) not in present:
            faults.append(f"{by} needs tensor {flow}, which is not on {device_name(device)} yet")

    cost = 0
    for segment in plan.segments:
        device = segment.device
        cost += problem.launch_ns * (device != HOST)
        cost += sum(problem.flows[f].transfer_ns for f in segment.uploads + segment.downloads)
        for index in segment.uploads:
            need(index, HOST, "an upload")
            present.add((index, device))
        for task in segment.tasks:
            if device not in problem.tasks[task].devices:
                faults.append(f"task {task} may not run on {device_name(device)}")
            if device != plan.devices[task]:
                faults.append(f"task {task} runs on another device than its color")
            for index in reads[task]:
                need(index, device, f"task {task}")
            present.update((index, device) for index in writes[task])
            cost += problem.tasks[task].cost_ns(device)
        for index in segment.downloads:
            need(index, device, "a download")
            present.add((index, HOST))
    for index, flow in enumerate(problem.flows):
        if flow.is_output:
            need(index, HOST, "the caller")
    if cost != plan.cost_ns:
        faults.append(f"the plan costs {cost} ns, and claims {plan.cost_ns}")
    return faults
