"""Runs the quantized graph on calibration samples, and warns if it is wrecked."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

from npucc.quant.output_error import relative_error
from npucc.quant.sweep import Column, Visit
from npucc_ir.diagnostics import Code, Diagnostic, Place, diagnostic
from npucc_ir.graph import Node, Value

WRECKED = 0.3  # as `relative_error` has it
_NAMED_NODES = 5


def _error(actual: Column, expected: Column) -> float:
    return relative_error(*([held.get() for held in column] for column in (actual, expected)))


def total_error(
    visits: Iterable[Visit], expected: Mapping[Value, Column], shares: Mapping[Value, float]
) -> float:
    squares = [
        shares[value] * _error(live[value], expected[value][: len(live[value])]) ** 2
        for _, new, live in visits
        for value in new
        if value in shares
    ]
    return math.sqrt(sum(squares))


def error_growth(
    in_integers: Iterable[Visit], in_float: Iterable[Visit], is_cut: Callable[[Value], bool]
) -> dict[Node, tuple[float, float]]:
    """Each node's error before and after it. An op that is exact itself may magnify an error.

    A value that `is_cut` holds only what its user keeps, so that user's error is put down to it.
    """
    errors: dict[Value, float] = {}
    growth = {}
    for (node, new, actual), (_, _, expected) in zip(in_integers, in_float, strict=True):
        operands = node.variables if node else []
        before = max((errors[value] for value in operands), default=0)
        for value in new:
            is_judged = value.type.elements and not is_cut(value)
            errors[value] = _error(actual[value], expected[value]) if is_judged else before
        if node is not None and new:
            maker = next((value.producer for value in operands if is_cut(value)), None)
            growth[maker or node] = before, max(errors[value] for value in new)
    return growth


def damage_warning(
    error: float, growth: Mapping[Node, tuple[float, float]], scheme: str
) -> Diagnostic:
    worst = sorted(growth, key=lambda node: growth[node][0] - growth[node][1])[:_NAMED_NODES]
    worst = [node for node in worst if growth[node][1] - growth[node][0] > 0.01] or worst[:1]
    name = worst[0].name
    help = {
        "w8a8": f"use --quant auto, or widen these nodes with --override {name}=a16",
        "w4a8": f"use --quant auto, or widen these nodes with --override {name}=w8a16",
        "w4a16": f"use --quant w8a16, or widen the layers among these with --override {name}=w8",
    }.get(scheme, f"keep these nodes in float with --ignore {name}")
    return diagnostic(
        Code.WRECKED,
        f"{scheme} wrecks the outputs: on the calibration data their relative error is {error:.2f};"
        " it grows most at these nodes",
        help=help,
        places=(
            Place.of(n, [("error", "{:.3f} before, {:.3f} after".format(*growth[n]))])
            for n in worst
        ),
    )
