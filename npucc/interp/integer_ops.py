"""Any op as the NPU runs it: integer tensors in, and integer tensors out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.interp.integer_kernels import run_matrix_op
from npucc.interp.integer_weight import IntegerWeight
from npucc.interp.kernels import run_kernel
from npucc.interp.quantized import Quantized, code_range, rounded
from npucc.interp.torch_types import TORCH_DTYPES
from npucc_ir import ops
from npucc_ir.graph import Node


def run_in_integers(
    op: ops.Op, operands: Sequence[Any], encodings: Sequence[Encoding | None]
) -> Sequence[Quantized | Tensor]:
    """Run an op on codes. `encodings` has one for each float result; codes may come as floats."""
    first, encoding = operands[0], encodings[0]
    if isinstance(op, ops.ReadCache) and encoding is not None:  # it was written in that encoding
        return (Quantized(run_kernel(op, operands)[0], encoding),)
    if not isinstance(first, Quantized) or encoding is None:
        results = run_kernel(op, [_real(operand) for operand in operands])
    elif op.unit is ops.Unit.MATRIX:
        results = run_matrix_op(op, operands, encoding)
    elif op.keeps_codes:
        moved = first.rearranged(_moved(op, first.codes, operands[1:]))
        return (
            moved
            if moved.encoding is encoding or moved.encoding == encoding
            else rounded(moved.real(), encoding),
        )
    elif isinstance(op, ops.Relu) and first.encoding == encoding and _is_never_negative(encoding):
        return (first,)
    elif isinstance(op, ops.Add) and first.known is None and _has_shape_of(first, operands[1]):
        results = (first.real().add_(_real(operands[1])),)  # one temporary fewer in the cache
    else:
        results = run_kernel(op, [_real(operand) for operand in operands])
    # Other kernels may give an operand back, or a view of one.
    return _encoded(results, encodings, op.is_gemm or isinstance(op, ops.Binary))


def run_native_call(
    node: Node, operands: Sequence[Any], encodings: Sequence[Encoding | None]
) -> Sequence[Quantized | Tensor]:
    """Run a PyTorch operator that the target has by name: its host kernel, between codes."""
    pairs = zip(operands, node.operands, strict=True)
    results = run_kernel(node.op, [_real(x).to(TORCH_DTYPES[value.dtype]) for x, value in pairs])
    return _encoded(results, encodings)


def _encoded(
    results: Sequence[Tensor], encodings: Sequence[Encoding | None], are_spare: bool = False
) -> Sequence[Quantized | Tensor]:
    pairs = zip(results, encodings, strict=True)
    return [x if encoding is None else rounded(x, encoding, are_spare) for x, encoding in pairs]


def _moved(op: ops.Op, codes: Tensor, indices: Sequence[Tensor]) -> Tensor:
    if op.is_elementwise or op.is_encoding:
        return codes
    if op.unit is not ops.Unit.MOVE:  # PyTorch pools narrow integers only in tiny pictures
        return run_kernel(op, [codes.float()])[0].to(codes.dtype)
    return run_kernel(op, [codes, *indices])[0]


def look_up(node: Node, table: IntegerWeight, ids: Tensor) -> Tensor:
    """Run an embedding on the host, whose table is stored in integers."""
    if node.op != ops.Embedding(from_end=True) and ids.numel() and ids.min() < 0:
        raise IndexError("index out of range in self")
    rows = table.take(ids.reshape(-1).to(torch.int64)).real()
    return rows.reshape(node.result.shape).to(TORCH_DTYPES[node.result.dtype])


def _has_shape_of(x: Quantized, other: Quantized | Tensor) -> bool:
    return isinstance(other, Quantized) and other.codes.shape == x.codes.shape


def _is_never_negative(encoding: Encoding) -> bool:
    return encoding.zero_point == code_range(encoding.bits)[0] and encoding.below is None


def _real(held: Quantized | Tensor) -> Tensor:
    if isinstance(held, Quantized):
        return held.real()
    return held.float() if held.is_floating_point() else held
