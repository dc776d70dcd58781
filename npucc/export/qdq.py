"""npucc's encodings and integer weights as QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

import numpy as np

from npucc.artifact.manifest import Encoding
from npucc.export.writer import Writer
from npucc.interp.integer_weight import IntegerWeight, unpack
from npucc.interp.quantized import (
    ROW_SCALE_RANGE,
    Quantized,
    code_range,
    scales_of,
    sentinel_threshold,
)
from npucc_ir.types import Shape


def _parameters(w: Writer, encoding: Encoding) -> tuple[str, str]:
    return w.constant(encoding.scale), w.array(np.array(encoding.zero_point, f"int{encoding.bits}"))


def rounded(w: Writer, x: str, encoding: Encoding) -> str:
    lowest, highest = code_range(encoding.bits)
    if encoding.per_token:  # QuantizeLinear has no scale for each row of any rank
        peak = w("Div", w.reduce("ReduceMax", w("Abs", x), -1), w.constant(highest))
        scale = w("Clip", peak, *map(w.constant, ROW_SCALE_RANGE))
        codes = w("Clip", w("Round", w("Div", x, scale)), w.constant(lowest), w.constant(highest))
        return w("Mul", codes, scale)
    if encoding.shifts:  # powers of two, so both products are exact
        factors = (scales_of(encoding) / encoding.scale).numpy()
        one_scale = encoding.model_copy(update={"shifts": ()})
        return w(
            "Mul", rounded(w, w("Mul", x, w.constant(1 / factors)), one_scale), w.constant(factors)
        )
    sentinels = {"LessOrEqual": encoding.below, "GreaterOrEqual": encoding.above}
    y, parameters = x, _parameters(w, encoding)
    if set(sentinels.values()) != {None}:
        ends = lowest + (encoding.below is not None), highest - (encoding.above is not None)
        y = w(
            "Clip", x, *(w.constant((end - encoding.zero_point) * encoding.scale) for end in ends)
        )
    y = w("DequantizeLinear", w("QuantizeLinear", y, *parameters), *parameters)
    for relation, sentinel in sentinels.items():
        if sentinel is not None:
            is_sentinel = w(relation, x, w.constant(sentinel_threshold(sentinel)))
            y = w("Where", is_sentinel, w.constant(sentinel), y)
    return y


def table(w: Writer, held: Quantized) -> str:
    """Write a bias, or any other constant that is no weight."""
    encoding = held.encoding
    if encoding.below is not None or encoding.above is not None:
        return w.array(held.real().numpy())
    return w("DequantizeLinear", w.array(held.codes.numpy()), *_parameters(w, encoding))


def weight(w: Writer, held: IntegerWeight, shape: Shape, transposed: bool) -> str:
    """Write a weight's integers and their DequantizeLinear. Only a matrix may be `transposed`."""

    def stored(matrix: np.ndarray, as_int4: bool = False) -> str:
        return w.array(matrix.T if transposed else matrix, as_int4=as_int4)

    scales, is_int4 = held.scales.float().numpy(), held.bits == 4
    if held.steps is not None and held.groups is None and len(shape) == 2:
        codes = stored(unpack(held.codes, held.bits, held.columns).numpy(), is_int4)
        operands = [codes, stored(held.steps.numpy().astype(np.float32) * scales[:, None])]
        if held.zeros is not None:
            zeros = unpack(held.zeros, held.bits, held.steps.shape[1])
            operands.append(stored(zeros.numpy(), is_int4))
        axis = int(not transposed)
        return w("DequantizeLinear", *operands, axis=axis, block_size=held.group_size)
    whole = held.integers().numpy()
    has_own_rows = shape[0] == len(whole)  # a stack of experts has a row for each of theirs
    codes = stored(whole.reshape(shape) if has_own_rows else whole, is_int4 and held.steps is None)
    real = w("DequantizeLinear", codes, w.array(scales), axis=int(transposed))
    return real if has_own_rows else w.reshape(real, shape)
