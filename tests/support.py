"""Helpers that the tests share."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn

import npucc
from npucc.interp.pytree import named_tensors


class Net(nn.Module):
    """A model from a function `forward(net, *inputs)`. Tensors among `parts` become buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_buffer = isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter)
            (self.register_buffer if is_buffer else self.__setattr__)(name, part)
        self.train(False)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def stateless(function):
    return Net(lambda _, *inputs: function(*inputs))


def on_host(x):
    """An operator that no target has."""
    return torch.special.i0e(x)


def compile_exact(model, *args, **options):
    """Unquantized, with every legal operator on the NPU."""
    return npucc.compile(model, args, **{"quant": "none", "allocator": "greedy", **options})


def fresh(inputs):
    return tuple(torch.randn_like(x) if x.is_floating_point() else x.clone() for x in inputs)


def assert_same(actual, expected, tolerance=1e-5):
    actual, expected = named_tensors(actual), named_tensors(expected)
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_matches(artifact, model, *args, tolerance=1e-5):
    actual = artifact(*copy.deepcopy(args))
    with torch.no_grad():
        assert_same(actual, model(*args), tolerance)


def check(model, *args, tolerance=1e-5, **options):
    """Compile, compare with eager on fresh inputs, and count the resulting operators by kind."""
    model = model if isinstance(model, nn.Module) else stateless(model)
    artifact = compile_exact(model, *args, **options)
    assert "W103" not in codes(artifact.report), artifact.report.diagnostics
    for _ in range(2):
        assert_matches(artifact, model, *fresh(args), tolerance=tolerance)
    return operators(artifact)


def operators(artifact):
    return Counter(node.op for node in artifact.report.nodes)


def host_operators(artifact):
    return {node.op for node in artifact.report.nodes if node.device == "host"}


def codes(holder):
    return [diagnostic.code for diagnostic in holder.diagnostics]


def failure_of(code, function, /, *args, **kwargs):
    """The diagnosed error that the call raises, which must have this code first."""
    with pytest.raises(npucc.NpuccError) as caught:
        function(*args, **kwargs)
    assert codes(caught.value)[0] == code, str(caught.value)
    return caught.value


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def compile_quantized(model, *args, quant="w8a8", samples=8, **options):
    """With every legal operator on the NPU, calibrated on other inputs like the example.

    So an error that is measured on the example is held out. One sample is the example itself.
    """
    model = model if isinstance(model, nn.Module) else stateless(model)
    calibration = [args] if samples == 1 else [fresh(args) for _ in range(samples)]
    options = {"allocator": "greedy", "calibration": calibration, **options}
    return npucc.compile(model.eval(), args, quant=quant, **options)


def error_on(artifact, model, *args):
    with torch.no_grad():
        return relative_error(artifact(*args), model(*args))


def by_module(artifact):
    return {node.module: node for node in artifact.report.nodes}
