"""Each metric on answers whose agreement is known."""

import pytest
import torch
import torch.nn.functional as F

from npucc.data.items import Piece
from npucc.data.preprocessor import Preprocessor
from npucc.metrics.base import Reply
from npucc.metrics.registry import named_metric
from support import failure_of


def score(name, expected, actual, **arguments):
    metric = named_metric(name, Preprocessor())
    answers = (metric.decode([Reply(Piece(arguments), each)]) for each in (expected, actual))
    return metric.score(*answers)


def choosing(*classes):
    return 5.0 * F.one_hot(torch.tensor(classes), 4)


def test_top_1():
    assert score("Top1", choosing(0, 1, 2, 3), choosing(0, 1, 2, 0)).agreement == 0.75
    toss_up = score("top-1", torch.tensor([[1, 0.99]]), torch.tensor([[0.99, 1]]))
    assert (toss_up.agreement, toss_up.lenient) == (0, 1)


def test_labels_leave_padding_out():
    answers = choosing(0, 1, 2, 3)[None], choosing(0, 3, 0, 0)[None]
    assert score("labels", *answers, attention_mask=torch.tensor([[1, 1, 0, 0]]))[:2] == (1, 2)


def test_labels_of_pixels():
    expected = choosing(0, 1, 2, 3).T.reshape(1, 4, 2, 2)
    assert score("labels", expected, expected.mT)[:2] == (2, 4)


def test_a_transcript_ignores_timing():
    spoken = choosing(1, 1, 0, 2, 3, 0)[None]
    assert score("transcript", spoken, choosing(0, 1, 2, 2, 0, 3)[None])[:2] == (3, 3)
    assert score("transcript", spoken, choosing(1, 0, 0, 0, 3, 0)[None])[:2] == (2, 3)


def test_an_embedding_is_the_mean_of_real_tokens():
    expected, actual = torch.tensor([[[[1.0, 0], [9, 9]]], [[[3, 4], [-9, 0]]]])
    found = score("embedding", expected, actual, attention_mask=torch.tensor([[1, 0]]))
    assert found.agreement == pytest.approx(0.6)


def box(left=0, chance=0.9, label=1):
    return [left, 0, left + 10, 10, chance, label]


@pytest.mark.parametrize(
    ("expected", "actual", "f1"),
    [
        ([box()], [box(left=3)], 1),
        ([box()], [box(left=4)], 0),
        ([box()], [box(label=2)], 0),
        ([box(), box(50)], [box()], 2 / 3),
        ([box()], [box(), box(1)], 2 / 3),
        ([box(chance=0.52)], [box(chance=0.41)], 1),
        ([box(chance=0.52)], [box(chance=0.39)], 0),
        ([box(), box(50, 0.45)], [box()], 1),
        ([box(chance=0.1)], [box(50, 0.2)], 1),
    ],
)
def test_detections(expected, actual, f1):
    for pair in ((expected, actual), (actual, expected)):
        assert score("detections", *map(torch.tensor, pair)).agreement == pytest.approx(f1)


def test_outputs_that_a_metric_cannot_read():
    failure = failure_of("E001", score, "detections", torch.ones(1, 9), torch.ones(1, 9))
    assert "--metric file.py:function" in str(failure)
    assert "top-1" in str(failure_of("E001", named_metric, "accuracy", Preprocessor()))


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("(expected == actual).float().mean()", 0.5),
        ("(3, 4)", 0.75),
        ("True", 1),
        ("50", "returned 50"),
        ("None", "returned None"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_the_users_own_function(body, outcome, tmp_path):
    (tmp_path / "own.py").write_text(f"def same(expected, actual):\n    return {body}\n")
    arguments = f"{tmp_path / 'own.py'}:same", torch.tensor([1, 2]), torch.tensor([1, 3])
    if isinstance(outcome, str):
        assert outcome in str(failure_of("E005", score, *arguments))
    else:
        assert score(*arguments).agreement == outcome
