"""Builds the rank-4 attention op from operands of any rank that broadcast."""

from __future__ import annotations

import math

from npucc_ir import ops
from npucc_ir.builder import Builder
from npucc_ir.graph import Value
from npucc_ir.types import Shape


def causal_ranges(queries: int, keys: int) -> tuple[ops.Range, ...]:
    """The ranges of SDPA's causal mask: query i sees keys up to i, and any later query all."""
    side = min(queries, keys)
    triangle = ops.Range(0, side, 0, side, causal=side > 1)
    return (triangle,) if queries == side else (triangle, ops.Range(side, queries, 0, keys))


def build_attention(
    b: Builder, op: ops.Attention, q: Value, k: Value, v: Value, mask: Value | None, shape: Shape
) -> Value:
    """Build attention with a result of `shape`, whose third-last axis is the heads."""
    rank = max(len(shape), 4)
    *batch, heads = ((1,) * 4 + shape)[-rank:-2]

    def canonical(x: Value, own_heads: int) -> Value:
        x = b.with_rank(x, rank)
        return b.flatten(b.expand(x, (*batch, own_heads, *x.shape[-2:])), 0, rank - 3)

    key_heads = max(x.shape[-3] if x.rank > 2 else 1 for x in (k, v))
    operands = [canonical(q, heads), canonical(k, key_heads), canonical(v, key_heads)]
    if mask is not None:
        mask = b.with_rank(mask, rank)
        is_shared = math.prod(mask.shape[:-3]) == 1
        operands.append(
            b.flatten(mask, 0, rank - 3) if is_shared else canonical(mask, mask.shape[-3])
        )
    return b.reshape(b(op, *operands), shape)
