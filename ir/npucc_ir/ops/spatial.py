"""Ops on [batch, channels, *space]: convolution, pooling and resampling."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

from npucc_ir.ops.base import Op, OverAllAxes, Types, require, require_same_dtype
from npucc_ir.ops.matrix import MatrixOp
from npucc_ir.types import Shape, TensorType


def _window_counts(
    sizes: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil: bool = False
) -> Shape:
    lengths = {len(each) for each in (sizes, kernel, stride, padding, dilation)}
    require(len(lengths) == 1, "every spatial axis needs its kernel, stride and padding")
    counts = []
    for size, k, s, p, d in zip(sizes, kernel, stride, padding, dilation, strict=True):
        require(min(k, s, d) > 0, "kernel, stride and dilation must be positive")
        room = size + 2 * p - d * (k - 1) - 1
        count = (room + (s - 1 if ceil else 0)) // s + 1
        if ceil and (count - 1) * s >= size + p:
            count -= 1  # a window may not start in the trailing padding
        require(count > 0, "the kernel must fit the padded input")
        counts.append(count)
    return tuple(counts)


class Convolution(MatrixOp, OverAllAxes):
    """A convolution of x with a weight [out, in / groups, *kernel], and an optional bias."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    arity = range(2, 4)
    weight_axes: ClassVar[Mapping[int, int]] = {1: 0}
    bias_operands = (2,)
    channel_axis = 1
    is_gemm = True

    def infer(self, operands: Types) -> TensorType:
        x, weight, *bias = operands
        require_same_dtype(operands)
        require(3 <= x.rank == weight.rank <= 5, "x and the weight must have rank 3, 4 or 5")
        require(x.shape[1] == weight.shape[1] * self.groups, "the weight must fit the channels")
        require(all(t.shape == weight.shape[:1] for t in bias), "one bias an output channel")
        space = self.output_space(x.shape[2:], weight.shape[2:])
        return x.with_shape((x.shape[0], weight.shape[0], *space))

    def output_space(self, sizes: Shape, kernel: Shape) -> Shape:
        raise NotImplementedError


class Conv(Convolution, kind="conv"):
    @property
    def is_dense(self) -> bool:
        return self.groups == 1

    def is_depthwise(self, operands: Types) -> bool:
        return 1 < self.groups == operands[0].shape[1] == operands[1].shape[0]

    def output_space(self, sizes: Shape, kernel: Shape) -> Shape:
        return _window_counts(sizes, kernel, self.stride, self.padding, self.dilation)

    def macs(self, operands: Types, results: Types) -> int:
        return results[0].elements * math.prod(operands[1].shape[1:])


class ConvTranspose(Convolution, kind="conv_transpose"):
    """A transposed convolution. Unlike PyTorch's, its weight has output channels first."""

    output_padding: Shape

    def output_space(self, sizes: Shape, kernel: Shape) -> Shape:
        axes = (sizes, kernel, self.stride, self.padding, self.dilation, self.output_padding)
        require(len(set(map(len, axes))) == 1, "every spatial axis needs its stride and padding")
        return tuple(
            (size - 1) * s - 2 * p + d * (k - 1) + extra + 1
            for size, k, s, p, d, extra in zip(*axes, strict=True)
        )

    def macs(self, operands: Types, results: Types) -> int:
        x, weight = operands[:2]
        return x.shape[0] * math.prod(x.shape[2:]) * weight.elements


class ByChannel(OverAllAxes):
    """An op over space that treats all channels alike, and keeps them apart."""

    scaled_operands = (0,)

    def carried_axis(self, axis: int, x: TensorType, result: TensorType) -> int | None:
        return axis if axis == 1 else None


class Pool(ByChannel):
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool

    def infer(self, operands: Types) -> TensorType:
        (x,) = operands
        space = _window_counts(
            x.shape[2:], self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode
        )
        return x.with_shape(x.shape[:2] + space)


class MaxPool(Pool, kind="max_pool"):
    keeps_codes = selects = True


class AvgPool(Pool, kind="avg_pool"):
    count_padding: bool


class Resampling(ByChannel):
    size: Shape

    def infer(self, operands: Types) -> TensorType:
        (x,) = operands
        require(x.rank == 2 + len(self.size), "every spatial axis needs its size")
        return x.with_shape(x.shape[:2] + self.size)


class AdaptiveAvgPool(Resampling, kind="adaptive_avg_pool"):
    pass


class Resize(Resampling, kind="resize"):
    mode: str  # nearest, nearest-exact, linear or cubic
    align_corners: bool
    # The factors that were asked for. They shift the samples where `size` had to be rounded.
    scales: tuple[float | None, ...]


class GridSample(Op, kind="grid_sample"):
    mode: str
    padding: str
    align_corners: bool
    arity = range(2, 3)

    def infer(self, operands: Types) -> TensorType:
        x, grid = operands
        require_same_dtype(operands)
        require(x.rank == grid.rank == 4 and grid.shape[3] == 2, "only 2-D sampling is defined")
        return x.with_shape(x.shape[:2] + grid.shape[1:3])
