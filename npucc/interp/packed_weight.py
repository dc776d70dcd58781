"""oneDNN's int8 kernels, and a weight in the memory layouts that they want.

oneDNN picks a weight's layout from the input's shape and the number of threads. If it gets another
layout, it silently reorders the weight at every call, which can take a hundred times as long as
the product. So a call only ever gets a copy that was packed in the layout for its own shape.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from npucc.interp.torch_private import onednn_layout
from npucc.util.heap import heap
from npucc_ir.types import Shape

_FLOAT_SUMS = (1.0, 0, torch.float32, "none", (), "")  # no rescaling, and no fused activation


class Geometry(NamedTuple):
    """A 2-D convolution's attributes, in the order that torch takes them."""

    stride: Shape = (1, 1)
    padding: Shape = (0, 0)
    dilation: Shape = (1, 1)
    groups: int = 1


class PackedWeight:
    """Multiplies unsigned bytes by an int8 weight: a convolution's filters, or a matrix."""

    def __init__(self, weight: Tensor, geometry: Geometry) -> None:
        self._shape, self._geometry = weight.shape, geometry
        self._source = weight  # once it is packed, a packed copy, which spares this one's memory
        self._by_layout: dict[bytes, Tensor] = {}
        self._unit = _unit_scales(len(weight))

    def __call__(self, x: Tensor) -> Tensor:
        """The sums of products, in float32."""
        x, geometry = self._without_idle_stride(x)
        layout = _layout(self._shape, geometry, x.shape, torch.get_num_threads())
        if (packed := self._by_layout.get(layout)) is None:
            packed = _pack(self._unpacked(), geometry, x.shape)
            self._source = self._by_layout[layout] = packed
            heap.trim_if_grown()
        return _sums(x, packed, self._unit, geometry)

    def _without_idle_stride(self, x: Tensor) -> tuple[Tensor, Geometry]:
        """oneDNN sums the wrong rows if one window spans the width, and the width has a stride."""
        (down, across), padding, dilation, _ = geometry = self._geometry
        if across == 1 or padding[1]:
            return x, geometry
        window = dilation[1] * (self._shape[3] - 1) + 1
        if x.shape[3] >= window + across:
            return x, geometry
        cropped = x[..., :window].contiguous(memory_format=torch.channels_last)
        return cropped, geometry._replace(stride=(down, 1))

    def _unpacked(self) -> Tensor:
        if not self._source.is_mkldnn:
            return self._source
        dense = self._source.to_dense()
        return dense.T if len(self._shape) == 2 else dense.reshape(self._shape)


def product_once(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32, for unsigned bytes and an int8 matrix that is not used again."""
    picture = x[None, None].movedim(-1, 1)  # filters are packed three times as fast as a matrix
    packed = _pack(weight[:, :, None, None], Geometry(), picture.shape)
    return _sums(picture, packed, _unit_scales(len(weight)), Geometry())[0, :, 0].T


def _unit_scales(channels: int) -> tuple[Tensor, Tensor]:
    return torch.ones(channels), torch.zeros(channels, dtype=torch.int64)


def _sums(x: Tensor, packed: Tensor, unit: tuple[Tensor, Tensor], geometry: Geometry) -> Tensor:
    operands, onednn = (x, 1.0, 0, packed, *unit, None), torch.ops.onednn
    sums: Tensor = (
        onednn.qlinear_pointwise.default(*operands, *_FLOAT_SUMS)
        if x.dim() == 2
        else onednn.qconv_pointwise.default(*operands, *geometry, *_FLOAT_SUMS)
    )
    return sums


def _pack(weight: Tensor, geometry: Geometry, x: Shape) -> Tensor:
    weight, onednn = weight.contiguous(), torch.ops.onednn
    packed: Tensor = (
        onednn.qlinear_prepack(weight, x)
        if weight.dim() == 2
        else onednn.qconv_prepack(weight, torch.ones(len(weight)), 1.0, 0, *geometry, x)
    )
    return packed


@lru_cache(maxsize=1 << 14)
def _layout(weight: Shape, geometry: Geometry, x: Shape, threads: int) -> bytes:
    """Identifies the layout that oneDNN wants for these shapes, on so many threads."""
    return onednn_layout(_pack(torch.zeros(weight, dtype=torch.int8), geometry, x))
