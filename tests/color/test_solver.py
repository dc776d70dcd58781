from dataclasses import replace
from fractions import Fraction
from itertools import combinations

import pytest

from npucc.color.capacity_bound import capacity_bound_ns
from npucc.color.chain_partition import Stretches
from npucc.color.checker import check_plan
from npucc.color.constraints import Constraint, constrained, minimal_conflict
from npucc.color.memory import plan_memory
from npucc.color.min_cut import critical_chain
from npucc.color.orders import topological_orders
from npucc.color.problem import UNLIMITED, Flow, Problem, Task
from npucc.color.schedule import schedule
from npucc.color.solver import NoPlan, solve
from npucc.core.devices import HOST
from outside_graphs import best_contiguous_ns
from small_problems import brute_force, random_problem, verdict


def chain(length, *, chips=1, capacity=UNLIMITED, refused=(), **limits):
    """Each task has a weight of 100 bytes and gains 900 ns on a chip."""
    everywhere = tuple(range(chips + 1))
    tasks = [Task(1000, 100, (HOST,) if n in refused else everywhere, (n,)) for n in range(length)]
    flows = [Flow(None, (0,), False, 10, 1), Flow(length - 1, (), True, 10, 1)]
    flows += [Flow(n, (n + 1,), False, 10, 1) for n in range(length - 1)]
    return Problem(tasks, flows, 50, (capacity,) * chips, [100] * length, **limits)


def valid_solution(problem, **options):
    found = solve(problem, **options)
    for each in (found.best, found.greedy):
        assert check_plan(problem, plan_memory(problem, each)) == []
    assert found.lower_bound_ns <= found.best.cost_ns <= found.greedy.cost_ns
    return found


def test_small_problems_equal_brute_force():
    verdicts = {seed: verdict(random_problem(seed)) for seed in range(500)}
    assert {seed: found for seed, found in verdicts.items() if found.isupper()} == {}
    assert list(verdicts.values()).count("equal, and proven") > 425


def test_the_bounds_from_cuts_never_exceed_the_optimum():
    """CP-SAT would hide a wrong bound by never being called, so they are checked on their own."""
    checked = 0
    for seed in range(1000, 1200):
        problem = random_problem(seed)
        if (optimum := brute_force(problem)) is not None:
            path = critical_chain(problem, [task.devices[-1] for task in problem.tasks])
            prices = [Fraction(1, 2), Fraction(3), Fraction(10)]
            assert capacity_bound_ns(problem, path, prices) <= optimum, seed
            assert valid_solution(problem, work=0).lower_bound_ns <= optimum, seed
            checked += 1
    assert checked > 160


@pytest.mark.parametrize("seed", range(12))
def test_large_problems_get_valid_plans_within_little_work(seed):
    problem = replace(random_problem(seed, size=120), ties=())
    assert valid_solution(problem, work=0.1).lower_bound_ns > 0


def test_running_out_of_work_leaves_a_gap_and_the_same_plan_each_time():
    problem = replace(random_problem(1, size=120), ties=())
    first, second = (valid_solution(problem, work=0.1) for _ in range(2))
    assert first.gap > 0
    assert first == second


@pytest.mark.parametrize("seed", range(40))
def test_the_contiguous_split_is_the_best_one(seed):
    drawn = random_problem(seed, size=25)
    flows = [f._replace(is_output=False, is_state=False, nbytes=0) for f in drawn.flows]
    everywhere = (HOST, *drawn.chips)
    problem = replace(
        drawn,
        tasks=[t._replace(devices=everywhere, weights=(n,)) for n, t in enumerate(drawn.tasks)],
        flows=[flow for flow in flows if flow.producer is not None],
        capacities=(80,) * len(drawn.chips),
        launch_ns=0,
        ties=drawn.ties[:1],
        max_segments=None,
    )
    for order in topological_orders(problem, 1):
        place = {task: n for n, task in enumerate(order)}
        assert all(place[t] < place[u] for u in order for t in problem.predecessors[u])
        devices = Stretches(problem, order, [True] * 25).split([0] * 3)
        assert schedule(problem, devices).cost_ns == best_contiguous_ns(problem, order)


def test_a_model_too_large_for_one_chip_is_split():
    found = valid_solution(chain(200, chips=4, capacity=10_002))
    assert HOST not in found.best.devices
    assert found.best.launches == 2
    assert found.gap < 0.01


def test_what_fits_no_chip_stays_on_the_host():
    found = valid_solution(chain(200, chips=2, capacity=5_002))
    assert found.best.devices.count(HOST) == 100
    assert found.gap < 0.01


def test_a_shared_weight_counts_once_on_each_chip():
    problem = chain(100, capacity=102)
    problem = replace(problem, tasks=[task._replace(weights=(0,)) for task in problem.tasks])
    assert HOST not in valid_solution(problem).best.devices


def test_a_segment_limit_keeps_the_best_segments():
    found = valid_solution(chain(200, refused={10, 150, 170}, max_segments=2))
    assert [len(s.tasks) for s in found.best.segments if s.device != HOST] == [139, 29]
    assert found.gap == 0


def test_a_deep_graph_needs_no_recursion():
    found = valid_solution(chain(5_000, chips=2, capacity=200_002, max_segments=2))
    assert found.gap < 0.01


def test_an_empty_graph_has_an_empty_plan():
    assert valid_solution(Problem([], [Flow(None, (), True, 5)], 50)).best.segments == []


def test_conflicts_are_minimal():
    conflicts = 0
    for seed in range(200):
        drawn = random_problem(seed)
        everywhere = (HOST, *drawn.chips)
        pinned = [(n, t.devices) for n, t in enumerate(drawn.tasks) if t.devices != everywhere]
        constraints = [Constraint("pin", (task,), devices) for task, devices in pinned]
        constraints += [Constraint("tie", tie, is_tie=True) for tie in drawn.ties]
        constraints += [
            Constraint("segments", max_segments=1),
            Constraint("fit", capacities=drawn.capacities),
        ]
        free = replace(drawn, tasks=[task._replace(devices=everywhere) for task in drawn.tasks])
        if isinstance(solve(constrained(free, constraints)), NoPlan):
            conflict, _ = minimal_conflict(free, constraints)
            assert brute_force(constrained(free, conflict)) is None
            for fewer in combinations(conflict, len(conflict) - 1):
                assert brute_force(constrained(free, fewer)) is not None
            conflicts += 1
    assert conflicts > 10
