"""Integer tensors with their encodings, as the NPU holds them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from npucc.artifact.manifest import Encoding

_CODE_DTYPES = {4: torch.int8, 8: torch.int8, 16: torch.int16, 32: torch.int32}


class Quantized(NamedTuple):
    codes: Tensor
    encoding: Encoding
    channel_scales: Tensor | None = None  # broadcasts to the codes

    @property
    def scale(self) -> Tensor | float:
        return self.encoding.scale if self.channel_scales is None else self.channel_scales

    def centred(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """The whole numbers that the scale multiplies. Sums of their products are exact in f64."""
        return self.codes.to(dtype).sub_(self.encoding.zero_point)

    def real(self) -> Tensor:
        values = self.centred(torch.float32).mul_(self.scale)
        for code, meaning in zip(
            code_range(self.encoding.bits), (self.encoding.below, self.encoding.above), strict=True
        ):
            if meaning is not None:
                values.masked_fill_(self.codes == code, meaning)
        return values


def code_range(bits: int) -> tuple[int, int]:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def sentinel_threshold(sentinel: float) -> float:
    """How far out a value must be to count as the sentinel rather than as one that saturates."""
    return max(-9e3, sentinel) if sentinel < 0 else min(1e30, sentinel)


def quantize(x: Tensor, encoding: Encoding) -> Quantized:
    lowest, highest = code_range(encoding.bits)
    wide = x.double() if encoding.bits > 16 else x.float()
    codes = (wide / encoding.scale).round_().add_(encoding.zero_point)
    codes.clamp_(lowest + (encoding.below is not None), highest - (encoding.above is not None))
    if encoding.below is not None:
        codes.masked_fill_(wide <= sentinel_threshold(encoding.below), lowest)
    if encoding.above is not None:
        codes.masked_fill_(wide >= sentinel_threshold(encoding.above), highest)
    return Quantized(codes.to(_CODE_DTYPES[encoding.bits]), encoding)


def pack_nibbles(codes: Tensor) -> Tensor:
    flat = torch.nn.functional.pad(codes.reshape(-1), (0, codes.numel() % 2))
    return (flat[0::2] & 15) | (flat[1::2] << 4)


def unpack_nibbles(packed: Tensor, shape: tuple[int, ...]) -> Tensor:
    pairs = torch.stack([(packed << 4) >> 4, packed >> 4], -1)  # shifts of int8 keep the sign
    return pairs.reshape(-1)[: torch.Size(shape).numel()].reshape(shape)
