"""The error on held-out samples, the warnings that rest on it, and their remedies."""

import re
import shlex
import warnings

import pytest
import torch
from torch import nn, randn

import npucc
from support import Net, codes, compile_quantized, error_on, fresh


def perceptron():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


def test_the_reported_error_is_that_of_unseen_samples():
    model, x = perceptron(), randn(16, 16)
    artifact = compile_quantized(model, x, samples=32)
    report = artifact.report.quantization
    assert (report.held_out, report.samples, report.checked_samples) == (True, 32, 8)
    unseen = sum(error_on(artifact, model, *fresh([x])) for _ in range(8)) / 8
    assert 1 / 1.5 < report.error / unseen < 1.5


@pytest.mark.parametrize("samples", [1, 3])
def test_too_few_samples_to_split_are_said_to_be_so(samples):
    report = compile_quantized(perceptron(), randn(4, 16), samples=samples).report
    assert (codes(report), report.quantization.held_out) == (["W303"], False)


@pytest.mark.parametrize("bad", [[0], [5], [31], [3, 17]])
def test_a_sample_that_spoils_the_ranges_is_named(bad):
    data = [randn(4, 16) * (255 if n in bad else 1) for n in range(32)]
    (warning,) = compile_quantized(perceptron(), data[1], calibration=data).report.diagnostics
    assert warning.code == "W304"
    assert sorted(map(int, re.findall(r"sample (\d+)", warning.message))) == bad
    without, with_them = map(float, re.findall(r"error of ([\d.]+)", warning.help))
    assert without < 0.15 < 0.5 < with_them


def spiky(size):
    def forward(m, x):
        return m.last((m.first(x) + m.spike) - m.spike * x.sign().abs())

    layers = {"first": nn.Linear(8, 8), "last": nn.Linear(8, 8, bias=False)}
    return Net(forward, spike=torch.eye(8)[0] * size, **layers)


@pytest.mark.parametrize(("size", "flag"), [(2e3, "--"), (1e6, "--ignore")])
def test_a_printed_remedy_gives_the_printed_result(size, flag):
    model, x = spiky(size), randn(16, 8)
    options = {"quant": "w8a8", "calibration": [fresh([x]) for _ in range(8)]}
    options["channel_scales"] = False
    (warning,) = compile_quantized(model, x, **options).report.diagnostics
    flags, promised = re.fullmatch(r"compile with (.*); .* error of (\S+)", warning.help).groups()
    assert flag in flags
    words = shlex.split(flags)
    for name, given in zip(words[::2], words[1::2], strict=True):
        name = name.removeprefix("--")
        options[name] = given if name == "quant" else [*options.get(name, ()), given]
    mended = compile_quantized(model, x, **options)
    assert codes(mended.report) == []
    assert mended.report.quantization.error == pytest.approx(float(promised), rel=0.01)
    assert error_on(mended, model, x) < 0.1


@pytest.mark.parametrize("quant", ["w8a8", "w8a16"])
@pytest.mark.parametrize("pin", [{}, {"0": "host"}])
def test_an_input_that_saturates_is_named(quant, pin, tmp_path):
    x = randn(4, 16)
    compile_quantized(perceptron(), x, quant=quant, samples=32, pin=pin).save(tmp_path / "m.nxq")
    artifact = npucc.load(tmp_path / "m.nxq")
    with warnings.catch_warnings(action="error"):
        artifact(x)
    with pytest.warns(npucc.SaturationWarning, match="input input spans") as caught:
        artifact(x * 255)
    assert caught[0].filename == __file__


def test_padding_counts_in_no_range_and_no_error():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layers = nn.Embedding(20, 16), perceptron()
            self.table.weight.data[0] = 1e4

        def forward(self, input_ids, attention_mask):
            return self.layers(self.table(input_ids).transpose(0, 1)).transpose(0, 1)

    def sentence():
        mask = torch.arange(12) < torch.randint(3, 12, (2, 1))
        return torch.randint(1, 20, (2, 12)) * mask, mask.long()

    model, (ids, mask) = Tagger().eval(), sentence()
    artifact = compile_quantized(model, ids, mask, calibration=[sentence() for _ in range(16)])
    assert codes(artifact.report) == []
    actual, expected = (each(ids, mask)[mask.bool()] for each in (artifact, model))
    assert (actual - expected).norm() < 0.05 * expected.norm()
