"""The whole problem as a CP-SAT model, launches included."""

from __future__ import annotations

import math
from collections.abc import Sequence

from npucc.color.problem import HOST, NPU, Problem

# In CP-SAT's deterministic seconds, so that the answer doesn't depend on the machine or its load.
_WORK_LIMIT = 2.0


def solve_exactly(problem: Problem, hint: Sequence[int]) -> tuple[list[int], int]:
    """The best coloring found within the work limit, and a lower bound."""
    from ortools.sat.python import cp_model  # slow to import, and the cut often suffices

    model = cp_model.CpModel()
    most = len(problem.tasks)
    on_npu = [model.new_bool_var("") for _ in problem.tasks]
    launched = [model.new_int_var(0, most, "") for _ in problem.tasks]  # segments up to each task
    launches = model.new_int_var(0, most, "")
    costs = [problem.launch_ns * launches]
    for index, task in enumerate(problem.tasks):
        model.add_hint(on_npu[index], hint[index] != HOST)
        if len(task.devices) == 1:
            model.add(on_npu[index] == (task.devices[0] != HOST))
        costs.append(task.host_ns + (task.npu_ns - task.host_ns) * on_npu[index])
        model.add(launched[index] >= on_npu[index])
        model.add(launches >= launched[index])
        for before in problem.predecessors[index]:
            model.add(launched[index] >= launched[before])
            model.add(launched[index] >= launched[before] + on_npu[index] - on_npu[before])
    for flow in problem.flows:
        crosses = model.new_bool_var("")
        producer = 0 if flow.producer is None else on_npu[flow.producer]
        if flow.is_output:
            model.add(crosses >= producer)
        for consumer in (on_npu[task] for task in flow.consumers):
            model.add(crosses >= producer - consumer)
            model.add(crosses >= consumer - producer)
        costs.append(flow.transfer_ns * crosses)
    model.minimize(sum(costs))

    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.max_deterministic_time = _WORK_LIMIT
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return list(hint), 0
    devices = [NPU if solver.value(variable) else HOST for variable in on_npu]
    return devices, math.ceil(solver.best_objective_bound - 1e-6)
