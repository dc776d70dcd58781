"""The metric of encoders: the cosine between two embeddings of one sample."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from npucc.metrics.base import Metric, Reply, Score, main_output

_SHOWN_VALUES = 6


class Embedding(Metric[list[Tensor]]):
    name = "embedding"
    limit = 0.99  # unrelated samples of many models have a cosine of 0.9 already

    def is_meant_for(self, outputs: Mapping[str, Tensor]) -> bool:
        return bool(_named_embeddings(outputs)) or "last_hidden_state" in outputs

    def decode(self, replies: Sequence[Reply]) -> list[Tensor]:
        return [row.float() for reply in replies for each in self._pooled(reply) for row in each]

    def _pooled(self, reply: Reply) -> list[Tensor]:
        """The model's own embeddings, or else the mean of its states over real positions."""
        outputs = reply.tensors
        if named := _named_embeddings(outputs):
            return named
        states = outputs.get("last_hidden_state", main_output(outputs))
        if states is None or not states.is_floating_point():
            raise self._cannot_read(outputs, "a tensor of features")
        if states.dim() == 3:
            is_real = reply.real_positions(states.shape[:2])[..., None]
            return [states.where(is_real, 0).sum(1) / is_real.sum(1).clamp(min=1)]
        return [states.flatten(2).mean(2) if states.dim() > 3 else torch.atleast_2d(states)]

    def score(self, expected: list[Tensor], actual: list[Tensor]) -> Score:
        cosines = (
            1 if torch.equal(a, e) else float(torch.cosine_similarity(a, e, 0).nan_to_num(0))
            for a, e in zip(actual, expected, strict=True)
        )
        return Score(sum(min(max(each, 0), 1) for each in cosines), len(expected))

    def lines(self, answer: list[Tensor]) -> list[str]:
        return [
            f"an embedding of {len(row)} values, of length {row.norm():.4g}:"
            f" {' '.join(f'{x:.4g}' for x in row[:_SHOWN_VALUES].tolist())} ..."
            for row in answer
        ]

    def difference(self, expected: list[Tensor], actual: list[Tensor]) -> str:
        return ""


def _named_embeddings(outputs: Mapping[str, Tensor]) -> list[Tensor]:
    pattern = r"\w*embed(s|dings?)"
    return [t for name, t in outputs.items() if re.fullmatch(pattern, name) and t.dim() == 2]
