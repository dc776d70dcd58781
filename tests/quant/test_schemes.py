"""Every kind of op keeps its answer in integers, and awkward ranges do too."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import npucc
from models import builders
from support import (
    Net,
    by_module,
    codes,
    compile_quantized,
    error_on,
    failure_of,
    host_operators,
    on_host,
    relative_error,
)

LIMITS = {"w8a16": 0.02, "w8a8": 0.06, "w4a16": 0.2, "w4a8": 0.22, "auto": 0.06}


def recurrent(cls):
    return Net(lambda m, x: m.rnn(x)[0], rnn=cls(6, 8, bidirectional=True))


MODELS = {
    "convolutions": lambda: (
        nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU6(),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(8, 8, 3, groups=8),
            nn.ReLU(),
            nn.ConvTranspose2d(8, 4, 2, 2),
        ),
        (1, 3, 20, 20),
    ),
    "conv1d": lambda: (nn.Conv1d(4, 6, 3, dilation=2, padding=2), (2, 4, 11)),
    "conv3d": lambda: (nn.Conv3d(2, 4, 2), (1, 2, 4, 5, 5)),
    "transformer": lambda: (
        nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, activation="gelu"),
        (1, 9, 32),
    ),
    "lstm": lambda: (recurrent(nn.LSTM), (4, 2, 6)),
    "gru": lambda: (recurrent(nn.GRU), (4, 2, 6)),
    "activation as weight": lambda: (
        Net(lambda m, x: F.linear(x, m.fc(x)) + x @ x.T, fc=nn.Linear(8, 8)),
        (5, 8),
    ),
    "rows of a constant": lambda: (
        Net(
            lambda m, x: m.fc(m.table[torch.tensor([2, 0]) + (x[:, 0] > 100)] + x),
            fc=nn.Linear(8, 8),
            table=randn(4, 8),
        ),
        (2, 8),
    ),
    "around the host": lambda: (
        Net(lambda m, x: m.b(on_host(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 8)),
        (4, 8),
    ),
}


@pytest.mark.parametrize("quant", LIMITS)
@pytest.mark.parametrize("kind", MODELS)
def test_the_answer_is_kept_through_the_file(kind, quant, tmp_path):
    model, shape = MODELS[kind]()
    x = randn(shape)
    compile_quantized(model, x, quant=quant, output=tmp_path / "m.nxq")
    artifact = npucc.load(tmp_path / "m.nxq")
    assert artifact.report.summary.npu_mac_share == 1
    assert 0 < error_on(artifact, model, x) < LIMITS[quant]
    assert codes(artifact.report) == []
    assert [path.name for path in tmp_path.iterdir()] == ["m.nxq"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_float_types(dtype):
    model, x = MODELS["transformer"]()[0].to(dtype), randn(1, 9, 32, dtype=dtype)
    artifact = compile_quantized(model, x, quant="auto")
    assert artifact(x).dtype is dtype
    assert error_on(artifact, model, x) < 0.06


def test_a_mixture_of_experts():
    """Each token leaves two of the four experts out."""
    model = builders.decoder(
        "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    )
    inputs, *calibration = (builders.text_inputs(builders.words(1, 48)) for _ in range(9))
    artifact = npucc.compile(
        model, kwargs=inputs, quant="w8a16", allocator="greedy", calibration=calibration
    )
    assert "moe_linear" in {node.op for node in artifact.report.nodes} - host_operators(artifact)
    with torch.no_grad():
        expected = model(**inputs, output_router_logits=True)
    actual = artifact(**inputs).logits[0]
    # Rounding may rightly flip a near tie between the second and the third expert.
    ranked = torch.stack(expected.router_logits).sort(-1).values
    is_clear = ((ranked[..., 2] - ranked[..., 1]) > 0.1 * ranked.std()).all(0)
    assert is_clear.sum() > 16
    assert relative_error(actual[is_clear], expected.logits[0, is_clear]) < 0.06


def test_the_measured_error_is_the_artifacts_own():
    model, x = MODELS["transformer"]()[0], randn(1, 64, 32)
    artifact = compile_quantized(model, x, samples=1)
    assert artifact.report.quantization.error == pytest.approx(
        error_on(artifact, model, x), rel=0.25
    )


@pytest.mark.parametrize("quant", ["w8a8", "w8a16", "auto"])
@pytest.mark.parametrize("sentinel", [-math.inf, torch.finfo(torch.float32).min, -1e4])
def test_a_masks_sentinel_enters_no_range(sentinel, quant):
    mask = torch.full((5, 5), sentinel).triu(1)
    model = Net(lambda m, x: (m.q(x) @ x.T + m.mask).softmax(-1), q=nn.Linear(4, 4), mask=mask)
    x = randn(5, 4)
    artifact = compile_quantized(model, x, quant=quant)
    assert not artifact(x).triu(1).any()
    assert error_on(artifact, model, x) < 0.05


def test_padding_that_calibration_never_saw():
    model, ids = builders.decoder(), builders.words(1, 10)
    artifact = npucc.compile(model, kwargs=builders.text_inputs(ids), allocator="greedy")
    padded = {"input_ids": ids, "attention_mask": (torch.arange(10) > 2).long()[None]}
    assert relative_error(artifact(**padded).logits[:, 3:], model(**padded).logits[:, 3:]) < 0.06


@pytest.mark.parametrize("quant", LIMITS)
def test_dead_channels_keep_their_bias(quant):
    layer = nn.Linear(8, 4)
    with torch.no_grad():
        layer.weight[0], layer.weight[1], layer.bias[:2] = 0, 1e-30, -2.5
    x = randn(16, 8)
    torch.testing.assert_close(
        compile_quantized(layer, x, quant=quant)(x)[:, :2],
        torch.full((16, 2), -2.5),
        atol=0.03,
        rtol=0,
    )


@pytest.mark.parametrize("quant", LIMITS)
def test_scalars_and_empty_tensors(quant):
    model = Net(
        lambda m, x, none: (torch.cat([m.fc(none), m.fc(x)]) * x.amax(), x[:0]), fc=nn.Linear(4, 4)
    )
    x, none = randn(3, 4), randn(0, 4)
    full, empty = compile_quantized(model, x, none, quant=quant)(x, none)
    assert empty.shape == (0, 4)
    assert relative_error(full, model(x, none)[0]) < LIMITS[quant]


def test_state_is_calibrated_as_it_grows():
    def forward(m, x):
        m.total.add_(m.fc(x).abs())
        return m.total * 2

    model, x = Net(forward, fc=nn.Linear(4, 4), total=torch.zeros(2, 4)), randn(2, 4)
    artifact = compile_quantized(model, x, quant="w8a16", samples=12)
    with torch.no_grad():
        errors = [relative_error(artifact(x), model(x)) for _ in range(6)]
    assert max(errors) < 0.02


def test_a_wrecked_model_gets_a_warning_that_names_where():
    def forward(m, x):
        return m.last((m.first(x) + m.spike) - m.spike * x.sign().abs())

    model = Net(
        forward,
        first=nn.Linear(8, 8),
        last=nn.Linear(8, 8, bias=False),
        spike=torch.eye(8)[0] * 2e3,
    )
    x = randn(16, 8)
    (warning,) = compile_quantized(model, x).report.diagnostics
    assert (warning.code, warning.nodes[0]) == ("W302", "linear_0")
    assert "--override linear_0=a16" in warning.help
    assert codes(compile_quantized(model, x, quant="auto").report) == []


def test_small_outputs_beside_large_ones_count():
    layer, x = nn.Linear(8, 8, bias=False), randn(16, 8)
    layer.weight.data[:4] *= 500
    assert codes(compile_quantized(layer, x, channel_scales=False).report) == ["W302"]
    artifact = compile_quantized(layer, x, quant="auto", channel_scales=False)
    torch.testing.assert_close(artifact(x)[:, 4:], layer(x)[:, 4:], atol=0.05, rtol=0)


@pytest.mark.parametrize("part", ["weight", "bias"])
def test_a_weight_that_is_not_finite_is_named(part):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    getattr(model[1], part).data[0] = math.nan
    assert failure_of("E302", compile_quantized, model, randn(2, 4)).diagnostics[0].nodes == (
        "linear_1",
    )


def test_without_data_auto_stays_wide_and_warns():
    artifact = compile_quantized(nn.Linear(64, 64), randn(200, 64), quant="auto", calibration=None)
    assert codes(artifact.report) == ["W301"]
    assert by_module(artifact)[""].activation_bits == 16
    assert artifact.report.quantization.weights == {"nearest": 1}
