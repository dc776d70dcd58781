"""Integer tensors with their encodings, as the NPU holds them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from npucc.artifact.manifest import Encoding

CODE_DTYPES = {8: torch.int8, 16: torch.int16, 32: torch.int32}


class Quantized(NamedTuple):
    codes: Tensor
    encoding: Encoding
    row_scales: Tensor | None = None  # if the encoding is per token; the last axis has size 1

    @property
    def scale(self) -> Tensor | float:
        return self.encoding.scale if self.row_scales is None else self.row_scales

    def centred(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """The whole numbers that the scale multiplies. Sums of their products are exact in f64."""
        zero_point = self.encoding.zero_point
        return self.codes.to(dtype).sub_(zero_point) if zero_point else self.codes.to(dtype)

    def real(self) -> Tensor:
        encoding = self.encoding
        values = self.centred(torch.float32).mul_(self.scale)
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
    return max(-9e3, sentinel) if sentinel < 0 else min(1e30, sentinel)


def quantize(x: Tensor, encoding: Encoding) -> Quantized:
    lowest, highest = code_range(encoding.bits)
    wide = x.double() if encoding.bits > 16 else x.float()
    row_scales = None
    if encoding.per_token:
        row_scales = wide.abs().amax(-1, keepdim=True).div_(highest).clamp_(1e-30, 1e30)
    codes = (wide / (encoding.scale if row_scales is None else row_scales)).round_()
    if encoding.zero_point:
        codes.add_(encoding.zero_point)
    codes.clamp_(lowest + (encoding.below is not None), highest - (encoding.above is not None))
    if encoding.below is not None:
        codes.masked_fill_(wide <= sentinel_threshold(encoding.below), lowest)
    if encoding.above is not None:
        codes.masked_fill_(wide >= sentinel_threshold(encoding.above), highest)
    return Quantized(codes.to(CODE_DTYPES[encoding.bits]), encoding, row_scales)
