"""Lowerings of reductions, softmax and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npucc.frontend.lower.registry import Lowerer, Unsupported, axis_of, lowers
from npucc_ir import ops
from npucc_ir.builder import literal
from npucc_ir.graph import Value
from npucc_ir.types import DType, Shape

Dims = Sequence[int] | int | None


def _axes(x: Value, dim: Dims) -> Shape:
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return tuple(sorted(each % x.rank for each in dims))


def _reduce(b: Lowerer, op: type[ops.Reduce], x: Value, dim: Dims) -> Value:
    """Add a reduction that keeps the reduced axes."""
    x = b.with_rank(x, max(x.rank, 1))
    if not x.type.elements and op in (ops.ReduceMax, ops.ReduceMin):
        raise Unsupported("its operand is empty")
    return b(op(_axes(x, dim)), x)


def _finished(b: Lowerer, x: Value) -> Value:
    return b.reshape(b.promoted(x), b.result.shape)


def _reduction(names: str, op: type[ops.Reduce]) -> None:
    def lowering(b: Lowerer, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return _finished(b, _reduce(b, op, b.promoted(x), dim))

    lowers(names)(lowering)


def _truth_reduction(names: str, op: type[ops.Reduce]) -> None:
    def lowering(b: Lowerer, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        truth = b.cast(x, DType.BOOL)
        return _finished(b, truth if dim == () else _reduce(b, op, truth, dim))

    lowers(names)(lowering)


_reduction("sum sum.dim_IntList", ops.ReduceSum)
_reduction("mean mean.dim", ops.ReduceMean)
_reduction("max amax", ops.ReduceMax)
_reduction("min amin", ops.ReduceMin)
_reduction("prod prod.dim_int", ops.ReduceProd)
_truth_reduction("any any.dim any.dims _is_any_true", ops.ReduceMax)
_truth_reduction("all all.dim all.dims _is_all_true", ops.ReduceMin)


@lowers("linalg_vector_norm")
def vector_norm(b: Lowerer, x: Value, ord: float, dim: Dims, keepdim: bool) -> Value:
    if ord == 2:
        return _finished(b, _reduce(b, ops.ReduceL2, b.promoted(x), dim))
    by_order = {1: ops.ReduceSum, math.inf: ops.ReduceMax, -math.inf: ops.ReduceMin}
    if ord not in by_order:
        raise Unsupported(f"its argument ord={ord} is not supported")
    return _finished(b, _reduce(b, by_order[ord], b(ops.Abs(), b.promoted(x)), dim))


def _moments(b: Lowerer, x: Value, dim: Dims, correction: float | None) -> tuple[Value, Value]:
    x = b.widened(b.with_rank(x, max(x.rank, 1)))
    samples = math.prod(x.shape[axis] for axis in _axes(x, dim))
    correction = 1 if correction is None else correction
    if samples <= max(correction, 0):
        raise Unsupported("it has no degrees of freedom")
    mean = _reduce(b, ops.ReduceMean, x, dim)
    variance = _reduce(b, ops.ReduceMean, b(ops.Pow(2), b(ops.Sub(), x, mean)), dim)
    if correction:
        variance = b.with_scalar(ops.Mul(), variance, samples / (samples - correction))
    return variance, mean


@lowers("var.correction var_mean.correction")
def var(b: Lowerer, x: Value, dim: Dims, correction: float | None, keepdim: bool) -> list[Value]:
    return [_finished(b, each) for each in _moments(b, x, dim, correction)][: len(b.result_types)]


@lowers("std.correction")
def std(b: Lowerer, x: Value, dim: Dims, correction: float | None, keepdim: bool) -> Value:
    return _finished(b, b(ops.Sqrt(), _moments(b, x, dim, correction)[0]))


@lowers("logsumexp")
def logsumexp(b: Lowerer, x: Value, dim: Dims, keepdim: bool) -> Value:
    x = b.widened(b.promoted(x))
    peak = _reduce(b, ops.ReduceMax, x, dim)
    is_infinite = b.with_scalar(ops.Compare("eq"), b(ops.Abs(), peak), math.inf)
    peak = b(ops.Where(), is_infinite, literal(0, x.dtype), peak)
    total = _reduce(b, ops.ReduceSum, b(ops.Exp(), b(ops.Sub(), x, peak)), dim)
    return _finished(b, b(ops.Add(), b(ops.Log(), total), peak))


@lowers("topk")
def topk(b: Lowerer, x: Value, k: int, dim: int, largest: bool, sorted: bool) -> list[Value]:
    return b.node(ops.Topk(k, axis_of(x, dim), largest, sorted), x).results


@lowers("softmax.int _softmax")
def softmax(b: Lowerer, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return b(ops.Softmax(axis_of(x, dim)), b.promoted(x))


@lowers("log_softmax.int _log_softmax")
def log_softmax(b: Lowerer, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return b(ops.LogSoftmax(axis_of(x, dim)), b.promoted(x))


def _parameters(b: Lowerer, weight: Value | None, bias: Value | None) -> list[Value]:
    if bias and not weight:
        weight = b.full(bias.shape, 1, bias.dtype)
    return [b.flatten(each, 0, each.rank) for each in (weight, bias) if each]


def _over_last_axes(b: Lowerer, op: ops.Op, x: Value, axes: int, parameters: list[Value]) -> Value:
    return b.reshape(b(op, b.flatten(x, x.rank - axes, x.rank), *parameters), x.shape)


@lowers("layer_norm native_layer_norm", first_only=True)
def layer_norm(
    b: Lowerer,
    x: Value,
    normalized_shape: Shape,
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> Value:
    parameters = _parameters(b, weight, bias)
    return _over_last_axes(b, ops.LayerNorm(eps), x, len(normalized_shape), parameters)


@lowers("rms_norm")
def rms_norm(
    b: Lowerer, x: Value, normalized_shape: Shape, weight: Value | None, eps: float | None
) -> Value:
    if eps is None:
        eps = float(np.finfo(np.float64 if x.dtype is DType.F64 else np.float32).eps)
    parameters = _parameters(b, weight and b.widened(weight), None)
    return _over_last_axes(b, ops.RmsNorm(eps), x, len(normalized_shape), parameters)


@lowers("group_norm")
def group_norm(
    b: Lowerer, x: Value, num_groups: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    return b(ops.GroupNorm(num_groups, eps), x, *_parameters(b, weight, bias))


@lowers("native_group_norm", first_only=True)
def native_group_norm(b: Lowerer, x: Value, group: int, eps: float, **rest: Any) -> Value:
    return group_norm(b, x, group, rest["weight"], rest["bias"], eps)


@lowers("instance_norm")
def instance_norm(b: Lowerer, x: Value, use_input_stats: bool, eps: float, **rest: Any) -> Value:
    if use_input_stats:
        return group_norm(b, x, x.shape[1], rest["weight"], rest["bias"], eps)
    return batch_norm(b, x, eps, **rest)


@lowers("batch_norm _native_batch_norm_legit_no_training", first_only=True)
def batch_norm(b: Lowerer, x: Value, eps: float, training: bool = False, **rest: Any) -> Value:
    weight, bias, running_mean, running_var, *_ = rest.values()
    if training or not running_mean or not running_var:
        by_channel = b.unsqueeze(b.swap_axes(x, 0, 1), 0)
        normed = group_norm(b, by_channel, x.shape[1], weight, bias, eps)
        return b.swap_axes(b.reshape(normed, by_channel.shape[1:]), 0, 1)
    scale = b(ops.Rsqrt(), b.with_scalar(ops.Add(), b.widened(running_var), eps))
    scale = b(ops.Mul(), scale, b.widened(weight)) if weight else scale
    shift = b(ops.Neg(), b(ops.Mul(), b.widened(running_mean), scale))
    shift = b(ops.Add(), shift, b.widened(bias)) if bias else shift
    return b(ops.BatchNorm(), x, scale, shift)
