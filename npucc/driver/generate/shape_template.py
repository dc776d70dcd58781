"""A decoder's graph for any number of tokens, from its graphs for two.

Where two captures differ only in sizes, each size is a linear function of the token count. Entry
points made that way match node for node, so they share weights, encodings and placement. Where
they differ otherwise, the model can't be run a few tokens at a time, and is refused.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from npucc.color.legality import guard_work_of
from npucc.hf.errors import not_generative
from npucc.interp.const_eval import identity
from npucc_ir import ops
from npucc_ir.builder import literal
from npucc_ir.diagnostics import NpuccError, Place
from npucc_ir.graph import Graph, Node, Value
from npucc_ir.types import TensorType


class _UnlikeError(Exception):
    pass


def not_stepwise(problem: str, node: Node | None = None) -> NpuccError:
    message = f"the decoder can't run a few tokens at a time over a key-value cache: {problem}"
    return not_generative(message, [Place.of(node)] if node else [])


class ShapeTemplate:
    def __init__(self, long: Graph, short: Graph, lengths: tuple[int, int]) -> None:
        self._graphs = long, short
        self._lengths = lengths
        self._pairs = list(zip(long.nodes, short.nodes, strict=False))
        for ours, theirs in self._pairs:
            if type(ours.op) is not type(theirs.op) or len(ours.operands) != len(theirs.operands):
                raise not_stepwise("its operators depend on the number of tokens", ours)
        if len(long.nodes) != len(short.nodes):
            raise not_stepwise("its operators depend on the number of tokens")
        checked_only = guard_work_of(long.nodes)
        for ours, theirs in self._pairs:
            if ours not in checked_only and _mixes_tokens(ours, theirs):
                raise not_stepwise("something other than attention mixes its tokens", ours)
        self.windows = {
            n: _window(ours, lengths[0])
            for n, (ours, _) in enumerate(self._pairs)
            if isinstance(ours.op, ops.Attention)
        }

    def at(self, length: int) -> Graph:
        """The graph for so many tokens."""
        (long, short), graph = self._graphs, Graph()
        way = Fraction(length - self._lengths[0], self._lengths[1] - self._lengths[0])
        values = {
            ours: graph.add_input(ours.name, _between(ours.type, theirs.type, way))
            for ours, theirs in zip(long.inputs, short.inputs, strict=True)
        }
        for number, (ours, theirs) in enumerate(self._pairs):
            try:
                for a, b in zip(ours.operands, theirs.operands, strict=True):
                    if a not in values:
                        values[a] = _token_numbers(ours, a, b, way) or _constant(a, b, way)
                if isinstance(ours.op, ops.Attention):
                    ranges = ops.visible_ranges(0, length, self.windows[number])
                    op: ops.Op = dataclasses.replace(ours.op, ranges=ranges)
                else:
                    op = _between(ours.op, theirs.op, way)
                node = Node(op, [values[each] for each in ours.operands], ours.origin)
            except (_UnlikeError, ops.TypeRuleError):
                raise not_stepwise(
                    "a constant or a size depends on where the tokens stand", ours
                ) from None
            node.notes = ours.notes
            graph.insert(node)
            values.update(zip(ours.results, node.results, strict=True))
        for output in long.outputs:
            graph.add_output(values[output])
        graph.assign_names()
        return graph


def _between(a: Any, b: Any, way: Fraction) -> Any:
    """Interpolate between `a` and `b`, which may differ only in sizes."""
    if a == b:
        return a
    if type(a) is int and type(b) is int and (found := a + (b - a) * way).denominator == 1:
        return int(found)
    if isinstance(a, tuple | list) and type(a) is type(b) and len(a) == len(b):
        return type(a)(_between(x, y, way) for x, y in zip(a, b, strict=True))
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return {key: _between(a[key], b[key], way) for key in a}
    if isinstance(a, ops.Opaque) and isinstance(b, ops.Opaque) and a.arguments != b.arguments:
        arguments = json.dumps(_between(json.loads(a.arguments), json.loads(b.arguments), way))
        a, b = (dataclasses.replace(op, arguments=arguments) for op in (a, b))
    if isinstance(a, ops.Op | TensorType) and type(a) is type(b):
        fields = (field.name for field in dataclasses.fields(a))
        return type(a)(
            **{name: _between(getattr(a, name), getattr(b, name), way) for name in fields}
        )
    raise _UnlikeError


def _token_numbers(user: Node, a: Value, b: Value, way: Fraction) -> Value | None:
    """Stretch the row numbers `0, 0, 1, 1, ...` that route tokens to experts, if `a` is those."""
    order = user.operands[-1].producer
    is_dispatched = order is not None and isinstance(order.op, ops.MoeDispatch)
    is_row_index = isinstance(user.op, ops.ScatterNd) and a is user.operands[2]
    if (
        not (is_dispatched or is_row_index)
        or a.literal is None
        or b.literal is None
        or a.shape == b.shape
    ):
        return None
    each = int((a.literal == 0).sum())
    if not each or any(
        (x.ravel() != np.arange(x.size) // each).any() for x in (a.literal, b.literal)
    ):
        return None
    shape = _between(a.shape, b.shape, way)
    return literal((np.arange(math.prod(shape)) // each).reshape(shape), a.dtype)


def _constant(a: Value, b: Value, way: Fraction) -> Value:
    if identity(a) == identity(b):
        return Value(a.type, data=a.data)
    if a.literal is None or b.literal is None or a.rank != b.rank:
        raise _UnlikeError
    first = tuple(slice(None if x == y else 1) for x, y in zip(a.shape, b.shape, strict=True))
    if not all((each == a.literal[first]).all() for each in (a.literal, b.literal)):
        raise _UnlikeError
    return literal(np.broadcast_to(a.literal[first], _between(a.shape, b.shape, way)), a.dtype)


def _mixes_tokens(ours: Node, theirs: Node) -> bool:
    if not ours.operands:
        return False
    x, op = ours.operands[0], ours.op
    sizes = zip(x.shape, theirs.operands[0].shape, strict=False)
    token_axes = {axis for axis, (a, b) in enumerate(sizes) if a != b}
    if isinstance(op, ops.Attention):  # it gets a cache, if its tokens are where that has them
        return token_axes != {2}
    is_routing = isinstance(op, ops.GatherNd) and not ours.operands[1].is_constant
    return not is_routing and not token_axes.isdisjoint(op.mixed_axes(x.type))


def _window(node: Node, length: int) -> int | None:
    """How many of the latest tokens each one sees; None if all."""
    assert isinstance(node.op, ops.Attention)

    def spans(ranges: Sequence[ops.Range]) -> list[tuple[int, int, int]]:
        return sorted(
            (query, k0 + sliding * (query - q0), k1 - causal * (q1 - 1 - query))
            for q0, q1, k0, k1, causal, sliding in ranges
            for query in range(q0, q1)
        )

    seen = spans(node.op.ranges)
    window = length - seen[-1][1] if seen and seen[-1][1] else None
    is_own = node.operands[1].shape[2] == length and len(node.operands) == 3
    if not is_own or seen != spans(ops.visible_ranges(0, length, window)):
        raise not_stepwise(
            "an attention has a bias, or a mask that is neither causal nor sliding", node
        )
    return window
