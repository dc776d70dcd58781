"""A `--metric` function for FastestDet, whose one output is a grid of raw predictions.

npucc verify m.nxq fastestdet.onnx --inputs PHOTOS --metric tools/fastestdet.py:detections

Each cell has objectness, four box terms and 80 class probabilities. The decoding follows the
model's own, and the two sets of boxes are matched as the `detections` metric matches them.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from npucc.metrics.detections import SLACK, THRESHOLD, Boxes, matches, overlaps

_SAME_OBJECT = 0.45  # the overlap from which the weaker of two boxes of a class is dropped


def detections(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> tuple[float, float]:
    score = matches(*(_decoded(*each.values()) for each in (expected, actual)))
    return score.agreeing, score.answers


def _decoded(output: Tensor) -> Boxes:
    (grid,) = output
    chances, classes = grid[5:].max(0)
    scores = grid[0].clamp(min=0) ** 0.6 * chances.clamp(min=0) ** 0.4
    cells = torch.stack(torch.meshgrid(*map(torch.arange, scores.shape[::-1]), indexing="xy"))
    centres = (cells + grid[1:3].tanh()) / torch.tensor(scores.shape[::-1]).view(2, 1, 1)
    halves = grid[3:5].sigmoid() / 2
    corners = torch.cat([centres - halves, centres + halves]).flatten(1).T
    scores, classes = scores.flatten(), classes.flatten()

    kept: list[int] = []
    for n in scores.argsort(descending=True)[: (scores >= THRESHOLD - SLACK).sum()].tolist():
        is_near = overlaps(corners[n, None], corners[kept])[0] > _SAME_OBJECT
        if not (is_near & (classes[kept] == classes[n])).any():
            kept.append(n)
    return Boxes(corners[kept], scores[kept], classes[kept])
