"""Follows padded positions through a graph, so that they count in no range or error."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from npucc.data.items import kept_positions
from npucc.interp.kernels import run_kernel
from npucc.quant.resources import Spillable
from npucc.quant.sweep import Column, Sample
from npucc_ir import ops
from npucc_ir.graph import Graph, Node, Value

_MASK_NAMES = ("attention_mask", "input_mask")


class Padding:
    """Knows which position of the mask each element belongs to, in tensors with a row a token.

    A model may take padding without a mask. If its task is known, its outputs are [batch,
    positions, features], and a sample says which share of the positions is its own.
    """

    def __init__(self, graph: Graph, knows_task: bool = False) -> None:
        self._graph, self._knows_task = graph, knows_task
        masks = (n for n, v in enumerate(graph.inputs) if v.name in _MASK_NAMES and v.rank == 2)
        self._mask = next(masks, None)

    def is_real(self, value: Value, sample: Sample) -> Tensor | None:
        """Which of its elements are no padding, in a shape that broadcasts; None if all are."""
        places = None
        if self._mask is not None:
            mask = sample.inputs[self._mask].get()
            places = self._places.get(value) if mask.min() == 0 and mask.max() == 1 else None
        if places is not None:
            return mask.bool().flatten()[places]
        if not (self._knows_task and value.output_slots and value.rank == 3):
            return None
        is_kept = kept_positions(sample.kept, value.shape[1])
        return is_kept.view(1, -1, 1) if is_kept.any() and not is_kept.all() else None

    def zero(self, value: Value, tensor: Tensor, sample: Sample) -> Tensor:
        is_real = self.is_real(value, sample)
        return tensor if is_real is None else tensor.masked_fill(~is_real, 0)

    def zeroed(self, value: Value, column: Column, samples: Sequence[Sample]) -> Column:
        """A column with zeros for padding. Every encoding holds zero, so it widens no range."""
        return self._changed(value, column, samples, lambda x, is_real: x.where(is_real, 0))

    def refilled(self, value: Value, column: Column, samples: Sequence[Sample]) -> Column:
        """A column with real rows again in place of padding, for means and correlations."""
        return self._changed(value, column, samples, _refilled)

    def _changed(
        self,
        value: Value,
        column: Column,
        samples: Sequence[Sample],
        change: Callable[[Tensor, Tensor], Tensor],
    ) -> Column:
        def lazily(held: Spillable, is_real: Tensor | None) -> Spillable:
            return held if is_real is None else Spillable(lambda: change(held.get(), is_real))

        return [lazily(h, self.is_real(value, s)) for h, s in zip(column, samples, strict=True)]

    def rows(
        self, value: Value, tensors: Sequence[Tensor], samples: Sequence[Sample]
    ) -> list[Tensor]:
        """The samples' tensors; or, if any has padding, one tensor of all their real rows."""
        masks = [self.is_real(value, sample) for sample in samples]
        if all(mask is None for mask in masks):
            return list(tensors)
        everything = torch.ones_like(next(mask for mask in masks if mask is not None))
        pairs = zip(tensors, masks, strict=True)
        return [torch.cat([_real_rows(x, everything if m is None else m) for x, m in pairs])]

    @cached_property
    def _places(self) -> dict[Value, Tensor]:
        assert self._mask is not None
        mask = self._graph.inputs[self._mask]
        numbers = torch.arange(mask.type.elements).view(mask.shape)
        places = {
            value: numbers.view(*mask.shape, *[1] * (value.rank - 2))
            for value in self._graph.inputs
            if value is not mask and value.shape[:2] == mask.shape
        }
        for node in self._graph.nodes:
            found = _in_result(node, places) if node.results else None
            if found is not None and found.numel() > 1:
                places[node.result] = found
        return places


def _by_position(x: Tensor, is_real: Tensor) -> Tensor:
    """A view whose first axes are those that the mask varies along."""
    axes = [axis for axis, size in enumerate(is_real.shape) if size > 1]
    return x.movedim(axes, list(range(len(axes))))


def _real_rows(x: Tensor, is_real: Tensor) -> Tensor:
    return _by_position(x, is_real)[is_real.squeeze()]


def _refilled(x: Tensor, is_real: Tensor) -> Tensor:
    rows, is_padding, filled = _real_rows(x, is_real), ~is_real.squeeze(), x.clone()
    if len(rows):
        repeats = torch.arange(int(is_padding.sum())) % len(rows)
        _by_position(filled, is_real)[is_padding] = rows[repeats]
    return filled


def _in_result(node: Node, places: Mapping[Value, Tensor]) -> Tensor | None:
    op, result = node.op, node.result
    if op.is_lookup:
        return places[node.operands[1]][..., None] if node.operands[1] in places else None
    x = next((v for v in node.operands[: None if op.is_elementwise else 1] if v in places), None)
    if x is None or isinstance(op, ops.Opaque) or not result.type.elements:
        return None
    own = places[x]
    if op.is_elementwise:
        return own.view(*[1] * (result.rank - x.rank), *own.shape)
    if op.unit is ops.Unit.MOVE and len(node.operands) == 1:
        return _compact(run_kernel(op, [own.expand(x.shape)])[0])
    axes = [axis for axis, size in enumerate(own.shape) if size > 1]
    keeps_rows = x.rank == result.rank and all(x.shape[n] == result.shape[n] for n in axes)
    return own if keeps_rows and set(op.mixed_axes(x.type)).isdisjoint(axes) else None


def _compact(places: Tensor) -> Tensor:
    """Shrink each axis along which nothing changes to size 1."""
    for axis in range(places.dim()):
        if (places == (first := places.narrow(axis, 0, 1))).all():
            places = first
    return places.contiguous()
