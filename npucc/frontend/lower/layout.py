"""Lowerings of operators that make or rearrange tensors with static positions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from npucc.frontend.lower.registry import Lowerer, Operand, Unsupported, axis_of, lowers
from npucc_ir import ops
from npucc_ir.graph import Value
from npucc_ir.types import Shape


def _filled(names: str, fill: float) -> None:
    def lowering(b: Lowerer, x: object, size: object = None, stride: object = None) -> Value:
        return b.full(b.result.shape, fill, b.result.dtype)

    lowers(names, takes_complex=True)(lowering)


# Uninitialized memory becomes zeros, so that an artifact always gives the same answer.
_filled("empty.memory_format empty_like empty_strided new_empty new_empty_strided", 0)
_filled("zeros zeros_like new_zeros zero", 0)
_filled("ones ones_like new_ones", 1)


@lowers("full full_like new_full")
def full(b: Lowerer, x: object, fill_value: float, size: object = None) -> Value:
    return b.full(b.result.shape, fill_value, b.result.dtype)


@lowers("fill.Scalar fill.Tensor")
def fill(b: Lowerer, x: Value, value: Operand) -> Value:
    return b.expand(b.promoted(value), x.shape)


@lowers("copy", takes_complex=True)
def copy(b: Lowerer, x: Value, src: Operand) -> Value:
    return fill(b, x, src)


@lowers("scalar_tensor")
def scalar_tensor(b: Lowerer, x: float) -> Value:
    return b.promoted(x)


@lowers("reshape squeeze squeeze.dim squeeze.dims unsqueeze", takes_complex=True)
def reshape(b: Lowerer, x: Value, shape: object = None, dim: object = None) -> Value:
    return b.reshape(x, b.result.shape)


@lowers("expand", takes_complex=True)
def expand(b: Lowerer, x: Value, size: Shape) -> Value:
    return b.expand(x, b.result.shape)


@lowers("permute", takes_complex=True)
def permute(b: Lowerer, x: Value, dims: Shape) -> Value:
    return b.transpose(x, (dim % x.rank for dim in dims))


@lowers("transpose.int t", takes_complex=True)
def transpose(b: Lowerer, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    return b.swap_axes(x, dim0, dim1) if x.rank else x


def _bounds(size: int, start: int | None, end: int | None, step: int) -> tuple[int, int, int]:
    first, stop, _ = slice(start, end, step).indices(size)
    return first, max(first, stop), step


@lowers("slice.Tensor", takes_complex=True)
def slice_(b: Lowerer, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return b.slice(x, dim, *_bounds(x.shape[dim], start, end, step))


@lowers("select.int", takes_complex=True)
def select(b: Lowerer, x: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return b.reshape(b.slice(x, dim, index, index + 1), b.result.shape)


@lowers("split.Tensor split_with_sizes unsafe_split.Tensor", takes_complex=True)
def split(
    b: Lowerer, x: Value, dim: int, split_size: object = None, split_sizes: object = None
) -> list[Value]:
    edges = accumulate((part.shape[dim] for part in b.result_types), initial=0)
    return [b.slice(x, dim, start, stop) for start, stop in pairwise(edges)]


@lowers("unbind.int", takes_complex=True)
def unbind(b: Lowerer, x: Value, dim: int) -> list[Value]:
    return [select(b, x, dim, index) for index in range(x.shape[dim])]


@lowers("slice_scatter", takes_complex=True)
def slice_scatter(
    b: Lowerer, x: Value, src: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    size = x.shape[dim]
    start, end, step = _bounds(size, start, end, step)
    if step == 1:
        parts = [b.slice(x, dim, 0, start), b.promoted(src), b.slice(x, dim, end, size)]
        return b.concat(parts, dim)
    if size % step == 0 and src.shape[dim] == size // step:  # one column of rows `step` long
        axis = dim % x.rank
        rows = b.reshape(x, (*x.shape[:axis], size // step, step, *x.shape[axis + 1 :]))
        column = b.unsqueeze(src, axis + 1)
        return b.reshape(slice_scatter(b, rows, column, axis + 1, start, start + 1, 1), x.shape)
    positions = np.arange(size)
    positions[start:end:step] = size + np.arange(src.shape[dim])
    return b.take(b.concat([x, b.promoted(src)], dim), dim, positions)


@lowers("select_scatter", takes_complex=True)
def select_scatter(b: Lowerer, x: Value, src: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return slice_scatter(b, x, b.unsqueeze(src, dim % x.rank), dim, index, index + 1, 1)


@lowers("cat", takes_complex=True)
def cat(b: Lowerer, tensors: Sequence[Value], dim: int) -> Value:
    # For old code's sake PyTorch lets an empty vector join tensors of any rank.
    parts = [part for part in tensors if part.shape != (0,)] or tensors[:1]
    return b.concat([b.promoted(part) for part in parts], dim)


@lowers("stack", takes_complex=True)
def stack(b: Lowerer, tensors: Sequence[Value], dim: int) -> Value:
    return cat(b, [b.unsqueeze(part, dim % b.result.rank) for part in tensors], dim)


@lowers("repeat", takes_complex=True)
def repeat(b: Lowerer, x: Value, repeats: Shape) -> Value:
    x = b.with_rank(x, len(repeats))
    for axis, times in enumerate(repeats):
        if times != 1:
            tile = b.unsqueeze(x, axis)
            x = b.flatten(b.expand(tile, tile.type.with_axis(axis, times).shape), axis, axis + 2)
    return x


@lowers("flip", takes_complex=True)
def flip(b: Lowerer, x: Value, dims: Shape) -> Value:
    for dim in dims if x.rank else ():
        x = b.take(x, dim, np.arange(x.shape[dim])[::-1])
    return x


@lowers("roll", takes_complex=True)
def roll(b: Lowerer, x: Value, shifts: Shape, dims: Shape) -> Value:
    if not x.type.elements:
        return x
    if not dims:
        return b.reshape(roll(b, b.flatten(x, 0, x.rank), shifts, (0,)), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[axis_of(x, dim)]
        cut = -shift % size
        x = b.concat([b.slice(x, dim, cut, size), b.slice(x, dim, 0, cut)], dim)
    return x


def _amounts(x: Value, pad: Shape) -> tuple[Shape, Shape]:
    """The padding before and after each axis, from PyTorch's list, which runs backwards."""
    untouched = (0,) * (x.rank - len(pad) // 2)
    return untouched + tuple(pad[-2::-2]), untouched + tuple(pad[::-2])


@lowers("constant_pad_nd")
def constant_pad(b: Lowerer, x: Value, pad: Shape, value: float) -> Value:
    before, after = _amounts(x, pad)
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        x = b.slice(x, axis, max(-low, 0), x.shape[axis] + min(high, 0))  # negative amounts crop
    before, after = (tuple(max(amount, 0) for amount in side) for side in (before, after))
    return b(ops.Pad(before, after, value), x) if any(before + after) else x


def _pad_from_edges(name: str, reflect: bool) -> None:
    def lowering(b: Lowerer, x: Value, padding: Shape) -> Value:
        for axis, (low, high) in enumerate(zip(*_amounts(x, padding), strict=True)):
            last = x.shape[axis] - 1
            wanted = np.arange(-low, last + 1 + high)
            positions = last - abs(last - abs(wanted)) if reflect else wanted.clip(0, last)
            x = b.take(x, axis, positions) if low or high else x
        return x

    lowers(f"{name}1d {name}2d {name}3d")(lowering)


_pad_from_edges("reflection_pad", reflect=True)
_pad_from_edges("replication_pad", reflect=False)


@lowers("unfold", takes_complex=True)
def unfold(b: Lowerer, x: Value, dimension: int, size: int, step: int) -> Value:
    axis = axis_of(x, dimension)
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    return b.move_axis(b.take(x, axis, starts[:, None] + np.arange(size)), axis + 1, -1)


@lowers("im2col")
def im2col(
    b: Lowerer, x: Value, kernel_size: Shape, dilation: Shape, padding: Shape, stride: Shape
) -> Value:
    x = b.with_rank(x, 4)
    x = b(ops.Pad((0, 0, *padding), (0, 0, *padding)), x) if any(padding) else x
    for axis in (1, 0):
        taps = np.arange(kernel_size[axis]) * dilation[axis]
        starts = np.arange(0, x.shape[2 + axis] - taps[-1], stride[axis])
        x = b.take(x, 2 + axis, taps[:, None] + starts)
    return b.reshape(b.transpose(x, (0, 1, 2, 4, 3, 5)), b.result.shape)


@lowers("diagonal", takes_complex=True)
def diagonal(b: Lowerer, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    pair = [dim1 % x.rank, dim2 % x.rank]
    x = b.transpose(x, [axis for axis in range(x.rank) if axis not in pair] + pair)
    positions = np.arange(x.shape[-2] * x.shape[-1]).reshape(x.shape[-2:]).diagonal(offset)
    return b.take(b.flatten(x, x.rank - 2, x.rank), -1, positions)


def _regrouped(b: Lowerer, x: Value, split: Shape, order: Shape) -> Value:
    if not x.type.elements:
        raise Unsupported("its operand is empty")
    leading = x.type.elements // int(np.prod(split))
    return b.reshape(b.transpose(b.reshape(x, (leading, *split)), order), b.result.shape)


@lowers("pixel_shuffle")
def pixel_shuffle(b: Lowerer, x: Value, upscale_factor: int) -> Value:
    return _regrouped(b, x, (upscale_factor, upscale_factor, *x.shape[-2:]), (0, 3, 1, 4, 2))


@lowers("pixel_unshuffle")
def pixel_unshuffle(b: Lowerer, x: Value, downscale_factor: int) -> Value:
    height, width = b.result.shape[-2:]
    return _regrouped(b, x, (height, downscale_factor, width, downscale_factor), (0, 2, 4, 1, 3))


@lowers("channel_shuffle")
def channel_shuffle(b: Lowerer, x: Value, groups: int) -> Value:
    split = (groups, x.shape[1] // groups, int(np.prod(x.shape[2:])))
    return _regrouped(b, x, split, (0, 2, 1, 3))
