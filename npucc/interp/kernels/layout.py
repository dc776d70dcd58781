"""Kernels of the ops that rearrange, select or place elements."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.interp.kernels.registry import kernel, torch_kernels
from npucc_ir import ops

_ALL = slice(None)


torch_kernels({ops.Reshape: torch.reshape, ops.Transpose: torch.permute, ops.Expand: Tensor.expand})
torch_kernels({ops.MaskedScatter: torch.masked_scatter})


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
