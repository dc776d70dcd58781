"""GPTQ (Frantar et al., 2022): rounds a weight column by column, and lets the columns that are
still to come make up for each one's error on the calibration inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npucc.quant.grid import Levels

_DAMPING = 0.01  # of the mean of the diagonal
_COLUMNS_AT_ONCE = 64


class Feedback(NamedTuple):
    """Some columns, the busiest first, and how each one's error is passed to the later ones."""

    columns: Tensor
    shares: Tensor


def feedback_of(moments: Tensor, first_column: int, rows: int) -> Feedback:
    """Factor `moments`, which is `x.T @ x` over so many input rows, for a run of columns."""
    size = len(moments)
    order = moments.diagonal().argsort(descending=True, stable=True)
    # Few rows give chance correlations, which must not be fitted.
    chance = moments.diagonal() * (2 * size / rows)
    # A column that is seldom more than 0 must not look like a free place to put errors. Most
    # columns after a ReLU may be such, and a few of a language model's dwarf all the rest.
    typical = moments.diagonal().clamp(max=moments.diagonal().quantile(0.99)).mean()
    damped = moments.double()
    damped.diagonal().add_(chance + _DAMPING * typical + 1e-6 * moments.diagonal().max() + 1e-30)
    # The upper Cholesky factor of the inverse is the inverse of the factor in reverse order.
    backwards = order.flip(0)
    factor, failed = torch.linalg.cholesky_ex(damped[backwards][:, backwards].float())
    identity = torch.eye(size, device=moments.device)
    if failed:
        return Feedback(order + first_column, identity)
    upper = torch.linalg.solve_triangular(factor.flip(0, 1), identity, upper=True)
    return Feedback(order + first_column, upper / upper.diagonal()[:, None])


def round_with_feedback(weights: Tensor, levels: Levels, feedback: Sequence[Feedback]) -> Tensor:
    """The multiples of `levels.step` to which `weights` go."""
    multiples = torch.empty_like(weights.T, memory_format=torch.contiguous_format)
    for columns, shares in feedback:
        left = weights.T[columns].contiguous()
        steps, lows, highs = (part.expand_as(weights).T[columns].contiguous() for part in levels)
        chosen = torch.empty_like(left)
        for start in range(0, len(columns), _COLUMNS_AT_ONCE):
            stop = min(start + _COLUMNS_AT_ONCE, len(columns))
            for n in range(start, stop):
                column, step = left[n], steps[n]
                multiple = torch.div(column, step, out=chosen[n]).round_().clamp_(lows[n], highs[n])
                column.addcmul_(multiple, step, value=-1)  # from here on, its error
                left[n + 1 : stop].addr_(shares[n, n + 1 : stop], column, alpha=-1)
            left[stop:].addmm_(shares[start:stop, stop:].T, left[start:stop], alpha=-1)
        multiples[columns] = chosen
    return multiples.T
