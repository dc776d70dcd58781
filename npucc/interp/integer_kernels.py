"""The matrix ops as the NPU runs them: integer products, summed exactly, then rescaled."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.interp.int_gemm import Accumulator
from npucc.interp.integer_weight import IntegerWeight, row_blocks
from npucc.interp.kernels import run_kernel
from npucc.interp.kernels.attention import attend, over_cache
from npucc.interp.kernels.matrix import expert_rows, recur
from npucc.interp.quantized import Quantized, number, quantize
from npucc_ir import ops
from npucc_ir.types import Shape

# A large layer goes in tiles, so that its digits' sums stay small.
_WEIGHTS_AT_ONCE = 1 << 23
_SUMS_AT_ONCE = 1 << 20


INTEGER_KERNELS = ops.OpTable[Tensor]()


class LoadedWeight:
    """A weight on the NPU. It is laid out for a kernel when that kernel first needs it."""

    def __init__(self, weight: IntegerWeight, shape: Shape) -> None:
        self.weight = weight
        self.shape = shape
        # Caching its own methods would make cycles, which keep a large weight until collected.
        self.filters = cache(partial(_filters, weight, shape))
        self.expert = cache(partial(_expert, weight, shape))
        self.scales_times = cache(weight.scales.mul)

    @cached_property
    def tiles(self) -> list[tuple[slice, Accumulator]]:
        return [
            (rows, Accumulator(self.weight.take(rows).integers()))
            for rows in row_blocks(len(self.weight.codes), self.weight.columns, _WEIGHTS_AT_ONCE)
        ]

    def sums(self, codes: Tensor, zero_point: int) -> Tensor:
        return linear_sums(codes, zero_point, self)

    def centred(self) -> Tensor:
        return self.weight.integers().double().reshape(self.shape)


def _filters(weight: IntegerWeight, shape: Shape, op: ops.Convolution) -> Accumulator:
    planar = (1,) * (2 - len(op.stride))
    filters = weight.integers().reshape(*shape[:2], *planar, *shape[2:])
    return Accumulator(filters, planar + op.stride, planar + op.dilation, op.groups)


def _expert(weight: IntegerWeight, shape: Shape, number: int) -> LoadedWeight:
    return LoadedWeight(weight.take(slice(number * shape[1], (number + 1) * shape[1])), shape[1:])


Weight = LoadedWeight | Quantized  # an activation may stand in a weight's place


def _rescaled(sums: Tensor, x: Quantized, weight: Weight, bias: Quantized | None = None) -> Tensor:
    """Turn sums, with output channels last, into real numbers, and add the bias."""
    real = sums.float() if x.row_scales is None else sums.float().mul_(x.row_scales)
    scale = (
        weight.scales_times(x.encoding.scale)
        if isinstance(weight, LoadedWeight)
        else number(weight.encoding.scale * x.encoding.scale)
    )
    return real.mul_(scale) if bias is None else torch.addcmul(bias.real(), real, scale, out=real)


def linear_sums(codes: Tensor, zero_point: int, weight: LoadedWeight) -> Tensor:
    """`(codes - zero_point) @ weight.T`, each sum rounded once, to float32."""
    width, columns = weight.shape
    if len(weight.tiles) == 1 and codes.numel() // columns * width <= _SUMS_AT_ONCE:
        return weight.tiles[0][1](codes, zero_point).float()
    flat = codes.reshape(-1, columns)
    sums = torch.empty(len(flat), width)
    for outputs, accumulate in weight.tiles:
        for rows in row_blocks(len(flat), outputs.stop - outputs.start, _SUMS_AT_ONCE):
            sums[rows, outputs] = accumulate(flat[rows], zero_point)
    return sums.view(*codes.shape[:-1], width)


def linear(x: Quantized, weight: Weight, bias: Quantized | None = None) -> Tensor:
    if isinstance(weight, Quantized) or not (x.codes.numel() and weight.shape[0]):
        return _rescaled(x.centred() @ weight.centred().T, x, weight, bias)
    return _rescaled(weight.sums(x.codes, x.encoding.zero_point), x, weight, bias)


def convolution_sums(op: ops.Convolution, x: Quantized, weight: Weight) -> Tensor:
    """A convolution's exact sums, with channels last."""
    is_planar = isinstance(op, ops.Conv) and len(op.stride) <= 2 and x.codes.numel()
    if isinstance(weight, Quantized) or not is_planar:
        return run_kernel(op, [x.centred(), weight.centred()])[0].movedim(1, -1)
    codes, zero_point = x.codes.movedim(1, -1), x.encoding.zero_point
    if any(op.padding):
        amounts = [amount for amount in (0, *reversed(op.padding)) for _ in range(2)]
        codes = F.pad(codes, amounts, value=zero_point)
    if len(op.stride) == 1:
        return weight.filters(op)(codes[:, None], zero_point)[:, 0]
    return weight.filters(op)(codes, zero_point)


