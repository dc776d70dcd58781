"""Folds hand-written attention into one op, shares key heads, and merges loops over windows."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch

from npucc.fold.driver import Declined, Replacement, Rewriter, rule
from npucc.fold.elements import Rearrangement, transposition
from npucc.fold.masks import ABSORBING, MASKING
from npucc.fold.match import affine_step, before_float_casts, either_order, made_by, scalar
from npucc.runtime.torch_types import TORCH_DTYPES
from npucc_ir import ops
from npucc_ir.attention_builder import build_attention
from npucc_ir.builder import literal
from npucc_ir.graph import Value
from npucc_ir.types import DType, Shape

_MAX_STEPS = 16


@dataclass
class _MaskStep:
    """`scores + term * factor`, or `fill` wherever `term` is not `keeps_where`."""

    term: Value
    shape: Shape  # of the scores at that step
    factor: float = 1
    fill: float | None = None
    keeps_where: bool = True


@dataclass
class _Scores:
    """What lies between `q @ k.T` and the softmax, gathered backwards from the softmax."""

    value: Value
    scale: float = 1
    softcap: float | None = None
    masks: list[_MaskStep] = field(default_factory=list)

    def step_back(self) -> bool:
        value = self.value
        if (earlier := _before_cast_or_regrouping(value)) is not value:
            self.value = earlier
        elif (step := affine_step(value)) and not step.offset and step.factor > 0:
            self.value, self.scale = step.core, self.scale * step.factor
        elif self.softcap is not None:
            return False  # a mask under the cap would be capped too
        elif capped := made_by(value, ops.Tanh):
            self.value, self.softcap = capped.x, self.scale
        elif (shifted := made_by(value, ops.Sub)) and _is_row_max(*shifted.operands):
            self.value = shifted.x
        elif (total := made_by(value, ops.Add)) and (pair := _scores_first(*total.operands)):
            self.value = pair[0]
            self.masks.append(_MaskStep(pair[1], value.shape, self.scale))
        elif choice := made_by(value, ops.Where):
            condition, if_true, if_false = choice.operands
            keeps_where = scalar(if_true) is None
            self.value, fill = (
                (if_true, scalar(if_false)) if keeps_where else (if_false, scalar(if_true))
            )
            if fill is None or fill * self.scale > MASKING or self.value.type != value.type:
                return False
            self.masks.append(_MaskStep(condition, value.shape, 1, fill * self.scale, keeps_where))
        else:
            return False
        return True


def _before_cast_or_regrouping(value: Value) -> Value:
    regrouped = made_by(value, ops.Reshape)
    if regrouped and regrouped.x.shape[-2:] == value.shape[-2:]:
        return regrouped.x
    return before_float_casts(value)


def _is_row_max(x: Value, subtracted: Value) -> bool:
    peak = made_by(subtracted, ops.ReduceMax)
    return peak is not None and peak.x is x and peak.op.axes == (x.rank - 1,)


def _scores_first(*terms: Value) -> tuple[Value, Value] | None:
    """Of two terms, the scores are the one that leads to a matrix product."""
    for scores, other in either_order(*terms):
        is_whole = np.broadcast_shapes(scores.shape, other.shape) == scores.shape
        if is_whole and _leads_to_product(scores, _MAX_STEPS // 2):
            return scores, other
    return None


def _leads_to_product(value: Value, steps: int) -> bool:
    node = value.producer
    if node is None or not steps:
        return False
    earlier = (x for x in node.operands if x.dtype.is_float and x.shape[-2:] == value.shape[-2:])
    return isinstance(node.op, ops.Matmul) or any(_leads_to_product(x, steps - 1) for x in earlier)


def _trace_scores(value: Value) -> _Scores | None:
    scores = _Scores(value)
    for _ in range(_MAX_STEPS):
        if scores.value.is_constant:
            return None
        if made_by(scores.value, ops.Matmul):
            return scores
        if not scores.step_back():
            return None
    return None


def _regrouped(b: Rewriter, x: Value, batch: Shape, wanted: Shape) -> Value:
    """`x`, which broadcasts over `batch`, for the same matrices grouped as `wanted`."""
    x = b.with_rank(x, max(x.rank, 2))
    if batch == wanted:
        return x
    if math.prod(x.shape[:-2]) == 1:
        return b.reshape(x, x.shape[-2:])
    return b.reshape(b.expand(x, batch + x.shape[-2:]), wanted + x.shape[-2:])


def _additive_mask(b: Rewriter, steps: list[_MaskStep], batch: Shape, dtype: DType) -> Value | None:
    """One term to add to the scores, with the effect of all `steps`."""
    mask = None
    lowest = torch.finfo(TORCH_DTYPES[dtype]).min
    for step in reversed(steps):
        term = _regrouped(b, step.term, step.shape[:-2], batch)
        if step.fill is None:
            term = b.cast(term, dtype)
            term = term if step.factor == 1 else b.with_scalar(ops.Mul(), term, step.factor)
            mask = b(ops.Add(), mask, term) if mask else term
            continue
        if step.fill > ABSORBING and any(s.fill != step.fill for s in steps[: steps.index(step)]):
            raise Declined(f"another mask follows one that fills in only {step.fill:g}")
        # Adding the lowest float has the effect of overwriting: no score survives the rounding.
        fill = literal(step.fill if step.fill <= ABSORBING else lowest, dtype)
        kept = mask or literal(0, dtype)
        mask = b(ops.Where(), term, *((kept, fill) if step.keeps_where else (fill, kept)))
    return mask


@rule(ops.Matmul)
def attention(b: Rewriter, op: ops.Matmul, weights: Value, v: Value) -> Replacement:
    chain = [weights]
    while (earlier := _before_cast_or_regrouping(chain[-1])) is not chain[-1]:
        chain.append(earlier)
    softmax = made_by(chain[-1], ops.Softmax)
    if not softmax or softmax.op.axis != softmax.x.rank - 1 or not weights.type.elements:
        return None
    if not all(link.has_one_user for link in chain):
        raise Declined("the attention weights are used elsewhere too")
    scores = _trace_scores(softmax.x)
    if scores is None or scores.value.producer is None:
        raise Declined("the softmax is not over a scaled and masked matrix product")
    result = b.root.result
    if result.shape[:-2] != weights.shape[:-2]:
        raise Declined("the values have more batch axes than the scores")
    q, k_transposed = scores.value.producer.operands
    stages = [scores.value.shape, *(step.shape for step in scores.masks), weights.shape]
    batch = max(stages, key=len)[:-2]
    dtype = max(q.dtype, v.dtype, key=lambda each: each.bits)
    q, k = (_regrouped(b, x, stages[0][:-2], batch) for x in (q, b.swap_axes(k_transposed, -1, -2)))
    q, k, v = (b.cast(x, dtype) for x in (q, k, _regrouped(b, v, weights.shape[:-2], batch)))
    mask = _additive_mask(b, scores.masks, batch, dtype if dtype is DType.F64 else DType.F32)
    everything = (ops.Range(0, q.shape[-2], 0, k.shape[-2]),)
    fused = ops.Attention(scores.scale, everything, "nan", scores.softcap)
    attended = build_attention(b, fused, q, k, v, mask, batch + result.shape[-2:])
    return b.cast(b.reshape(attended, result.shape), result.dtype)


def _unrepeated_heads(b: Rewriter, repeated: Value) -> Value | None:
    """The tensor whose heads `repeated` holds several times in a row each."""
    moves = Rearrangement([repeated])
    sources = [m for m in reversed(moves.members) if 0 < m.type.elements < repeated.type.elements]

    def find() -> tuple[int, Shape, int] | None:
        numbers = moves.trace()
        for index, source in enumerate(sources):
            times, rest = divmod(repeated.type.elements, source.type.elements)
            if rest or repeated.shape[1] % times:
                continue
            once = numbers[repeated][:, ::times]
            is_repeated = torch.equal(once.repeat_interleave(times, 1), numbers[repeated])
            if is_repeated and (order := transposition(numbers[source], once)) is not None:
                return index, order, times
        return None

    found = sources and moves.is_traceable and b.remembered(("heads", moves.key), find)
    if not found:
        return None
    index, order, times = found
    shape = repeated.type.with_axis(1, repeated.shape[1] // times).shape
    return b.reshape(b.transpose(sources[index], order), shape)


@rule(ops.Attention)
def grouped_attention(
    b: Rewriter, op: ops.Attention, q: Value, k: Value, v: Value, *mask: Value
) -> Replacement:
    """`repeat_kv` needs no copy."""
    keys = _unrepeated_heads(b, k)
    values = keys and _unrepeated_heads(b, v)
    return (
        b(op, q, keys, values, *mask)
        if keys and values and keys.shape[1] == values.shape[1]
        else None
    )


def _packed(b: Rewriter, pieces: list[Value]) -> tuple[Value, list[int]]:
    """One tensor that holds all `pieces` along the token axis, and where each starts in it."""
    cuts = [made_by(piece, ops.Slice) for piece in pieces]
    cuts = [cut if cut and (cut.op.axis, cut.op.step) == (2, 1) else None for cut in cuts]
    wholes = [cut.x if cut else piece for cut, piece in zip(cuts, pieces, strict=True)]
    if len(set(wholes)) == 1:
        return wholes[0], [cut.op.start if cut else 0 for cut in cuts]
    return _laid_end_to_end(b, pieces)


def _laid_end_to_end(b: Rewriter, pieces: list[Value]) -> tuple[Value, list[int]]:
    return b.concat(pieces, 2), list(accumulate((piece.shape[2] for piece in pieces), initial=0))[
        :-1
    ]


@rule(ops.Concat)
def attention_loop(b: Rewriter, op: ops.Concat, *parts: Value) -> Replacement:
    """Attention over each window or image in turn is one op with a range for each."""
    results = []
    for part in parts:
        while part.has_one_user and (move := made_by(part, ops.Transpose, ops.Reshape)):
            part = move.x
        results.append(part)
    calls = [
        call for each in results if each.has_one_user and (call := made_by(each, ops.Attention))
    ]
    if len(calls) != len(parts) or len(set(results)) != len(parts):
        return None
    settings = {dataclasses.replace(call.op, ranges=()) for call in calls}
    sizes = {tuple(x.type.with_axis(2, 0) for x in call.operands) for call in calls}
    if len(settings) != 1 or len(sizes) != 1 or len(calls[0].operands) != 3:
        raise Declined("the attentions differ in heads or scale, or have masks")
    if calls[0].op.blind == "mean":
        raise Declined("a query that sees no key would average over other windows")
    moves = Rearrangement([b.root.result], stop_at=results)

    def find_order() -> Shape | None:
        numbers = moves.trace()
        return transposition(
            torch.cat([numbers[each] for each in results], 2), numbers[b.root.result]
        )

    is_whole = moves.leaves == results and moves.is_traceable
    if not is_whole or (order := b.remembered(("loop", moves.key), find_order)) is None:
        return None
    queries, keys, values = ([call.operands[index] for call in calls] for index in range(3))
    (q, rows), (k, columns), (v, value_columns) = (
        _laid_end_to_end(b, queries),
        _packed(b, keys),
        _packed(b, values),
    )
    if columns != value_columns or k.shape[2] != v.shape[2]:
        (k, columns), (v, _) = _laid_end_to_end(b, keys), _laid_end_to_end(b, values)
    placed = zip(calls, rows, columns, strict=True)
    ranges = tuple(
        each.shifted(row, column) for call, row, column in placed for each in call.op.ranges
    )
    assert results[0].producer is not None
    b.origin = results[0].producer.origin
    merged = b(dataclasses.replace(calls[0].op, ranges=ranges), q, k, v)
    return b.reshape(b.transpose(merged, order), b.root.result.shape)
