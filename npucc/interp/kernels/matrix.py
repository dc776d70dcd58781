"""Kernels of the matrix products, recurrent layers and mixtures of experts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.interp.kernels.elementwise import ACTIVATIONS
from npucc.interp.kernels.registry import kernel, torch_kernels
from npucc_ir import ops

torch_kernels({ops.Linear: F.linear, ops.Matmul: torch.matmul})


@kernel(ops.Rnn, ops.Gru, ops.Lstm)
def recurrent(op: ops.Recurrent, x: Tensor, *operands: Tensor) -> Sequence[Tensor]:
    input_weight, hidden_weight, input_bias, hidden_bias, *states = operands
    projected = F.linear(x, input_weight, input_bias)
    return recur(op, projected, lambda h: F.linear(h, hidden_weight, hidden_bias), states)


def recur(
    op: ops.Recurrent,
    projected: Tensor,
    project_hidden: Callable[[Tensor], Tensor],
    states: Sequence[Tensor],
) -> Sequence[Tensor]:
    """The time loop, given the two matrix products, which the integer kernel does its own way."""
    outputs = projected.new_empty((len(projected), *states[0].shape))
    steps = range(len(projected))
    for step in reversed(steps) if op.reverse else steps:
        states = _cell(op, projected[step], project_hidden(states[0]), states)
        outputs[step] = states[0]
    return outputs, *states


def _cell(op: ops.Recurrent, x: Tensor, h: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
    if isinstance(op, ops.Rnn):
        return (ACTIVATIONS[op.activation](x + h),)
    if isinstance(op, ops.Gru):
        (x_reset, x_update, x_new), (h_reset, h_update, h_new) = x.chunk(3, -1), h.chunk(3, -1)
        new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
        return (torch.lerp(new, states[0], torch.sigmoid(x_update + h_update)),)
    admit, forget, new, emit = (x + h).chunk(4, -1)
    memory = torch.sigmoid(forget) * states[1] + torch.sigmoid(admit) * torch.tanh(new)
    return torch.sigmoid(emit) * torch.tanh(memory), memory


@kernel(ops.MoeDispatch)
def moe_dispatch(op: ops.MoeDispatch, ids: Tensor) -> Sequence[Tensor]:
    sorted_ids, order = ids.sort(stable=True)
    counts = ids[(ids >= 0) & (ids < op.experts)].bincount(minlength=op.experts)
    return sorted_ids, order, counts.cumsum(0, dtype=torch.int32)


def expert_rows(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with those rows."""
    stops = ends.tolist()
    for expert, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        if stop > start:
            yield expert, slice(start, stop)


@kernel(ops.MoeLinear)
def moe_linear(op: ops.MoeLinear, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    result = x.new_zeros(len(x), weights.shape[1])
    for expert, rows in expert_rows(ends):
        result[rows] = F.linear(x[rows], weights[expert])
    return result


@kernel(ops.MoeCombine)
def moe_combine(op: ops.MoeCombine, rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    by_token = rows[order.argsort()].reshape(*weights.shape, rows.shape[1])
    return (by_token.to(weights.dtype) * weights.unsqueeze(-1)).sum(1)
