"""Quantizes the constants other than weights that the NPU holds."""

from __future__ import annotations

from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.interp.quantized import Quantized, quantize
from npucc.quant.observer import joined, range_of
from npucc_targets.cost import BIAS_BITS, TABLE_BITS


def quantize_bias(bias: Tensor) -> Quantized:
    """On a scale of its own: in a dead channel, the accumulator's is too fine to hold it."""
    peak = bias.abs().max().item() if bias.numel() else 0
    return quantize(bias, Encoding(bits=BIAS_BITS, scale=max(peak, 1e-20) / (1 << BIAS_BITS - 2)))


def quantize_table(table: Tensor, carries_mask: bool) -> Quantized:
    """Any other constant: a norm's gain, a position table, a mask."""
    span = joined([range_of(table, carries_mask)], carries_mask)
    return quantize(table, span.encoding(TABLE_BITS))
