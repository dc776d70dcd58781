"""Exact sums of products of integer activations and 8-bit weights, by the fastest exact means."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

# 128 * 128 * 1024 = 2**24, up to which float32 holds every whole number.
_FLOAT32_TERMS = 1024
# 128 * 128 * 2**17 = 2**31.
_INT32_TERMS = (1 << 17) - 1


@cache
def has_fast_int8() -> bool:
    """Without VNNI, `torch._int_mm` is a plain loop, 20 times slower than float32. Some int8
    instructions saturate at 16 bits, so it is also tried on the worst case."""
    if not (
        torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_vnni")
    ):
        return False
    extremes = (
        torch.tensor([127, -128], dtype=torch.int8).repeat_interleave(16)[:, None].repeat(1, 256)
    )
    return torch.equal(
        torch._int_mm(extremes, extremes.T).long(), extremes.long() @ extremes.long().T
    )


def accumulate(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` for int8 or int16 rows and int8 weights: whole numbers, in float64."""
    if has_fast_int8() and 0 < weight.shape[1] <= _INT32_TERMS and rows.numel():
        return _in_int8(rows, weight)
    if rows.dtype is torch.int16:
        return rows.double() @ weight.double().T
    total = torch.zeros(len(rows), len(weight), dtype=torch.float64)
    for start in range(0, weight.shape[1], _FLOAT32_TERMS):
        terms = slice(start, start + _FLOAT32_TERMS)
        total += rows[:, terms].float() @ weight[:, terms].float().T
    return total


def _in_int8(rows: Tensor, weight: Tensor) -> Tensor:
    rows, weight = rows.contiguous(), weight.contiguous()
    if rows.dtype is torch.int8:
        return torch._int_mm(rows, weight.T).double()
    # A 16-bit code is 256 * high + low + 128, with two signed bytes. The row of ones sums weights.
    high, low = rows >> 8, (rows & 255) - 128
    stacked = torch.cat([high, low, rows.new_ones(1, rows.shape[1])]).to(torch.int8)
    sums = torch._int_mm(stacked, weight.T).double()
    return sums[len(rows) : -1].add_(sums[: len(rows)], alpha=256).add_(sums[-1], alpha=128)
