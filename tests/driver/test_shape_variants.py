import pytest
import torch
from torch import nn, randn

import npucc
from support import Net, assert_matches, compile_exact, compile_quantized, error_on, failure_of


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(2)
    ).eval()


def test_the_runtime_picks_the_variant(tmp_path):
    model = network()
    compile_exact(
        model,
        randn(1, 3, 8, 8),
        shapes=["1x3x8x8", {"input": (2, 3, 12, 6)}],
        output=tmp_path / "m.nxq",
    )
    artifact = npucc.load(tmp_path / "m.nxq")
    assert [entry.name for entry in artifact.report.entries] == ["input=1x3x8x8", "input=2x3x12x6"]
    assert_matches(artifact, model, randn(2, 3, 12, 6))
    assert_matches(artifact, model, randn(1, 3, 8, 8))
    assert "input=2x3x12x6" in str(failure_of("E501", artifact, randn(1, 3, 9, 9)))


def test_variants_share_quantized_weights_and_all_the_data():
    model, small, large = network(), randn(1, 3, 8, 8), randn(1, 3, 16, 16)
    artifact = compile_quantized(
        model, small, shapes=[small.shape, large.shape], calibration=iter([small, large] * 3)
    )
    first, second = (
        artifact._file.entry(name).manifest.weights for name in artifact._file.entry_names
    )
    assert list(first.values()) == list(second.values())
    assert max(error_on(artifact, model, x) for x in (small, large)) < 0.05


def test_variants_would_each_have_their_own_state():
    model = Net(lambda m, x: m.total.add_(x.sum()) * x, total=torch.zeros(()))
    assert "state" in str(failure_of("E001", compile_exact, model, randn(2), shapes=["2", "3"]))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"shapes": "inputs=1x3x8x8"}, "did you mean input?"),
        ({"shapes": "3x8x8"}, "can't become"),
        ({"shapes": "1x3x0x8"}, "greater than 0"),
        ({"shapes": "1x3x8x8", "max_context": 9}, "--max-context is for generating"),
    ],
)
def test_bad_shapes(options, said):
    assert said in str(failure_of("E001", compile_exact, network(), randn(1, 3, 8, 8), **options))
