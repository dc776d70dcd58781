"""The metric of detectors: the F1 of matches between two sets of boxes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import networkx as nx
import torch
from torch import Tensor

from npucc.data.items import Frame
from npucc.metrics.base import Metric, Reply, Score, main_output

THRESHOLD = 0.5
SLACK = 0.1  # a detection over the threshold may match one that is this far under it
_OVERLAP = 0.5  # the least intersection over union


class Boxes(NamedTuple):
    """Detections, down to `SLACK` under the threshold."""

    corners: Tensor  # left, top, right and bottom
    scores: Tensor
    classes: Tensor


def matches(expected: Boxes, actual: Boxes) -> Score:
    """Pair detections one to one. The agreement is 2 TP / (2 TP + FP + FN)."""
    lost, added, paired = _unmatched(expected, actual)
    return Score(2 * paired, 2 * paired + len(lost) + len(added))


def _unmatched(expected: Boxes, actual: Boxes) -> tuple[list[int], list[int], int]:
    """The detections over the threshold that are lost, those that are new, and the pairs' count."""
    theirs, ours = ((each.scores >= THRESHOLD).tolist() for each in (expected, actual))
    fits = (overlaps(expected.corners, actual.corners) >= _OVERLAP) & (
        expected.classes[:, None] == actual.classes
    )
    pairs: nx.Graph[tuple[str, int]] = nx.Graph()
    for a, b in fits.nonzero().tolist():
        if theirs[a] or ours[b]:  # the weight is how many detections the pair accounts for
            pairs.add_edge(("expected", a), ("actual", b), weight=theirs[a] + ours[b])
    chosen = nx.max_weight_matching(pairs)
    taken = {end for pair in chosen for end in pair}
    lost, added = (
        [n for n, counts in enumerate(over) if counts and (side, n) not in taken]
        for side, over in (("expected", theirs), ("actual", ours))
    )
    return lost, added, len(chosen)


def overlaps(a: Tensor, b: Tensor) -> Tensor:
    """The intersection over union of each pair of boxes."""
    inner = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
    shared = inner.clamp(min=0).prod(-1)
    areas = [(each[:, 2:] - each[:, :2]).clamp(min=0).prod(-1) for each in (a, b)]
    return (shared / (areas[0][:, None] + areas[1] - shared)).nan_to_num(0)


class Detections(Metric[list[Boxes]]):
    name = "detections"

    def is_meant_for(self, outputs: Mapping[str, Tensor]) -> bool:
        return {"logits", "pred_boxes"} <= outputs.keys()

    def decode(self, replies: Sequence[Reply]) -> list[Boxes]:
        return [boxes for reply in replies for boxes in self._by_row(reply)]

    def _by_row(self, reply: Reply) -> Iterator[Boxes]:
        outputs, frame = {n: t.float() for n, t in reply.tensors.items()}, reply.piece.frame
        first = main_output(outputs)
        if self.is_meant_for(outputs):
            found = self._by_processor(outputs, frame.size if frame else (1, 1))
        elif {"boxes", "scores", "labels"} <= outputs.keys():
            parts = (outputs[name] for name in ("boxes", "scores", "labels"))
            batched = (each if outputs["boxes"].dim() == 3 else each[None] for each in parts)
            found = list(map(Boxes, *batched))
        elif first is not None and first.dim() in (2, 3) and first.shape[-1] == 6:
            batch = first if first.dim() == 3 else first[None]
            found = [Boxes(rows[:, :4], rows[:, 4], rows[:, 5]) for rows in batch]
        else:
            wanted = "boxes, scores and labels, or rows of four corners, a score and a class"
            raise self._cannot_read(outputs, wanted)
        for corners, scores, classes in found[:1] if frame else found:  # a picture fills all rows
            kept = scores >= THRESHOLD - SLACK
            yield Boxes(_in_picture(corners[kept], frame), scores[kept], classes[kept].long())

    def _by_processor(self, outputs: Mapping[str, Tensor], size: tuple[int, int]) -> list[Boxes]:
        decode = getattr(self._preprocessor.image_processor, "post_process_object_detection", None)
        if decode is None:
            raise self._cannot_read(outputs, "the image processor that decodes them")
        sizes = [size[::-1]] * len(outputs["logits"])
        found = decode(SimpleNamespace(**outputs), threshold=THRESHOLD - SLACK, target_sizes=sizes)
        return [Boxes(each["boxes"], each["scores"], each["labels"]) for each in found]

    def score(self, expected: list[Boxes], actual: list[Boxes]) -> Score:
        return Score.total(map(matches, expected, actual))

    def _named(self, boxes: Boxes, number: int) -> str:
        return f"{self._label(int(boxes.classes[number]))} {boxes.scores[number]:.2f}"

    def lines(self, answer: list[Boxes]) -> list[str]:
        lines = [
            f"{self._named(boxes, n)} at {', '.join(f'{x:.4g}' for x in boxes.corners[n].tolist())}"
            for boxes in answer
            for n in boxes.scores.argsort(descending=True).tolist()
            if boxes.scores[n] >= THRESHOLD
        ]
        return lines or [f"nothing is detected with a score of {THRESHOLD} or more"]

    def difference(self, expected: list[Boxes], actual: list[Boxes]) -> str:
        changes = []
        for theirs, ours in zip(expected, actual, strict=True):
            lost, added, _ = _unmatched(theirs, ours)
            changes += [f"lost {self._named(theirs, n)}" for n in lost]
            changes += [f"new {self._named(ours, n)}" for n in added]
        return ", ".join(changes[:3])


def _in_picture(corners: Tensor, frame: Frame | None) -> Tensor:
    """Turn corners in the input's pixels into the picture's."""
    if frame is None:
        return corners
    (width, height), (left, top, right, bottom) = frame
    zoom = torch.tensor([(right - left) / width, (bottom - top) / height] * 2)
    return corners * zoom + torch.tensor([left, top] * 2)
