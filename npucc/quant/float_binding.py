"""Binds nodes to their float constants, for a sweep."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.interp.const_eval import evaluate, own_constant
from npucc.interp.interpreter import Kernel, with_constants
from npucc.interp.kernels import run_kernel
from npucc.interp.torch_private import onednn_linear, packed_convolution
from npucc.interp.torch_types import TORCH_DTYPES, widened
from npucc.quant.resources import Resources
from npucc.quant.weight_rows import WeightRows
from npucc_ir import ops
from npucc_ir.graph import Node, Value
from npucc_ir.types import DType

_ONEDNN_MACS = 1 << 22  # below this, setting its kernel up takes longer than it saves
_IN_PLACE: dict[ops.Op, Callable[..., Tensor]] = {
    ops.Add(): Tensor.add_,
    ops.Relu(): Tensor.relu_,
    ops.Gelu(): torch.ops.aten.gelu_.default,
}


def is_weighted_linear(node: Node) -> bool:
    if not isinstance(node.op, ops.Linear) or not node.result.dtype.is_float:
        return False
    x, *constants = node.operands
    is_narrow = x.dtype.bits <= 32
    return is_narrow and not x.is_constant and all(each.is_constant for each in constants)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the fastest kernel."""
    is_large = x.numel() * len(weight) >= _ONEDNN_MACS
    if is_large and x.is_cpu and x.dtype is torch.float32 and torch.backends.mkldnn.is_available():
        return onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)


def bind_float(node: Node, resources: Resources) -> Kernel:
    """Compute in at least 32 bits, which is faster on a CPU than 16, and the truer reference."""
    if isinstance(node.op, ops.Conv) and _is_packable(node, resources):
        return _bind_packed(node, node.op)
    if is_weighted_linear(node):
        return _bind_linear(node, resources)
    if node.op == ops.Gelu() and node.variables:  # its tail errs far less than any code's step
        return lambda operands: (F.gelu(widened(operands[0])),)
    is_offloaded = node.op.is_gemm and node.result.dtype.is_float

    def placed(value: Value, tensor: Tensor) -> Tensor:
        if node.op.needs_own_types:
            return tensor.to(TORCH_DTYPES[value.dtype]).contiguous()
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


def bind_overwriting(node: Node, resources: Resources, kept: Container[Value]) -> Kernel:
    """Like `bind_float`, but a result may take the memory of an operand that ends at this node.

    A new page costs more than a ReLU on it. `kept` are the values that the caller reads later.
    """
    if (in_place := _IN_PLACE.get(node.op)) and node.variables == node.operands:
        x = node.operands[0]
        is_no_view = x.producer and (x.producer.op.is_gemm or isinstance(x.producer.op, ops.Add))
        is_spare = is_no_view and x.has_one_user and x not in kept
        if is_spare and x.type == node.result.type and x.dtype is DType.F32:
            return lambda operands: (in_place(*operands),)
    return bind_float(node, resources)


def _is_packable(node: Node, resources: Resources) -> bool:
    """Whether it is a convolution that oneDNN runs faster once its weight is laid out for it."""
    x = node.operands[0]
    return (
        x.rank == 4
        and node.variables == [x]
        and x.dtype.is_float
        and x.dtype.bits <= 32
        and node.macs >= _ONEDNN_MACS
        and resources.device.type == "cpu"
        and torch.backends.mkldnn.is_available()
    )


def _bind_packed(node: Node, op: ops.Conv) -> Kernel:
    x, *constants = node.operands
    weight, *bias = (evaluate(each).float().contiguous() for each in constants)
    window = op.padding, op.stride, op.dilation, op.groups
    convolve = packed_convolution(weight, bias[0] if bias else None, x.shape, window)
    return lambda operands: (convolve(operands[0].float()),)


def _bind_linear(node: Node, resources: Resources) -> Kernel:
    weight, device = WeightRows(node.operands[1]), resources.device
    bias = [evaluate(each).to(device, torch.float32) for each in node.operands[2:]]

    def run(operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x = operands[0].to(device, torch.float32)

        def outputs(rows: slice) -> Tensor:
            return linear(x, weight.read(rows).to(device), *(each[rows] for each in bias)).cpu()

        parts = list(resources.map(outputs, weight.blocks))
        return (parts[0] if len(parts) == 1 else torch.cat(parts, -1),)

    return run
