"""Binds nodes to their float constants, for a sweep."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.interp.const_eval import evaluate, own_constant
from npucc.interp.interpreter import Kernel, with_constants
from npucc.interp.kernels import run_kernel
from npucc.interp.torch_types import TORCH_DTYPES, widened
from npucc.quant.resources import Resources
from npucc.quant.weight_rows import WeightRows
from npucc_ir import ops
from npucc_ir.graph import Node, Value


def is_weighted_linear(node: Node) -> bool:
    if not isinstance(node.op, ops.Linear) or not node.result.dtype.is_float:
        return False
    x, *constants = node.operands
    is_narrow = x.dtype.bits <= 32
    return is_narrow and not x.is_constant and all(each.is_constant for each in constants)


def bind_float(node: Node, resources: Resources) -> Kernel:
    """Compute in at least 32 bits, which is faster on a CPU than 16, and the truer reference."""
    if is_weighted_linear(node):
        return _bind_linear(node, resources)
    is_offloaded = node.op.is_gemm and node.result.dtype.is_float

    def placed(value: Value, tensor: Tensor) -> Tensor:
        if node.op.needs_own_types:
            return tensor.to(TORCH_DTYPES[value.dtype])
        if node.op.unit is ops.Unit.MOVE:  # a large table is not worth a copy
            return tensor
        return widened(tensor).to(resources.device if is_offloaded else "cpu")

    kernel = with_constants(
        node,
        lambda _, n: placed(node.operands[n], own_constant(node, n)),
        partial(run_kernel, node.op),
    )
    return lambda variables: [
        widened(result).cpu() for result in kernel([*map(placed, node.variables, variables)])
    ]


def _bind_linear(node: Node, resources: Resources) -> Kernel:
    weight, device = WeightRows(node.operands[1]), resources.device
    bias = [evaluate(each).to(device, torch.float32) for each in node.operands[2:]]

    def block(number: int) -> Tensor:
        return weight.read(weight.blocks[number]).to(device)

    read = cache(block) if len(weight.blocks) == 1 else block

    def run(operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x = operands[0].to(device, torch.float32)

        def outputs(number: int) -> Tensor:
            part = F.linear(x, read(number), *(each[weight.blocks[number]] for each in bias))
            return part.cpu()

        parts = list(resources.map(outputs, range(len(weight.blocks))))
        return (parts[0] if len(parts) == 1 else torch.cat(parts, -1),)

    return run
