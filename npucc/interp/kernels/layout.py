"""Kernels of the ops that rearrange, select or place elements."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.interp.kernels.registry import kernel
from npucc_ir import ops

_ALL = slice(None)


@kernel(ops.Reshape)
def reshape(op: ops.Reshape, x: Tensor) -> Tensor:
    return x.reshape(op.shape)


@kernel(ops.Transpose)
def transpose(op: ops.Transpose, x: Tensor) -> Tensor:
    return x.permute(op.order)


@kernel(ops.Expand)
def expand(op: ops.Expand, x: Tensor) -> Tensor:
    return x.expand(op.shape)


@kernel(ops.Slice)
def slice_(op: ops.Slice, x: Tensor) -> Tensor:
    return x[(_ALL,) * op.axis + (slice(op.start, op.stop, op.step),)]


@kernel(ops.Concat)
def concat(op: ops.Concat, *parts: Tensor) -> Tensor:
    return torch.cat(parts, op.axis)


@kernel(ops.Pad)
def pad(op: ops.Pad, x: Tensor) -> Tensor:
    pairs = zip(reversed(op.before), reversed(op.after), strict=True)
    return torch.constant_pad_nd(x, [amount for pair in pairs for amount in pair], op.value)


@kernel(ops.Gather, ops.GatherNd)
def gather(op: ops.GatherNd, x: Tensor, *indices: Tensor) -> Tensor:
    subscript: list[slice | Tensor] = [_ALL] * op.axis
    subscript += (index.long() for index in indices)
    return x[tuple(subscript)]


@kernel(ops.GatherElements)
def gather_elements(op: ops.GatherElements, x: Tensor, index: Tensor) -> Tensor:
    return x.gather(op.axis, index.long())


@kernel(ops.Embedding)
def embedding(op: ops.Embedding, table: Tensor, ids: Tensor) -> Tensor:
    return table[ids.long()] if op.from_end else F.embedding(ids, table)


@kernel(ops.ScatterNd)
def scatter_nd(op: ops.ScatterNd, x: Tensor, values: Tensor, *indices: Tensor) -> Tensor:
    return x.contiguous().index_put(tuple(index.long() for index in indices), values)


@kernel(ops.MaskedScatter)
def masked_scatter(op: ops.MaskedScatter, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return x.masked_scatter(mask, source)
