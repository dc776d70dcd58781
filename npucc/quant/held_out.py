"""Sets samples aside to measure the error on, and finds those that spoil the ranges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from typing import NamedTuple

from npucc_ir.graph import Graph, Value

MIN_SAMPLES = 4  # fewer can't be split
# A quarter are held out, but at most so many, and as many as come to this much work.
_MOST_HELD = 16
_CHECKED_MACS = 1.5e11
_DWARFS = 8  # times every other sample's range


def affordable_calls(graph: Graph) -> int:
    """How many calls of a graph a side job may take, such as a check or a stream."""
    return max(int(_CHECKED_MACS / max(sum(node.macs for node in graph.nodes), 1)), 1)


class Split(NamedTuple):
    """Samples by their numbers. Without any held out, the first fitted ones are checked."""

    held: Sequence[int]
    fitted: Sequence[int]
    checked: Sequence[int]

    @staticmethod
    def of(graph: Graph, samples: int, never_held: Collection[int] = ()) -> Split:
        affordable = affordable_calls(graph)
        usable = [n for n in range(samples) if n not in never_held]
        held = usable[: min(samples // MIN_SAMPLES, _MOST_HELD, affordable)]
        return Split(
            held, [n for n in range(samples) if n not in held], held or usable[:affordable]
        )


class Spoiler(NamedTuple):
    sample: int
    value: Value  # the first whose range it spoils
    ratio: float  # of its range there to the largest of the ordinary samples'


def spoilers(peaks: Mapping[Value, Sequence[float]], entering: Container[Value]) -> list[Spoiler]:
    """The few samples that dwarf all others where data enters the NPU, or in many tensors."""
    found: dict[int, list[Spoiler]] = defaultdict(list)
    for value, by_sample in peaks.items():
        order = sorted(range(len(by_sample)), key=lambda n: -by_sample[n])
        for few in range(max(len(order) // 8, len(order) > 2), 0, -1):
            ordinary = by_sample[order[few]]
            if ordinary and by_sample[order[few - 1]] > _DWARFS * ordinary:
                for n in order[:few]:
                    found[n].append(Spoiler(n, value, by_sample[n] / ordinary))
                break
    return [
        own[0]
        for own in found.values()
        if 4 * len(own) >= len(peaks) or any(each.value in entering for each in own)
    ]
