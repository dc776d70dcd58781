"""The table of how each op of the IR is spelled in ONNX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from npucc_ir.ops import Op

# It takes the writer, the op, the node, and the names of the operands, and gives the results'.
Exporter = Callable[..., str | Sequence[str]]
S = TypeVar("S", bound=Exporter)

EXPORTERS: dict[type[Op], Exporter] = {}


def exports(*kinds: type[Op]) -> Callable[[S], S]:
    def register(function: S) -> S:
        EXPORTERS.update(dict.fromkeys(kinds, function))
        return function

    return register
