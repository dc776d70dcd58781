"""The range of each input that an artifact can take, for the warning of saturation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from npucc.artifact.manifest import Encoding
from npucc.artifact.signature import Program
from npucc.interp.quantized import ends_of
from npucc.interp.sentinel_places import without_sentinels
from npucc.quant.observer import joined, range_of
from npucc.quant.sweep import Sample
from npucc_ir.graph import Value

_HEADROOM = 2  # for an input that the host works on first


def input_ranges(
    program: Program, samples: Sequence[Sample], encodings: Mapping[Value, Encoding]
) -> dict[str, tuple[float, float]]:
    """By name. Wide integers have none: they are ids, which no range is fitted to."""
    inputs = program.graph.inputs
    ranges = {}
    for number, value in enumerate(inputs[: len(inputs) - len(program.signature.state)]):
        is_signal = value.dtype.is_float or (value.dtype.is_integer and value.dtype.bits <= 16)
        encoding = encodings.get(value)
        if not (is_signal and value.users and value.type.elements):
            continue
        seen = (without_sentinels(each.inputs[number].get().float()) for each in samples)
        span = joined(map(range_of, seen))
        low, high = span.low, span.high
        if encoding and not encoding.per_token:
            lowest, highest = ends_of(encoding)
            ranges[value.name] = min(low, float(lowest.min())), max(high, float(highest.max()))
        elif low < high:
            ranges[value.name] = _HEADROOM * low, _HEADROOM * high
    return ranges
