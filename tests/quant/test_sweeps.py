"""What makes calibration fast changes neither its result nor which failure it reports."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from npucc.quant import float_binding, quantizer
from npucc.quant.resources import open_resources
from support import Net, compile_quantized


def residual(net, x):
    skipped = net.a(x)
    y = (net.c(net.b(skipped.relu()).relu()) + skipped).relu()
    return net.e(F.gelu(net.d(y))) + y


@pytest.mark.parametrize("quant", ["w8a8", "auto"])
def test_reusing_an_operands_memory_changes_no_byte(quant, tmp_path, monkeypatch):
    model = Net(residual, **{name: nn.Conv2d(32, 32, 3, padding=1) for name in "abcde"})
    data, path = [(randn(1, 32, 16, 16),) for _ in range(8)], tmp_path / "m.nxq"
    compile_quantized(model, *data[0], quant=quant, calibration=data, output=path)
    in_place = path.read_bytes()
    monkeypatch.setattr(float_binding, "_IN_PLACE", {})
    compile_quantized(model, *data[0], quant=quant, calibration=data, output=path)
    assert path.read_bytes() == in_place


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(512,), (3, 512), (2, 5, 512), (2, 1, 5, 512)])
def test_a_large_linear_layer_with_any_strides(shape, has_bias):
    x, weight = randn(*shape[:-1], 1024)[..., ::2], randn(512, 8200).T
    bias = randn(8200) if has_bias else None
    expected = F.linear(x, weight, bias)
    torch.testing.assert_close(float_binding.linear(x, weight, bias), expected, atol=1e-3, rtol=0)


def fail(name, after=0.0):
    time.sleep(after)
    raise ValueError(name)


def test_the_first_samples_failure_counts_though_it_comes_last(tmp_path):
    with open_resources(0, 3, "cpu", tmp_path) as resources:
        assert resources.each(abs, range(-9, 0)) == [*range(9, 0, -1)]
        with pytest.raises(ValueError, match=r"^0$"):
            resources.each(lambda n: fail(n, after=0.05 * (n == 0)), range(9))


def test_the_first_jobs_failure_counts_though_it_comes_last(tmp_path):
    def run():
        with open_resources(0, 2, "cpu", tmp_path) as resources, resources.beside() as start:
            for n in range(3):
                start(lambda n=n: fail(n, after=0.05 * (n == 0)), False)

    with pytest.raises(ValueError, match=r"^0$"):
        run()


@pytest.mark.parametrize(("quant", "is_same"), [("w4a16", True), ("w8a8", False)])
def test_a_large_model_is_smoothed_on_fewer_samples_only_at_8_bits(quant, is_same, monkeypatch):
    model = Net(lambda m, x: m.fc(m.norm(x)), norm=nn.LayerNorm(64), fc=nn.Linear(64, 64))
    data = [(randn(16, 64),) for _ in range(32)]
    options = {"quant": quant, "calibration": data, "smoothquant": True, "smoothing_alpha": 0.5}
    as_small = compile_quantized(model, *data[0], **options)
    monkeypatch.setattr(quantizer, "affordable_calls", lambda graph: 1)
    as_large = compile_quantized(model, *data[0], **options)
    assert torch.equal(as_small(*data[0]), as_large(*data[0])) == is_same
