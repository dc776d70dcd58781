"""The table of kernels. A kernel takes its op and operands, and never writes to an operand."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from npucc_ir.ops import Op, OpTable

KERNELS = OpTable[Tensor | Sequence[Tensor]]()
kernel = KERNELS.register


def torch_kernels(functions: Mapping[type[Op], Callable[..., Any]]) -> None:
    """Register torch functions that take an op's operands, and then its attributes in order."""
    for cls, function in functions.items():
        KERNELS[cls] = lambda op, *operands, call=function: call(*operands, *vars(op).values())


def run_kernel(op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    results = KERNELS[type(op)](op, *operands)
    return (results,) if isinstance(results, Tensor) else results
