"""What a weight is multiplied by during calibration: rows with an entry for each of its columns."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.quant.gptq import Feedback, feedback_of
from npucc.quant.gram import Columns
from npucc.quant.observer import capped_rows
from npucc.quant.resources import Resources, Spillable
from npucc.quant.sweep import Column
from npucc_ir import ops
from npucc_ir.graph import Node

_ROWS_A_COLUMN = 4
# These go by the weight's bits, since 8 leave far less error to make up for. A wider layer's
# columns are taken in runs, which bounds the memory and time of GPTQ.
_LEAST_ROWS = {4: 8192, 8: 4096}
_MAX_COLUMNS = {4: 4608, 8: 1152}
_BATCHES = 4


def multiplies_rows(node: Node) -> bool:
    """Whether every output channel of the layer sees the same inputs."""
    return node.op.is_dense and not node.operands[0].is_constant and node.macs > 0


def row_count(node: Node) -> int:
    """How many rows a layer multiplies on one sample."""
    return node.result.type.elements // max(node.operands[1].shape[0], 1)


class LayerInputs:
    """A seeded selection of the rows of all the layers that share a weight."""

    def __init__(
        self,
        uses: Sequence[tuple[Node, Column]],
        bits: int,
        real_share: float,
        resources: Resources,
    ) -> None:
        self._resources = resources
        self.columns = math.prod(uses[0][0].operands[1].shape[1:])
        self._calls = [(node, held) for node, column in uses for held in column]
        runs = math.ceil(self.columns / _MAX_COLUMNS[bits])
        self._run_width = math.ceil(self.columns / runs)
        wanted = max(_LEAST_ROWS[bits], _ROWS_A_COLUMN * self._run_width)
        self._most = math.ceil(wanted / len(self._calls))
        self.count = sum(min(row_count(node), self._most) for node, _ in self._calls)
        # Padding repeats real rows, and so tells nothing new.
        self.seen = int(real_share * sum(row_count(node) for node, _ in self._calls))
        self._distinct = max(min(self.count, self.seen), 1)
        self._feedback: dict[bool, list[Feedback]] = {}
        self._lock = threading.Lock()

    @cached_property
    def _rows(self) -> list[Spillable]:
        def pick(number: int) -> Spillable:
            node, held = self._calls[number]
            return self._resources.hold(_some_rows(node, held.get(), self._most, seed=number))

        return self._resources.each(pick, range(len(self._calls)))

    @cached_property
    def mean(self) -> Tensor:
        total = sum(self._resources.each(lambda held: held.get().float().sum(0), self._rows))
        return torch.as_tensor(total / self.count, device=self._resources.device)

    @cached_property
    def energy(self) -> Tensor:
        total = sum(
            self._resources.each(lambda held: held.get().float().square().sum(0), self._rows)
        )
        return torch.as_tensor(total / self.count, device=self._resources.device)

    def feedback(self, about_mean: bool) -> list[Feedback]:
        """GPTQ's feedback by run of columns, `about_mean` if a corrected bias takes the mean."""
        with self._lock:  # layers that share these rows may be rounded at once
            if about_mean not in self._feedback:
                self._feedback[about_mean] = self._factored(about_mean)
        return self._feedback[about_mean]

    def _factored(self, about_mean: bool) -> list[Feedback]:
        width = self._run_width
        batches = [self._rows[n::_BATCHES] for n in range(min(_BATCHES, len(self._rows)))]
        centre = self.mean * about_mean

        def columns(run: slice, batch: Sequence[Spillable]) -> Columns:
            x = torch.cat([held.get()[:, run] for held in batch]).to(centre).sub_(centre[run])
            return Columns.of(capped_rows(x))

        found = []
        for start in range(0, self.columns, width):
            parts = self._resources.each(partial(columns, slice(start, start + width)), batches)
            found.append(feedback_of(parts, start, self._distinct, self._resources))
        return found


def _some_rows(node: Node, x: Tensor, most: int, seed: int) -> Tensor:
    op, trailing = node.op, 1
    if isinstance(op, ops.Conv):
        if any(op.padding):
            x = F.pad(x, [amount for amount in reversed(op.padding) for _ in range(2)])
        axes = zip(node.operands[1].shape[2:], op.stride, op.dilation, strict=True)
        for axis, (kernel, stride, dilation) in enumerate(axes, 2):
            x = x.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
        trailing += len(op.stride)
        x = x.movedim(1, -trailing)
    if (count := row_count(node)) > most:
        chosen = np.random.default_rng(seed).choice(count, most, replace=False)
        x = x[tuple(map(torch.from_numpy, np.unravel_index(chosen, x.shape[:-trailing])))]
    return x.reshape(min(count, most), -1)
