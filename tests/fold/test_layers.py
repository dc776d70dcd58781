"""Norms, activations, linear layers and convolutions."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from support import Net, check, compile_exact

SLOPE = math.sqrt(2 / math.pi)


def parameter(*shape):
    return nn.Parameter(randn(shape))


def upcast_then_weight(m, x):
    wide = x.float()
    return m.w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def weight_then_downcast(m, x):
    wide = x.float()
    normed = wide * (wide.square().mean(-1, keepdim=True) + 1e-6) ** -0.5
    return (normed * (1 + m.w.float())).type_as(x)


def divided(m, x):
    return x / (1e-5 + (x * x).sum(-1, keepdim=True) / 8).sqrt() * m.w


@pytest.mark.parametrize("form", [upcast_then_weight, weight_then_downcast, divided])
def test_rms_norm(form):
    assert check(Net(form, w=parameter(8)), randn(3, 8)) == {"rms_norm": 1}


@pytest.mark.parametrize("form", [upcast_then_weight, weight_then_downcast])
def test_rms_norm_keeps_its_rounding_in_bfloat16(form):
    model = Net(form, w=parameter(64)).bfloat16()
    assert check(model, randn(9, 64).bfloat16(), tolerance=0) == {"rms_norm": 1}


def test_an_l2_norm_is_a_scaled_rms_norm():
    kinds = check(lambda x: x * ((x * x).sum(-1, keepdim=True) + 0.5).rsqrt(), randn(8, 8))
    assert kinds == {"rms_norm": 1, "mul": 1}


def test_layer_norm():
    def forward(m, x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) / (x.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt() * m.w + m.b

    assert check(Net(forward, w=parameter(8), b=parameter(1, 8)), randn(3, 8)) == {"layer_norm": 1}


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: x.square().mean(0, keepdim=True).rsqrt(),
        lambda x: x.square().mean(1).rsqrt(),
        lambda x: x.pow(4).mean(1, keepdim=True).rsqrt(),
        lambda x: x.T.square().mean(1, keepdim=True).rsqrt(),
    ],
)
def test_other_statistics_are_no_rms_norm(scale):
    assert "rms_norm" not in check(lambda x: x * scale(x), randn(8, 8))


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
        (lambda x: x * (1 + torch.erf(x * 0.70710678)) / 2, "gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.044715 * x**3))), "gelu"),
        (lambda x: x * (0.5 + 0.5 * torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu"),
        (lambda x: x * torch.sigmoid(1.702 * x), "gelu"),
        (lambda x: torch.sigmoid(x) * x, "silu"),
        (lambda x: x * F.softplus(x).tanh(), "mish"),
    ],
)
def test_activations(form, kind):
    assert check(form, randn(50)) == {kind: 1}


@pytest.mark.parametrize(
    "form",
    [
        lambda x: 0.5 * x * (1 + torch.erf(x / 1.4)),
        lambda x: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.04 * x**3))),
        lambda x: 0.5 * x * (2 + torch.erf(x / math.sqrt(2))),
    ],
)
def test_other_constants_are_no_gelu(form):
    assert "gelu" not in check(form, randn(50))


def test_gated_mlp():
    model = Net(lambda m, x: F.silu(m.gate(x)) * m.up(x), gate=nn.Linear(4, 6), up=nn.Linear(4, 6))
    assert check(model, randn(3, 4)) == {"linear": 2, "glu": 1}


@pytest.mark.parametrize(
    "form",
    [
        lambda m, x: x @ m.w + m.b,
        lambda m, x: torch.addmm(m.b, x, m.w),
        lambda m, x: m.b + F.linear(x, m.w.T) * m.b,
    ],
)
def test_linear(form):
    assert check(Net(form, w=parameter(4, 6), b=parameter(6)), randn(3, 4)) == {"linear": 1}


def test_a_bias_for_each_row_is_no_linear_bias():
    model = Net(lambda m, x: x @ m.w + m.b, w=parameter(4, 4), b=parameter(4, 1))
    assert check(model, randn(4, 4)) == {"linear": 1, "add": 1}


def trained_norm():
    norm = nn.BatchNorm2d(6)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


@pytest.mark.parametrize(
    "conv",
    [lambda: nn.Conv2d(4, 6, 3, bias=False), lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2)],
)
def test_convolution_with_batch_norm(conv):
    model = nn.Sequential(conv(), trained_norm()).eval()
    assert sum(check(model, randn(2, 4, 5, 5)).values()) == 1
    (node,) = compile_exact(model, randn(2, 4, 5, 5)).report.nodes
    assert (node.module, node.fused_modules, node.folds) == ("0", ["1"], ["conv-batch-norm"])


def test_a_convolution_that_others_use_keeps_its_batch_norm():
    model = Net(
        lambda m, x: m.norm(y := m.conv(x)) + y, conv=nn.Conv2d(4, 6, 1), norm=trained_norm()
    )
    assert check(model, randn(1, 4, 3, 3)) == {"conv": 1, "batch_norm": 1, "add": 1}


@pytest.mark.parametrize(("axis", "fused"), [(1, 1), ((0, 1), 0)])
def test_log_softmax_by_hand(axis, fused):
    def by_hand(x):
        shifted = x - x.amax(1, keepdim=True)
        return shifted - shifted.exp().sum(axis, keepdim=True).log()

    assert check(by_hand, torch.randn(3, 5))["log_softmax"] == fused


def test_indexing_a_table_is_an_embedding_that_counts_from_the_end():
    model = Net(lambda net, ids: net.table[ids], table=nn.Parameter(torch.randn(7, 4)))
    assert check(model, torch.tensor([[0, -1, 6, -7]])) == {"embedding": 1}
