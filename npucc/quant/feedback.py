"""Finds the state that a caller feeds back: inputs that mirror outputs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from npucc.artifact.signature import Program
from npucc.artifact.structure import TensorRef, walk
from npucc_ir import ops
from npucc_ir.graph import Graph, Value, ancestors


class Loop(NamedTuple):
    """An input that looks like the next call's copy of an output."""

    input: int
    output: int
    is_evident: bool  # their names, or a gate between them, say so too


def feedback_loops(program: Program) -> list[Loop]:
    """Pair inputs with outputs of their type that depend on them. The first input is data."""
    graph, signature = program.graph, program.signature
    names = {
        part.tensor: path for path, part in walk(signature.result) if isinstance(part, TensorRef)
    }
    loops = [Loop(write.input, write.output, True) for write in signature.state]
    given = graph.inputs[: len(graph.inputs) - len(signature.state)]
    pairs = [
        (n, slot)
        for n, value in enumerate(given)
        for slot in names
        if n and value.dtype.is_float and graph.outputs[slot].type == value.type
    ]
    # State comes last on both sides and in one order, unless the names say otherwise.
    pairs.sort(key=lambda p: (_stem(given[p[0]].name) == _stem(names[p[1]]), p), reverse=True)
    for n, slot in pairs:
        if any(n == loop.input or slot == loop.output for loop in loops):
            continue
        if between := _between(given[n], graph.outputs[slot]):
            makers = (value.producer.op for value in between if value.producer)
            is_gated = any(map(_is_gate, makers))
            is_named = _stem(given[n].name) == _stem(names[slot])
            loops.append(Loop(n, slot, is_named or (is_gated and len(names) > 1)))
    return loops


def _is_gate(op: ops.Op) -> bool:
    return isinstance(op, ops.Recurrent | ops.Glu) or bool(op.bounds and op.flat_outside)


def _stem(name: str) -> str:
    """A name without the parts that tell a state's input from its output, as h0 from hn."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]|\d+", re.sub(r"^([a-z])[0n]$", r"\1", name))
    ends = {"in", "out", "input", "output", "new", "next", "prev", "past", "present", "last", "n"}
    kept = [word for word in map(str.lower, words) if word not in ends]
    return " ".join(kept) if any(map(str.isalpha, kept)) else name


def _between(start: Value, end: Value) -> set[Value]:
    """The values on the paths from one to another."""
    found = {start}
    for value in ancestors([end]):
        if value.producer and not found.isdisjoint(value.producer.operands):
            found.add(value)
    return found if end in found and end is not start else set()


def values_in(graph: Graph, loops: Iterable[Loop]) -> set[Value]:
    """The values whose errors come back at the next call, and so add up."""
    return set(ancestors([graph.outputs[loop.output] for loop in loops]))