@INTEGER_KERNELS.register(ops.Conv, ops.ConvTranspose)
def convolution(
    op: ops.Convolution, x: Quantized, weight: Weight, bias: Quantized | None = None
) -> Tensor:
    return _rescaled(convolution_sums(op, x, weight), x, weight, bias).movedim(-1, 1)


def _exact_dtype(terms: int, *factors: Quantized) -> torch.dtype:
    """A float that holds any sum of so many products."""
    is_narrow = all(each.encoding.bits == 8 for each in factors) and terms * 255**2 <= 1 << 24
    return torch.float32 if is_narrow else torch.float64


def matmul(a: Quantized, b: Quantized) -> Tensor:
    dtype = _exact_dtype(a.codes.shape[-1], a, b)
    return _rescaled(a.centred(dtype) @ b.centred(dtype), a, b)


@INTEGER_KERNELS.register(ops.Attention)
def attention(
    op: ops.Attention, q: Quantized, k: Quantized, v: Quantized, mask: Any = None
) -> Tensor:
    """Attend in integers: the softmax's codes peak at the top, and their sum divides at the end.

    Normalizing first would leave a long row only a code or two.
    """
    levels = (1 << max(each.encoding.bits for each in (q, k, v))) - 1
    dtype = _exact_dtype(max(k.codes.shape[2:]), q, k, v)
    mask = mask.real() if isinstance(mask, Quantized) else mask
    scale = op.scale * q.encoding.scale * k.encoding.scale

    def encode(scores: Tensor) -> Tensor:
        return scores.sub_(scores.amax(-1, keepdim=True)).exp_().mul_(levels).round_()

    with_ones = F.pad(v.centred(dtype), (0, 1), value=1)
    sums = attend(op, q.centred(dtype), k.centred(dtype), with_ones, mask, scale, encode).float()
    return sums[..., :-1] * (v.encoding.scale / sums[..., -1:].clamp(min=1))


@INTEGER_KERNELS.register(ops.CachedAttention)
def cached_attention(
    op: ops.CachedAttention, q: Quantized, k: Quantized, v: Quantized, *rest: Any
) -> Tensor:
    def attend_to(plain: ops.Attention, queries: Tensor, keys: Tensor, *others: Tensor) -> Tensor:
        values, *mask = others
        return attention(
            plain, q.rearranged(queries), k.rearranged(keys), v.rearranged(values), *mask
        )

    offset, *caches = rest[:3]
    # A cache that is an input, as in a saved entry point, comes in an encoding of its own.
    caches = [
        quantize(held.real(), new.encoding).codes if isinstance(held, Quantized) else held
        for held, new in zip(caches, (k, v), strict=True)
    ]
    operands = [q.codes, k.codes, v.codes, offset, *caches, *(table.real() for table in rest[3:])]
    return over_cache(op, operands, attend_to, (k.encoding.zero_point, v.encoding.zero_point))


def recurrent(
    op: ops.Recurrent, hidden: Encoding, x: Quantized, *operands: Any
) -> Sequence[Tensor]:
    input_weight, hidden_weight, input_bias, hidden_bias, *states = operands
    steps = iter([states[0]])  # the first state keeps its own encoding, whose range may be wider

    def project(h: Tensor) -> Tensor:
        return linear(next(steps, None) or quantize(h, hidden), hidden_weight, hidden_bias)

    return recur(op, linear(x, input_weight, input_bias), project, [s.real() for s in states])


def moe_linear(x: Quantized, weights: Weight, ends: Tensor) -> Tensor:
    shape = weights.codes.shape if isinstance(weights, Quantized) else weights.shape
    result = torch.zeros(len(x.codes), shape[1])
    for expert, rows in expert_rows(ends):
        own = (
            weights.rearranged(weights.codes[expert])
            if isinstance(weights, Quantized)
            else weights.expert(expert)
        )
        result[rows] = linear(x.rearranged(x.codes[rows]), own)
    return result


for _op, _kernel in {ops.Linear: linear, ops.Matmul: matmul, ops.MoeLinear: moe_linear}.items():
    INTEGER_KERNELS[_op] = lambda op, *operands, call=_kernel: call(*operands)


def run_matrix_op(op: ops.Op, operands: Sequence[Any], result: Encoding) -> Sequence[Tensor]:
    """The results as real numbers, which the NPU then encodes."""
    if isinstance(op, ops.Recurrent):
        return recurrent(op, result, *operands)
    return (INTEGER_KERNELS[type(op)](op, *operands),)
