"""Quantizes weights, biases and the other constants that the NPU holds."""

from __future__ import annotations

import torch
from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.quant.observer import MinMaxObserver
from npucc.runtime.quantized import Quantized, code_range, quantize

_TABLE_BITS = 16
_BIAS_BITS = 32
_ELEMENTS_AT_ONCE = 1 << 24  # bounds the float32 copy of a large weight


def quantize_weight(weight: Tensor, channel_axis: int, bits: int) -> Quantized:
    """Symmetric, with a scale for each output channel."""
    channels = weight.shape[: channel_axis + 1]
    rows = weight.reshape(channels.numel(), weight.shape[channel_axis + 1 :].numel())
    codes, scales = torch.zeros(rows.shape, dtype=torch.int8), torch.ones(len(rows), 1)
    highest = code_range(bits)[1]
    step = max(1, _ELEMENTS_AT_ONCE // max(1, rows.shape[1]))
    for start in range(0, len(rows) if rows.numel() else 0, step):
        part = slice(start, start + step)
        real = rows[part].float()
        scales[part] = (real.abs().amax(1, keepdim=True) / highest).clamp_(min=1e-20)
        codes[part] = (real / scales[part]).round_()
    by_channel = scales.reshape(*channels, *[1] * (weight.dim() - len(channels)))
    return Quantized(codes.reshape(weight.shape), Encoding(bits=bits, scale=1), by_channel)


def quantize_bias(bias: Tensor) -> Quantized:
    """On a scale of its own: in a dead channel, the accumulator's is too fine to hold it."""
    peak = bias.abs().max().item() if bias.numel() else 0
    return quantize(bias, Encoding(bits=_BIAS_BITS, scale=max(peak, 1e-20) / (1 << _BIAS_BITS - 2)))


def quantize_table(table: Tensor, carries_mask: bool) -> Quantized:
    """Any other constant: a norm's gain, a position table, a mask."""
    observer = MinMaxObserver(carries_mask)
    observer.observe(table)
    return quantize(table, observer.encoding(_TABLE_BITS))
