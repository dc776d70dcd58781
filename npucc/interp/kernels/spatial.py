"""Kernels of convolution, pooling and resampling."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.interp.kernels.registry import kernel, torch_kernels
from npucc_ir import ops

_aten = torch.ops.aten
torch_kernels({ops.GridSample: F.grid_sample})


@kernel(ops.Conv)
def conv(op: ops.Conv, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    no_output_padding = [0] * len(op.stride)
    return torch.convolution(
        x, weight, bias, op.stride, op.padding, op.dilation, False, no_output_padding, op.groups
    )


@kernel(ops.ConvTranspose)
def conv_transpose(
    op: ops.ConvTranspose, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    inputs_first = weight.unflatten(0, (op.groups, -1)).transpose(1, 2).flatten(0, 1)
    return torch.convolution(
        x,
        inputs_first,
        bias,
        op.stride,
        op.padding,
        op.dilation,
        True,
        op.output_padding,
        op.groups,
    )


@kernel(ops.MaxPool)
def max_pool(op: ops.MaxPool, x: Tensor) -> Tensor:
    pool = getattr(torch, f"max_pool{len(op.kernel)}d")
    result: Tensor = pool(x, op.kernel, op.stride, op.padding, op.dilation, op.ceil_mode)
    return result


@kernel(ops.AvgPool)
def avg_pool(op: ops.AvgPool, x: Tensor) -> Tensor:
    pool = getattr(F, f"avg_pool{len(op.kernel)}d")
    result: Tensor = pool(x, op.kernel, op.stride, op.padding, op.ceil_mode, op.count_padding)
    return result


@kernel(ops.AdaptiveAvgPool)
def adaptive_avg_pool(op: ops.AdaptiveAvgPool, x: Tensor) -> Tensor:
    result: Tensor = getattr(F, f"adaptive_avg_pool{len(op.size)}d")(x, op.size)
    return result


_RESIZERS = {
    "nearest": ("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    "nearest-exact": tuple(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)),
    "linear": ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
    "cubic": ("", "upsample_bicubic2d"),
}


@kernel(ops.Resize)
def resize(op: ops.Resize, x: Tensor) -> Tensor:
    resizer = getattr(_aten, _RESIZERS[op.mode][len(op.size) - 1]).default
    corners = () if op.mode.startswith("nearest") else (op.align_corners,)
    result: Tensor = resizer(x, op.size, *corners, *op.scales)
    return result
