"""Integer tensors with their encodings, as the NPU holds them."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.core.sentinels import MASK_SENTINEL, SENTINEL
from npucc_ir.ops import FakeQuantize

CODE_DTYPES = {8: torch.int8, 16: torch.int16, 32: torch.int32}
ROW_SCALE_RANGE = (1e-30, 1e30)  # so that a row of zeros or infinities still has a scale


class Quantized(NamedTuple):
    codes: Tensor
    encoding: Encoding
    row_scales: Tensor | None = None  # if the encoding is per token; the last axis has size 1
    known: Tensor | None = None  # `real`, if it is a constant's

    def centred(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """The whole numbers that the scale multiplies. Sums of their products are exact in f64."""
        codes, zero_point = self.codes, self.encoding.zero_point
        if codes.dtype is dtype:
            return codes - number(zero_point, dtype)
        whole = codes.double() if dtype is torch.float64 else codes.float()  # faster than `to`
        return whole.sub_(number(zero_point, dtype)) if zero_point else whole

    def real(self) -> Tensor:
        if self.known is not None:
            return self.known
        encoding = self.encoding
        scale = scales_of(encoding) if self.row_scales is None else self.row_scales
        values = self.centred(torch.float32).mul_(scale)
        if encoding.below is None and encoding.above is None:
            return values
        lowest, highest = code_range(encoding.bits)
        if encoding.below is not None:
            values.masked_fill_(self.codes == lowest, encoding.below)
        if encoding.above is not None:
            values.masked_fill_(self.codes == highest, encoding.above)
        return values

    def rearranged(self, codes: Tensor) -> Quantized:
        """The same numbers in other places. With a scale for each token, rows stay whole."""
        scales = None if self.row_scales is None else self.row_scales.reshape(*codes.shape[:-1], 1)
        return Quantized(codes, self.encoding, scales)


def code_range(bits: int) -> tuple[int, int]:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def sentinel_threshold(sentinel: float) -> float:
    """How far out a value must be to count as the sentinel rather than as one that saturates."""
    return max(MASK_SENTINEL, sentinel) if sentinel < 0 else min(SENTINEL, 0.9 * sentinel)


def scales_of(encoding: Encoding) -> Tensor:
    """Its scale, or its channels' scales in a shape that broadcasts."""
    if not encoding.shifts:
        return number(encoding.scale)
    return _shifted(encoding.scale, encoding.shifts, encoding.axis)


@lru_cache(maxsize=1 << 12)
def _shifted(scale: float, shifts: tuple[int, ...], axis: int) -> Tensor:
    scales = torch.tensor([scale / 2**shift for shift in shifts], dtype=torch.float32, device="cpu")
    return scales.view(-1, *[1] * (-1 - axis))


def ends_of(encoding: Encoding) -> tuple[Tensor, Tensor]:
    """The lowest and highest numbers that it holds, sentinels aside."""
    lowest, highest = code_range(encoding.bits)
    lowest, highest = lowest + (encoding.below is not None), highest - (encoding.above is not None)
    scales = scales_of(encoding)
    return (lowest - encoding.zero_point) * scales, (highest - encoding.zero_point) * scales


@lru_cache(maxsize=1 << 16)
def number(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
    """A number as a cached tensor. PyTorch would make and convert one at every use."""
    return torch.tensor(value, dtype=dtype, device="cpu")


def rounded(x: Tensor, encoding: Encoding, is_spare: bool = False) -> Quantized:
    """Round to codes, still held as floats: storing them converts them.

    If `x` is spare they may take its memory, which the processor's cache still has.
    """
    lowest, highest = code_range(encoding.bits)
    wide = x.double() if encoding.bits > 16 else x.float()
    out = wide if is_spare and encoding.below is None and encoding.above is None else None
    row_scales = None
    if encoding.per_token:
        row_scales = wide.abs().amax(-1, keepdim=True).div_(highest).clamp_(*ROW_SCALE_RANGE)
        codes = wide / row_scales
    elif encoding.shifts:
        codes = torch.div(wide, scales_of(encoding), out=out).add_(encoding.zero_point)
    else:
        zero_point = number(encoding.zero_point, wide.dtype)
        codes = torch.add(zero_point, wide, alpha=1 / encoding.scale, out=out)
    codes.round_().clamp_(
        lowest + (encoding.below is not None), highest - (encoding.above is not None)
    )
    if encoding.below is not None:
        codes.masked_fill_(wide <= sentinel_threshold(encoding.below), lowest)
    if encoding.above is not None:
        codes.masked_fill_(wide >= sentinel_threshold(encoding.above), highest)
    return Quantized(codes, encoding, row_scales)


def quantize(x: Tensor, encoding: Encoding) -> Quantized:
    codes, _, row_scales, _ = rounded(x, encoding)
    return Quantized(codes.to(CODE_DTYPES[encoding.bits]), encoding, row_scales)


def is_encoded_by(op: FakeQuantize, encoding: Encoding) -> bool:
    """Whether storing a tensor in this encoding rounds and clips it just as `op` does."""
    ends = [end - encoding.zero_point for end in code_range(encoding.bits)]
    is_plain = encoding == Encoding(
        bits=encoding.bits, scale=op.scale, zero_point=encoding.zero_point
    )
    return is_plain and ends == [op.low - op.zero_point, op.high - op.zero_point]
