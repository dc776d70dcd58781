"""Attention with its range plan, and rotary position embedding."""

from __future__ import annotations

from typing import NamedTuple

from npucc_ir.ops.base import Op, Types, broadcast_shape, require, require_same_dtype
from npucc_ir.ops.matrix import MatrixOp
from npucc_ir.types import DType, TensorType


class Range(NamedTuple):
    """Queries [query_start, query_stop) see keys [key_start, key_stop).

    If `causal`, only the last query sees up to `key_stop`, and each earlier one a key less.
    If `sliding`, only the first query sees from `key_start`, and each later one a key less.
    """

    query_start: int
    query_stop: int
    key_start: int
    key_stop: int
    causal: bool = False
    sliding: bool = False

    @property
    def area(self) -> int:
        """The number of visible pairs."""
        rows = self.query_stop - self.query_start
        corners = (self.causal + self.sliding) * rows * (rows - 1) // 2
        return rows * (self.key_stop - self.key_start) - corners

    def shifted(self, queries: int, keys: int) -> Range:
        q0, q1, k0, k1, causal, sliding = self
        return Range(q0 + queries, q1 + queries, k0 + keys, k1 + keys, causal, sliding)


class Attention(MatrixOp):
    """`softmax(scale * q @ k.T + mask) @ v` over the pairs that `ranges` make visible.

    q is [batch, heads, queries, width]; k and v may have fewer heads, each shared by a run of
    query heads. The optional mask broadcasts to the scores and is boolean (true is visible) or
    additive. With one row it is key padding; with more it is a dense mask.
    """

    scale: float
    ranges: tuple[Range, ...]
    # A query that sees no key gives "zeros" (as SDPA does), "nan" (a softmax over -inf) or the
    # "mean" of all values (a softmax over the float minimum).
    blind: str = "zeros"
    softcap: float | None = None
    arity = range(3, 5)

    def infer(self, operands: Types) -> TensorType:
        q, k, v, *masks = operands
        require_same_dtype([q, k, v])
        require(all(t.rank == 4 for t in operands), "operands must have rank 4")
        require(k.shape[:3] == v.shape[:3], "keys and values must pair up")
        require(q.shape[0::3] == k.shape[0::3], "queries and keys must share batch and width")
        require(k.shape[1] and q.shape[1] % k.shape[1] == 0, "key heads must divide query heads")
        scores = (*q.shape[:3], k.shape[2])
        for mask in masks:
            require(mask.dtype is DType.BOOL or mask.dtype.is_float, "a mask is boolean or float")
            require(broadcast_shape(mask.shape, scores) == scores, "the mask must fit the scores")
        for q0, q1, k0, k1, causal, sliding in self.ranges:
            inside = 0 <= q0 < q1 <= scores[2] and 0 <= k0 < k1 <= scores[3]
            require(inside, "ranges must lie inside the scores")
            require(not (causal or sliding) or k1 - k0 >= q1 - q0, "a range needs a key a query")
        return q.with_axis(3, v.shape[3])

    def _pairs(self, q: TensorType) -> int:
        return q.shape[0] * q.shape[1] * sum(each.area for each in self.ranges)

    def macs(self, operands: Types, results: Types) -> int:
        q, _, v = operands[:3]
        return self._pairs(q) * (q.shape[3] + v.shape[3])

    def vector_work(self, operands: Types, results: Types) -> int:
        return 2 * self._pairs(operands[0]) + results[0].elements


class Rope(Op):
    """`x * cos + rotate(x) * sin` on as many features, from `offset`, as the tables are wide.

    `rotate` turns each pair (a, b) into (-b, a). A pair is two neighbours if `interleaved`, and
    otherwise one feature from each half. The other features pass through.
    """

    interleaved: bool
    offset: int = 0
    arity = range(3, 4)

    def infer(self, operands: Types) -> TensorType:
        x, cos, sin = operands
        require_same_dtype(operands)
        require(min(x.rank, cos.rank) > 0 and cos.shape[-1:] == sin.shape[-1:], "tables must pair")
        width = cos.shape[-1]
        fits = width % 2 == 0 and 0 <= self.offset <= x.shape[-1] - width
        require(fits, "the tables must cover an even number of x's features")
        rotated = x.with_axis(-1, width).shape
        require(broadcast_shape(rotated, cos.shape, sin.shape) == rotated, "tables must fit x")
        return x
