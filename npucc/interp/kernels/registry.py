"""The table of kernels. A kernel takes its op and operands, and never writes to an operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from npucc_ir.ops import Op

OpKernel = Callable[..., Tensor | Sequence[Tensor]]
K = TypeVar("K", bound=OpKernel)

KERNELS: dict[type[Op], OpKernel] = {}


def kernel(*op_classes: type[Op]) -> Callable[[K], K]:
    def register(function: K) -> K:
        KERNELS.update(dict.fromkeys(op_classes, function))
        return function

    return register


def run_kernel(op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    results = KERNELS[type(op)](op, *operands)
    return (results,) if isinstance(results, Tensor) else results
