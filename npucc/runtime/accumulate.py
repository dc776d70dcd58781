"""Exact sums of products of activation codes and one integer weight, by the fastest exact means.

oneDNN multiplies unsigned bytes by signed bytes. Codes are cut into digits that it can't get
wrong, all digits go through one call, and their sums are put together again.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

Geometry = tuple[list[int], list[int], list[int], int]  # stride, padding, dilation and groups

_FLOAT32_WHOLE = 1 << 24  # oneDNN returns float32, which holds every whole number up to this


class Accumulator:
    """A 2-D convolution without padding. A matrix product is one with a 1 x 1 kernel."""

    def __init__(
        self,
        weight: Tensor,
        stride: Sequence[int] = (1, 1),
        dilation: Sequence[int] = (1, 1),
        groups: int = 1,
    ) -> None:
        self._geometry = (list(stride), [0, 0], list(dilation), groups)
        self._upper: Accumulator | None = None
        if weight.dtype is not torch.int8:  # a wider weight goes byte by byte
            upper = (weight.int() + 128) >> 8
            weight = (weight - (upper << 8)).to(torch.int8)
            if upper.any():
                fits = upper.abs().max() < 128
                self._upper = Accumulator(
                    upper.to(torch.int8) if fits else upper, stride, dilation, groups
                )
        rows = weight.flatten(1)
        totals = rows.sum(1, dtype=torch.int32)
        self._totals = {torch.float32: totals.float(), torch.float64: totals.double()}
        positive = rows.clamp(min=0).sum(1, dtype=torch.int32)
        reach = int(torch.maximum(positive, positive - totals).max()) if rows.numel() else 0
        exact_bits = (_FLOAT32_WHOLE // max(reach, 1) + 1).bit_length() - 1
        self._fits_float32 = exact_bits >= 8
        self._digit_bits = min(exact_bits, safe_digit_bits()) if rows.numel() else 0
        self._weight = weight
        self._unit = (torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.int64))

    def __call__(self, codes: Tensor, zero_point: int) -> Tensor:
        """Sums of `(codes - zero_point) * weight`, channels last, in a float that holds them."""
        if self._digit_bits:
            sums = self._in_digits(codes, zero_point)
        else:
            centred = codes.double().sub_(zero_point).movedim(-1, 1)
            sums = torch.conv2d(centred, self._weight.double(), None, *self._geometry).movedim(
                1, -1
            )
        if self._upper is None:
            return sums
        return sums.double().add_(self._upper(codes, zero_point), alpha=256)

    def _in_digits(self, codes: Tensor, zero_point: int) -> Tensor:
        bits = 8 * codes.element_size()
        shifts, places = _places(bits, self._digit_bits)
        lift = 1 << bits - 1
        unsigned = codes.view(torch.uint8) ^ lift if bits == 8 else codes.int().add_(lift)
        if len(shifts) > 1:
            unsigned = (unsigned >> shifts).bitwise_and_((1 << self._digit_bits) - 1).flatten(0, 1)
        digits = unsigned.to(torch.uint8).contiguous().movedim(-1, 1)
        if not self._weight.is_mkldnn:
            self._weight = _packed(self._weight, self._geometry, digits)
        sums = _convolve(digits, self._weight, self._unit, self._geometry).movedim(1, -1)
        planes = sums.unflatten(0, (len(places), -1))
        total: Tensor = planes[0] if bits == 8 and self._fits_float32 else planes[0].double()
        for index in range(1, len(places)):
            total.add_(planes[index], alpha=places[index])
        offset = zero_point + lift
        return total.sub_(self._totals[total.dtype], alpha=offset) if offset else total


@cache
def _places(bits: int, digit_bits: int) -> tuple[Tensor, list[int]]:
    shifts = range(0, bits, digit_bits)
    dtype = torch.uint8 if bits == 8 else torch.int32
    return torch.tensor(shifts, dtype=dtype).view(-1, 1, 1, 1, 1), [1 << s for s in shifts]


def _packed(weight: Tensor, geometry: Geometry, digits: Tensor) -> Tensor:
    scales = torch.ones(len(weight))
    packed: Tensor = torch.ops.onednn.qconv_prepack(
        weight.contiguous(), scales, 1.0, 0, *geometry, list(digits.shape)
    )
    return packed


def _convolve(digits: Tensor, packed: Tensor, unit: Sequence[Tensor], geometry: Geometry) -> Tensor:
    sums: Tensor = torch.ops.onednn.qconv_pointwise.default(
        digits, 1.0, 0, packed, *unit, None, *geometry, 1.0, 0, torch.float32, "none", [], ""
    )
    return sums


@cache
def safe_digit_bits() -> int:
    """Without VNNI, pairs of products saturate at 16 bits, which 7-bit digits can't reach.

    Tried on the worst case. 0 means that this build has no usable kernel, and float64 is used.
    """
    for bits in (8, 7):
        try:
            if all(_is_exact(bits, side, groups) for side, groups in ((1, 1), (3, 1), (3, 32))):
                return bits
        except (AttributeError, RuntimeError):
            break
    return 0


def _is_exact(bits: int, side: int, groups: int) -> bool:
    extremes = torch.tensor([127, -128], dtype=torch.int8).repeat(16)
    weight = extremes.view(32, 1, 1, 1).repeat(1, 32 // groups, side, side)
    digits = torch.full((1, 6, 6, 32), (1 << bits) - 1, dtype=torch.uint8).movedim(-1, 1)
    geometry = ([1, 1], [0, 0], [1, 1], groups)
    unit = (torch.ones(32), torch.zeros(32, dtype=torch.int64))
    sums = _convolve(digits, _packed(weight, geometry, digits), unit, geometry)
    return torch.equal(sums.double(), torch.conv2d(digits.double(), weight.double(), groups=groups))
