"""A quantized model's own arithmetic, with its rounding."""

from __future__ import annotations

from typing import Unpack

import torch
from torch import Tensor

from npucc.frontend.onnx.operators.registry import Window, along, defines, dtype_of
from npucc.frontend.onnx.operators.spatial import conv


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    if block_size:
        repeats = min(block_size, x.shape[axis])
        return parameter.repeat_interleave(repeats, axis).narrow(axis, 0, x.shape[axis])
    return parameter.reshape(()) if parameter.numel() == 1 else along(parameter, axis, x.dim())


def _rounded(steps: Tensor, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    steps = steps.float().round()
    steps = steps if zero is None else steps + zero.float()
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@defines("QuantizeLinear", unsigned=True)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns only 8-bit floats, which are refused
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else torch.uint8 if zero is None else zero.dtype
    real = dtype_of(precision) if precision else scale.dtype
    steps = x.to(real) / _spread(scale.to(real), x, axis, block_size)
    zero = None if zero is None else _spread(zero.float(), x, axis, block_size)
    return _rounded(steps, zero, dtype)


@defines("DequantizeLinear", unsigned=True)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = x.float() if zero is None else x.float() - _spread(zero.float(), x, axis, block_size)
    real = steps * _spread(scale.float(), x, axis, block_size)
    return real.to(dtype_of(output_dtype) if output_dtype else scale.dtype)


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """Subtract the zero point in float64, which sums any such products exactly."""
    if zero is None:
        return x.double()
    return x.double() - _parameter(zero, x, axis)


def _parameter(given: Tensor, x: Tensor, axis: int) -> Tensor:
    return given.double() if given.dim() > 1 else _spread(given.double(), x, axis)


@defines("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).int()


@defines("QLinearMatMul")
def quantized_matmul(*operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    sums = matmul_integer(a, b, a_zero, b_zero)
    gain = _parameter(a_scale, a, -2) * _parameter(b_scale, b, -1) / _parameter(scale, sums, -2)
    return _rounded(sums * gain, _parameter(zero, sums, -2), zero.dtype)


@defines("ConvInteger QLinearConv")
def quantized_conv(*operands: Tensor, group: int, **window: Unpack[Window]) -> Tensor:
    def summed(x: Tensor, w: Tensor, *zeros: Tensor | None) -> Tensor:
        x_zero, w_zero = (*zeros, None, None)[:2]
        x, w = _centred(x, x_zero, 1), _centred(w, w_zero, 0)
        return conv(x, w, group=group, **window)

    if len(operands) <= 4:  # ConvInteger
        return summed(*operands).int()
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    sums = summed(x, w, x_zero, w_zero)
    sums = sums + _parameter(bias[0], sums, 1) if bias else sums
    gain = x_scale.double() * _parameter(w_scale, sums, 1) / scale.double()
    return _rounded(sums * gain, zero, zero.dtype)
