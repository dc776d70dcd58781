from dataclasses import replace

import pytest

from npucc.color.checker import Flaw, check_plan
from npucc.color.memory import plan_memory
from npucc.color.problem import Flow, Problem, Task, Transfer
from npucc.color.schedule import schedule
from npucc.core.devices import HOST, NPU

ANY = (HOST, NPU, NPU + 1)
# Input 0 and state 5 -> tasks 0 and 1 on a chip -> task 2 on the host -> task 3 on the other chip.
PROBLEM = Problem(
    [Task(9, 1, ANY, (0,)), Task(9, 1, ANY), Task(9, 1, (HOST,)), Task(9, 1, ANY, (0,))],
    [
        Flow(None, (0, 1), False, 2, 8, False, "f32", "i8"),
        Flow(0, (1,), False, 2, 8, False, "f32", "i8"),
        Flow(1, (2, 3), False, 2, 8, False, "f32", "i16"),
        Flow(2, (3,), False, 2, 8, False, "f32", "i8"),
        Flow(3, (), True, 2, 8, False, "f32", "i8"),
        Flow(None, (0,), False, 2, 8, True, "f32", "i8"),
    ],
    launch_ns=5,
    capacities=(132, 132),
    weights=[100],
)
PLAN = plan_memory(PROBLEM, schedule(PROBLEM, [NPU, NPU, HOST, NPU + 1]))
FIRST, MIDDLE, LAST = PLAN.segments


def with_segments(*segments, **changes):
    return replace(PLAN, segments=segments, **changes)


def with_memory(**changes):
    return replace(PLAN, memory={**PLAN.memory, NPU: PLAN.memory[NPU]._replace(**changes)})


def with_offset(flow, offset):
    return with_memory(offsets={**OFFSETS, flow: offset})


OFFSETS = PLAN.memory[NPU].offsets
CORRUPTED = [
    (Flaw.UNCOLORED, with_segments(FIRST, LAST)),
    (Flaw.UNCOLORED, with_segments(FIRST, MIDDLE, MIDDLE, LAST)),
    (Flaw.UNCOLORED, replace(PLAN, devices=PLAN.devices[:-1])),
    (Flaw.ILLEGAL_DEVICE, plan_memory(PROBLEM, schedule(PROBLEM, [HOST, HOST, NPU, HOST]))),
    (Flaw.ILLEGAL_DEVICE, with_segments(FIRST, MIDDLE, LAST._replace(device=NPU + 2))),
    (Flaw.CYCLE, with_segments(FIRST, LAST, MIDDLE)),
    (Flaw.CYCLE, with_segments(FIRST._replace(tasks=(1, 0)), MIDDLE, LAST)),
    (Flaw.MISSING_TRANSFER, with_segments(FIRST._replace(downloads=()), MIDDLE, LAST)),
    (Flaw.MISSING_TRANSFER, with_segments(FIRST, MIDDLE, LAST._replace(uploads=LAST.uploads[1:]))),
    (Flaw.MISSING_TRANSFER, with_segments(FIRST, MIDDLE, LAST._replace(downloads=()))),
    (
        Flaw.TYPE_MISMATCH,
        with_segments(FIRST._replace(downloads=(Transfer(2, "i16"),)), MIDDLE, LAST),
    ),
    (
        Flaw.TYPE_MISMATCH,
        with_segments(FIRST, MIDDLE, LAST._replace(uploads=(Transfer(2, "i8"), Transfer(3, "i8")))),
    ),
    (Flaw.OVERLAP, with_offset(1, OFFSETS[0])),
    (Flaw.OVERLAP, with_offset(1, OFFSETS[0] + 7)),
    (Flaw.OVERLAP, with_offset(2, OFFSETS[5])),  # state outlives its last reader
    (Flaw.NO_BUFFER, with_memory(offsets={})),
    (Flaw.TOO_MUCH_MEMORY, with_memory(activation_bytes=25)),
    (Flaw.TOO_MUCH_MEMORY, with_memory(weight_bytes=0)),
    (Flaw.TOO_MUCH_MEMORY, with_offset(2, 32)),
    (Flaw.WRONG_COST, replace(PLAN, cost_ns=PLAN.cost_ns - 1)),
]


def flaws(problem, plan):
    return [fault.flaw for fault in check_plan(problem, plan)]


def test_a_sound_plan_is_accepted():
    assert flaws(PROBLEM, PLAN) == []
    assert PLAN.cost_ns == (1 + 1 + 9 + 1) + 2 * 5 + 6 * 2  # chip to chip crosses twice


@pytest.mark.parametrize(("flaw", "plan"), CORRUPTED)
def test_a_corrupted_plan_is_rejected_for_its_cause(flaw, plan):
    assert flaws(PROBLEM, plan)[0] == flaw


@pytest.mark.parametrize(
    ("flaw", "limit"),
    [
        (Flaw.BROKEN_TIE, {"ties": [(0, 3)]}),
        (Flaw.TOO_MANY_SEGMENTS, {"max_segments": 1}),
        (Flaw.TOO_MUCH_MEMORY, {"capacities": (131, 132)}),
    ],
)
def test_a_plan_beyond_a_limit_is_rejected(flaw, limit):
    assert flaws(replace(PROBLEM, **limit), PLAN) == [flaw]
