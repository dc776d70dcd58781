"""SmoothQuant (Xiao et al., 2022): moves outsized channels out of activations, into weights.

The graph computes what it did before. Of several strengths, each region takes the one that a
model of rounding noise finds best for its bits, or stays as it is.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.color.precision import encoding_leaders
from npucc.interp.torch_types import TORCH_DTYPES, to_literal
from npucc.options.compile import Options
from npucc.quant.observer import channel_sizes
from npucc.quant.overrides import QuantPlan
from npucc.quant.resources import Resources
from npucc.quant.scale_regions import Region, is_depthwise, regions
from npucc.quant.sweep import Visit
from npucc.quant.weight_rows import WeightRows
from npucc_ir import ops
from npucc_ir.graph import Graph, Node, Value
from npucc_ir.tensors import Derived
from npucc_ir.types import DType

_ALPHAS = (0.0, 0.25, 0.5, 0.65, 0.8, 1.0)
_MAX_FACTOR = 32.0  # a channel that was quiet during calibration may not stay so
_QUIETEST = 0.25  # of the median channel
_SAMPLED_ROWS = 128


@dataclass(frozen=True)
class _Reader:
    """A layer, by the channels of its input."""

    peak: Tensor
    energy: Tensor
    weights: Tensor  # the magnitudes of some rows: [rows, channels, taps]
    is_depthwise: bool
    activation_bits: int
    weight_bits: int
    group_size: int

    def noise(self, factors: Tensor, range_change: Tensor) -> Tensor:
        """The squared error that rounding adds to the layer's result, as a share of its square."""
        weights = self.weights * factors[:, None]
        step = 2 * self.peak * range_change / 2**self.activation_bits
        noise: Tensor = step.square() * weights.square().sum()
        if not self.is_depthwise:  # there, each row's own scale takes the factor
            flat = weights.flatten(1)
            size = self.group_size if self.weight_bits == 4 and self.group_size else flat.shape[1]
            padding = (0, -flat.shape[1] % size)
            steps = 2 * F.pad(flat, padding).unflatten(1, (-1, size)).amax(2) / 2**self.weight_bits
            energy = (self.energy / factors.square()).repeat_interleave(weights.shape[2])
            noise += (steps.square() * F.pad(energy, padding).view(-1, size).sum(1)).sum()
        return noise / (self.weights.square().sum((0, 2)) @ self.energy).clamp(min=1e-30)


def smooth(
    graph: Graph,
    npu_nodes: Collection[Node],
    visits: Iterable[Visit],
    quant_plan: QuantPlan,
    options: Options,
    resources: Resources,
) -> list[tuple[Region, Tensor]]:
    """Rescale regions, and return those changed, each with what its channels were divided by."""
    waiting = {value: region for region in regions(npu_nodes) for value in region.values}
    if not waiting:
        return []
    leaders = encoding_leaders(npu_nodes)
    statistics: dict[Value, tuple[Tensor, Tensor]] = {}

    def reader(node: Node) -> _Reader:
        x, settings = node.operands[0], quant_plan.weights[node]
        peaks, energy = statistics[x]
        bits = 8 if options.chooses_bits else quant_plan.precisions.bits(x)
        weights = _sampled_weights(node)
        return _Reader(
            peaks.max(),
            energy,
            weights,
            is_depthwise(node),
            bits,
            settings.bits,
            settings.group_size,
        )

    chosen: list[tuple[Region, Tensor]] = []
    for _, new, live in visits:
        for value in new:
            if (region := waiting.pop(value, None)) is None:
                continue
            if leaders[value] is value or not set(region.readers).isdisjoint(value.users):
                peak, rms = channel_sizes(
                    live[value], region.values[value], resources, caps_rows=True
                )
                statistics[value] = _hedged(peak), _hedged(rms).square()
            if waiting.keys().isdisjoint(region.values):
                peaks = [statistics[each][0] for each in region.values if each in statistics]
                readers, alpha = (
                    resources.each(reader, list(region.readers)),
                    options.smoothing_alpha,
                )
                found = _best_factors(readers, torch.stack(peaks), alpha, resources)
                if found is not None:
                    chosen.append((region, found))
        if not waiting:
            break
    for region, factors in chosen:
        _apply(graph, region, factors)
    return chosen


def _hedged(sizes: Tensor) -> Tensor:
    """Raise the sizes of quiet channels. Other samples may wake them, as after a ReLU."""
    awake = sizes[sizes > 0]
    return sizes.clamp(min=_QUIETEST * awake.median()) if len(awake) else sizes


def _sampled_weights(node: Node) -> Tensor:
    weight = WeightRows(node.operands[1])
    if is_depthwise(node):
        return weight.read(slice(None)).abs()[None]
    rows = weight.read(slice(None, None, -(-weight.rows // _SAMPLED_ROWS))).abs()
    return rows.reshape(len(rows), weight.value.shape[1], -1)


def _best_factors(
    readers: list[_Reader], peaks: Tensor, alpha: float | None, resources: Resources
) -> Tensor | None:
    """The best divisors for a region's channels, if any help. `peaks` has a row for each tensor."""
    shares = peaks / peaks.amax(1, keepdim=True).clamp(min=1e-30)

    def noise(factors: Tensor) -> float:
        range_change = (shares / factors).amax(1).square().mean().sqrt()
        return sum(float(reader.noise(factors, range_change)) for reader in readers)

    candidates = list(_candidates(readers, shares, alpha))
    least, best = min(
        zip(resources.each(noise, candidates), candidates, strict=True), key=itemgetter(0)
    )
    is_better = alpha is not None or least < 0.9 * noise(torch.ones_like(best))
    return best if is_better and best.isfinite().all() else None


def _candidates(readers: list[_Reader], by_tensor: Tensor, alpha: float | None) -> Iterator[Tensor]:
    def together(by_reader: Iterable[Tensor]) -> Tensor:
        shares = torch.stack([each / each.max().clamp(min=1e-30) for each in by_reader])
        return shares.amax(0).clamp(min=1e-6)

    def bounded(factors: Tensor) -> Tensor:
        return (factors / factors.median()).clamp(1 / _MAX_FACTOR, _MAX_FACTOR)

    peaks = together(by_tensor)
    typical = together(reader.energy.sqrt() for reader in readers)
    weights = together(reader.weights.amax((0, 2)) for reader in readers)
    for each in _ALPHAS if alpha is None else (alpha,):
        yield bounded(peaks**each / weights ** (1 - each))
        if alpha is None:  # where the weights' rounding is the larger part, as AWQ has it
            yield bounded(typical ** (each / 2) / weights ** (1 - each))
            yield bounded(peaks**each)


def _apply(graph: Graph, region: Region, factors: Tensor) -> None:
    for node in region.sources:
        for constant in node.operands[1:]:
            _rescale(graph, constant, 0, 1 / factors)
    for node in region.readers:
        _rescale(graph, node.operands[1], 0 if is_depthwise(node) else 1, factors)


def _rescale(graph: Graph, constant: Value, axis: int, factors: Tensor) -> None:
    def derived(op: ops.Op, *operands: Value) -> Value:
        return Value(
            op.result_types([each.type for each in operands])[0], data=Derived(op, operands)
        )

    wide = DType.F64 if constant.dtype is DType.F64 else DType.F32
    shape = [-1 if n == axis else 1 for n in range(constant.rank)]
    column = to_literal(factors.reshape(shape).to(TORCH_DTYPES[wide]))
    scaled = derived(ops.Mul(), derived(ops.Cast(wide), constant), column)
    graph.replace_uses(constant, derived(ops.Cast(constant.dtype), scaled))
