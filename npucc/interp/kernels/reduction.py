"""Kernels of the reductions, softmax, norms and top-k."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.interp.kernels.registry import kernel, torch_kernels
from npucc.interp.torch_types import widened
from npucc_ir import ops

torch_kernels({ops.Softmax: torch.softmax, ops.Topk: torch.topk})
_REDUCTIONS: dict[type[ops.Op], Callable[..., Tensor]] = {
    ops.ReduceSum: torch.sum,
    ops.ReduceMean: torch.mean,
    ops.ReduceMax: torch.amax,
    ops.ReduceMin: torch.amin,
    ops.ReduceL2: torch.linalg.vector_norm,
}


@kernel(*_REDUCTIONS)
def reduce(op: ops.Reduce, x: Tensor) -> Tensor:
    return _REDUCTIONS[type(op)](x, dim=op.axes, keepdim=True).to(x.dtype)


@kernel(ops.ReduceProd)
def reduce_prod(op: ops.ReduceProd, x: Tensor) -> Tensor:
    for axis in op.axes:
        x = x.prod(axis, keepdim=True, dtype=x.dtype)
    return x


@kernel(ops.LogSoftmax)
def log_softmax(op: ops.LogSoftmax, x: Tensor) -> Tensor:
    """Log-softmax, summed without the peak's own 1, which would round a tiny remainder to 0."""
    if not x.numel():
        return x
    peak, at = x.max(op.axis, keepdim=True)
    shifted = widened(x) - peak
    others = shifted.exp().scatter_add_(op.axis, at, shifted.new_full(at.shape, -1))
    return shifted.sub_(others.sum(op.axis, keepdim=True).log1p_()).to(x.dtype)


def _affine(x: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor | None, Tensor | None]:
    weight, bias, *_ = *(parameter.to(x.dtype) for parameter in parameters), None, None
    return weight, bias


@kernel(ops.LayerNorm)
def layer_norm(op: ops.LayerNorm, x: Tensor, *parameters: Tensor) -> Tensor:
    wide = widened(x)
    return F.layer_norm(wide, x.shape[-1:], *_affine(wide, parameters), op.eps).to(x.dtype)


@kernel(ops.GroupNorm)
def group_norm(op: ops.GroupNorm, x: Tensor, *parameters: Tensor) -> Tensor:
    wide = widened(x)
    return torch.group_norm(wide, op.groups, *_affine(wide, parameters), op.eps).to(x.dtype)


@kernel(ops.RmsNorm)
def rms_norm(op: ops.RmsNorm, x: Tensor, weight: Tensor | None = None) -> Tensor:
    wide = widened(x)
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + op.eps)
    return (normed if weight is None else normed.to(weight.dtype) * weight).to(x.dtype)


@kernel(ops.BatchNorm)
def batch_norm(op: ops.BatchNorm, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    per_channel = (x.shape[1], *[1] * (x.dim() - 2))
    return (x * scale.reshape(per_channel) + shift.reshape(per_channel)).to(x.dtype)
