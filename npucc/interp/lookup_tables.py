"""Runs a function of one large tensor from a table of its result for every code, as chips do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.interp.interpreter import Kernel
from npucc.interp.quantized import CODE_DTYPES, Quantized
from npucc_ir import ops
from npucc_ir.graph import Node, Value

_LEAST_ELEMENTS = 1 << 17
_UNSIGNED = {8: torch.uint8, 16: torch.uint16}


def is_worth_a_table(node: Node, encodings: Mapping[Value, Encoding]) -> bool:
    """Whether a result's code depends on the operand's alone, and takes longer than a look-up."""
    if not isinstance(node.op, ops.Gelu | ops.Erf | ops.Tanh | ops.Mish | ops.Softplus):
        return False
    ends = [encodings.get(value) for value in (*node.operands, node.result)]
    is_per_tensor = all(each and not (each.per_token or each.shifts) for each in ends)
    return is_per_tensor and bool(node.variables) and node.result.type.elements >= _LEAST_ELEMENTS


def tabulated(kernel: Kernel, given: Encoding, result: Encoding) -> Kernel:
    """Run `kernel` once, on every code, and from then on look its results up."""

    @cache
    def table() -> Tensor:
        every_code = torch.arange(1 << given.bits, device="cpu").to(CODE_DTYPES[given.bits])
        codes: Tensor = kernel([Quantized(every_code, given)])[0].codes
        return codes.to(CODE_DTYPES[result.bits])

    def look_up(operands: Sequence[Quantized]) -> Sequence[Quantized]:
        places = operands[0].codes.view(_UNSIGNED[given.bits]).int()
        found = table().index_select(0, places.as_strided((places.numel(),), (1,)))
        return (Quantized(found.as_strided(places.shape, places.stride()), result),)

    return look_up
