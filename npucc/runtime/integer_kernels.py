"""The matrix ops as the NPU runs them: integer products, summed exactly, then rescaled."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.runtime.accumulate import accumulate
from npucc.runtime.kernels import run_kernel
from npucc.runtime.kernels.attention import attend
from npucc.runtime.kernels.matrix import expert_rows, recur
from npucc.runtime.quantized import Quantized, quantize
from npucc_ir import ops


def _rescaled(sums: Tensor, x: Quantized, weight: Quantized, bias: Quantized | None) -> Tensor:
    """Output channels are the last axis of `sums`."""
    scale = weight.scale.reshape(-1) if isinstance(weight.scale, Tensor) else weight.scale
    real = sums.float().mul_(scale * x.encoding.scale)
    return real if bias is None else real.add_(bias.real())


def _linear_sums(rows: Quantized, weight: Quantized) -> Tensor:
    if weight.channel_scales is None:  # an activation in the weight's place
        return rows.centred() @ weight.centred().T
    sums = accumulate(rows.codes, weight.codes)
    return sums.sub_(weight.codes.sum(1, dtype=torch.int32), alpha=rows.encoding.zero_point)


def linear(x: Quantized, weight: Quantized, bias: Quantized | None = None) -> Tensor:
    *leading, width = x.codes.shape
    rows = x._replace(codes=x.codes.reshape(math.prod(leading), width))
    return _rescaled(_linear_sums(rows, weight), x, weight, bias).reshape(
        *leading, len(weight.codes)
    )


def convolution(
    op: ops.Convolution, x: Quantized, weight: Quantized, bias: Quantized | None = None
) -> Tensor:
    if isinstance(op, ops.ConvTranspose) or op.groups > 1:
        sums = run_kernel(op, [x.centred(), weight.centred()])[0].movedim(1, -1)
        return _rescaled(sums, x, weight, bias).movedim(-1, 1)
    # As rows of a matrix, channels last. Padding is the code of zero.
    amounts = [amount for amount in reversed(op.padding) for _ in range(2)]
    windows = F.pad(x.codes, amounts, value=x.encoding.zero_point) if any(amounts) else x.codes
    axes = zip(weight.codes.shape[2:], op.stride, op.dilation, strict=True)
    for axis, (kernel, stride, dilation) in enumerate(axes, 2):
        windows = windows.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    rows = x._replace(codes=windows.movedim(1, -1).flatten(1 + len(op.stride)))
    filters = weight._replace(codes=weight.codes.movedim(1, -1).flatten(1))
    return linear(rows, filters, bias).movedim(-1, 1)


def matmul(a: Quantized, b: Quantized) -> Tensor:
    return _rescaled(a.centred() @ b.centred(), a, b, None)


def attention(
    op: ops.Attention, bits: int, q: Quantized, k: Quantized, v: Quantized, mask: Any = None
) -> Tensor:
    levels = (1 << bits) - 1  # the softmax's result is an unsigned integer tensor
    mask = mask.real() if isinstance(mask, Quantized) else mask
    scale = op.scale * q.encoding.scale * k.encoding.scale
    sums = attend(
        op, q.centred(), k.centred(), v.centred(), mask, scale, lambda p: (p * levels).round_()
    )
    return sums.float().mul_(v.encoding.scale / levels)


def recurrent(
    op: ops.Recurrent, hidden: Encoding, x: Quantized, *operands: Quantized
) -> Sequence[Tensor]:
    input_weight, hidden_weight, input_bias, hidden_bias, *states = operands
    steps = iter([states[0]])  # the first state keeps its own encoding, whose range may be wider

    def project(h: Tensor) -> Tensor:
        return linear(next(steps, None) or quantize(h, hidden), hidden_weight, hidden_bias)

    return recur(op, linear(x, input_weight, input_bias), project, [s.real() for s in states])


def moe_linear(x: Quantized, weights: Quantized, ends: Tensor) -> Tensor:
    result = torch.zeros(len(x.codes), weights.codes.shape[1])
    for expert, rows in expert_rows(ends):
        scales = None if weights.channel_scales is None else weights.channel_scales[expert]
        weight = Quantized(weights.codes[expert], weights.encoding, scales)
        result[rows] = linear(x._replace(codes=x.codes[rows]), weight)
    return result


def run_matrix_op(op: ops.Op, operands: Sequence[Any], result: Encoding) -> Sequence[Tensor]:
    """The results as real numbers, which the NPU then encodes."""
    kernel: Callable[..., Tensor]
    match op:
        case ops.Recurrent():
            return recurrent(op, result, *operands)
        case ops.Attention():
            return (attention(op, result.bits, *operands),)
        case ops.Convolution():
            return (convolution(op, *operands),)
        case ops.Linear():
            kernel = linear
        case ops.Matmul():
            kernel = matmul
        case ops.MoeLinear():
            kernel = moe_linear
        case _:
            raise NotImplementedError(f"{op.kind} has no integer kernel")
    return (kernel(*operands),)
