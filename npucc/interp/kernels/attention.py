"""Kernels of attention, which touches only what its ranges make visible, and of RoPE."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.interp.kernels.registry import kernel
from npucc.interp.torch_types import widened
from npucc_ir import ops

# Smaller blocks skip more of a causal triangle; larger ones make better matrix products.
_BLOCK_ROWS = 256


class _Block(NamedTuple):
    queries: slice
    keys: slice
    ranges: tuple[ops.Range, ...]

    def hidden(self) -> Tensor | None:
        """The pairs inside this block that no range makes visible."""
        if len(self.ranges) == 1 and not (self.ranges[0].causal or self.ranges[0].sliding):
            return None
        query = torch.arange(self.queries.start, self.queries.stop)[:, None]
        key = torch.arange(self.keys.start, self.keys.stop)
        visible = torch.zeros(len(query), len(key), dtype=torch.bool)
        for q0, q1, k0, k1, causal, sliding in self.ranges:
            visible |= (key >= k0 + sliding * (query - q0)) & (key < k1 - causal * (q1 - 1 - query))
        return ~visible


@lru_cache(maxsize=64)
def _blocks(ranges: tuple[ops.Range, ...]) -> list[_Block]:
    edges = sorted({edge for each in ranges for edge in each[:2]})
    blocks = []
    for first, last in pairwise(edges):
        active = tuple(each for each in ranges if each.query_start <= first < each.query_stop)
        if not active:
            continue
        for start in range(first, last, _BLOCK_ROWS):
            stop = min(start + _BLOCK_ROWS, last)
            low = min(r.key_start + r.sliding * (start - r.query_start) for r in active)
            high = max(r.key_stop - r.causal * (r.query_stop - stop) for r in active)
            blocks.append(_Block(slice(start, stop), slice(low, high), active))
    return blocks


def _shared_heads_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` where each head of `b` serves a run of `a`'s heads, without copying it."""
    batch, heads, rows, width = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, width)
    return (stacked @ b).reshape(batch, heads, rows, b.shape[3])


def attend(
    op: ops.Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    weigh: Callable[[Tensor], Tensor] = lambda scores: scores.softmax(-1),
) -> Tensor:
    """Attend block by block. The integer kernel passes codes, a `scale` and its own softmax.

    `weigh` may overwrite the scores.
    """

    def scores_of(block: _Block, q: Tensor, k: Tensor) -> Tensor:
        scores = _shared_heads_matmul(q, k.mT).mul_(scale)
        if op.softcap is not None:
            scores = scores.div_(op.softcap).tanh_().mul_(op.softcap)
        if (hidden := block.hidden()) is not None:
            scores.masked_fill_(hidden, -math.inf)
        if mask is not None:
            part = mask[:, :, block.queries, block.keys]
            is_boolean = part.dtype is torch.bool
            scores = scores.masked_fill_(~part, -math.inf) if is_boolean else scores.add_(part)
        return scores

    blocks, whole = _blocks(op.ranges), (slice(0, q.shape[2]), slice(0, k.shape[2]))
    if mask is None and len(blocks) == 1 and blocks[0][:2] == whole:  # as in a decode step
        return _shared_heads_matmul(weigh(scores_of(blocks[0], q, k)), v)
    if op.blind == "mean":
        for_blind = v.mean(2, keepdim=True) * weigh(v.new_zeros(1))
        for_blind = for_blind.repeat_interleave(q.shape[1] // k.shape[1], 1)
    else:
        for_blind = v.new_tensor(0.0 if op.blind == "zeros" else math.nan)
    result = for_blind.expand(*q.shape[:3], v.shape[3]).clone(memory_format=torch.contiguous_format)
    if mask is not None:
        mask = mask.expand(-1, -1, q.shape[2], k.shape[2])
    for block in blocks:
        scores = scores_of(block, q[:, :, block.queries], k[:, :, block.keys])
        is_blind = None if mask is None else scores.amax(-1, keepdim=True) == -math.inf
        mixed = _shared_heads_matmul(weigh(scores), v[:, :, block.keys])
        result[:, :, block.queries] = (
            mixed if is_blind is None else torch.where(is_blind, for_blind, mixed)
        )
    return result


@kernel(ops.Attention)
def attention(
    op: ops.Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Tensor:
    return attend(op, widened(q), widened(k), widened(v), mask, op.scale).to(q.dtype)


_at = lru_cache(maxsize=16)(ops.CachedAttention.at)  # every layer of a step asks for the same


def over_cache(
    op: ops.CachedAttention,
    operands: Sequence[Tensor],
    attend_to: Callable[..., Tensor],
    zeros: tuple[int, int] = (0, 0),
) -> Tensor:
    """Write into the cache and attend to it. Padding tokens past its end give zeros.

    `attend_to` is a kernel of plain attention. `zeros` is what stands for 0 in keys and in values.
    """
    q, k, v, offset, keys, values, *table = operands
    share, queries, context = k.shape[0], q.shape[2], keys.shape[2]
    if offset.dim():
        return _by_row(op, operands, attend_to, zeros)
    row, start = divmod(int(offset), context)
    if not 0 <= row * share < len(keys):
        raise IndexError(f"offset {int(offset)} is outside the cache of {context} tokens")
    if (spare := start + queries - context) > 0:
        fewer = [*(each[:, :, :-spare] for each in (q, k, v)), *operands[3:]]
        return F.pad(over_cache(op, fewer, attend_to, zeros), (0, 0, 0, spare))
    stop = start + queries
    keys, values = (each[row * share : (row + 1) * share, :, :stop] for each in (keys, values))
    keys[:, :, start:], values[:, :, start:] = k, v
    if not table:
        return attend_to(_at(op, start, queries), q, keys, values)
    mask = _mask(op, torch.arange(start, stop), stop, op.causal, *table)
    return _attend_masked(op, q, (keys, values), mask, attend_to, zeros)


def _by_row(
    op: ops.CachedAttention,
    operands: Sequence[Tensor],
    attend_to: Callable[..., Tensor],
    zeros: tuple[int, int],
) -> Tensor:
    """Attend with one token for each row, all at once. An idle row's result means nothing."""
    q, k, v, offset, keys, values, *table = operands
    share, rows, positions = k.shape[0], len(offset), offset.clamp(min=0)
    (busy,) = (offset >= 0).nonzero(as_tuple=True)
    for cache, new in ((keys, k), (values, v)):
        own = new.permute(2, 0, 1, 3)[busy].to(cache.dtype)
        cache.unflatten(0, (rows, share))[busy, :, :, positions[busy]] = own

    def in_rows(x: Tensor) -> Tensor:
        return x.expand(share, -1, -1, -1).permute(2, 0, 1, 3).flatten(0, 1)[:, :, None]

    stop = int(positions.max()) + 1
    mask, seen = in_rows(_mask(op, positions, stop, True, *table)), (keys, values)
    mixed = _attend_masked(op, in_rows(q), [x[:, :, :stop] for x in seen], mask, attend_to, zeros)
    return torch.unflatten(mixed[:, :, 0], 0, (rows, share)).permute(1, 2, 0, 3)


def _mask(
    op: ops.CachedAttention, positions: Tensor, keys: int, causal: bool, table: Tensor | None = None
) -> Tensor:
    """The additive mask of queries at these positions: over so many keys, and then the sinks."""
    distance = positions[:, None] - torch.arange(keys)
    hidden = (distance < 0) if causal else torch.zeros_like(distance, dtype=torch.bool)
    hidden = hidden if op.window is None else hidden | (distance >= op.window)
    if table is None:
        return torch.where(hidden, -math.inf, 0.0)[None, None]
    bias, sinks = table.split([table.shape[3] - op.sinks, op.sinks], 3)
    if op.bias == "by-distance":
        bias = bias[:, :, 0, -1 - distance.clamp(min=0)]
    else:
        bias = bias[..., :keys] if op.bias else table.new_zeros(*table.shape[:3], 1)
    mask = torch.where(hidden, -math.inf, bias)
    return torch.cat([mask, sinks.expand(-1, -1, len(positions), -1)], 3)


def _attend_masked(
    op: ops.CachedAttention,
    q: Tensor,
    seen: Sequence[Tensor],
    mask: Tensor,
    attend_to: Callable[..., Tensor],
    zeros: tuple[int, int],
) -> Tensor:
    if op.sinks:  # each is a key and a value of zeros
        seen = [F.pad(x, (0, 0, 0, op.sinks), value=z) for x, z in zip(seen, zeros, strict=True)]
    everything = (ops.Range(0, q.shape[2], 0, mask.shape[3]),)
    return attend_to(ops.Attention(op.scale, everything, softcap=op.softcap), q, *seen, mask)


@kernel(ops.CachedAttention)
def cached_attention(op: ops.CachedAttention, *operands: Tensor) -> Tensor:
    return over_cache(op, operands, attention)


@kernel(ops.Rope)
def rope(op: ops.Rope, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    before, part, after = x.split([op.offset, width, x.shape[-1] - op.offset - width], -1)
    if op.interleaved:
        rotated = torch.stack([-part[..., 1::2], part[..., 0::2]], -1).flatten(-2)
    else:
        rotated = torch.cat([-part[..., width // 2 :], part[..., : width // 2]], -1)
    turned = part * cos + rotated * sin
    return turned if width == x.shape[-1] else torch.cat([before, turned, after], -1)
