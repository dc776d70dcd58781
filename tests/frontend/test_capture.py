"""Models compile as they were written."""

import functools
from collections import namedtuple
from dataclasses import dataclass

import einops
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import npucc
from support import (
    Net,
    assert_matches,
    check,
    codes,
    compile_exact,
    failure_of,
    host_operators,
    on_host,
    stateless,
)


@torch.fx.wrap
def clipped(x):
    return x.clamp(max=0.5) if x.shape[0] > 1 else x


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) + 1

    return wrapper


class Decorated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    @logged
    @torch.no_grad()
    def forward(self, x, gain=2.0, *, shift=None):
        return clipped(self.fc(x)) * gain + (0 if shift is None else shift)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat(x.split([1, 3], 1)[::-1], 1).repeat(2, 1, 3),
        lambda x: einops.reduce(einops.rearrange(x, "(a b) c -> b a c", a=2), "b a c -> c", "max"),
        lambda x: einops.repeat(x, "a b -> a (b n)", n=2),
        lambda x: torch.einsum("ab,cb->ca", x, x),
        lambda x: x[x.argmax(0), x[:4].argmin(0)],
        lambda x: x.to(x.device, torch.float64).to("cpu").sin().type_as(x),
        lambda x: x.masked_scatter(x > 0, -x),
        lambda x: torch.where(x.long() == 0, x, 3),
        lambda x: torch.vmap(torch.dot)(x, x.flip(0)),
        lambda x: x.t().contiguous().view(-1) @ x.reshape(-1),
        lambda x: x.as_strided((3, 3), (1, 2), 1),
        lambda x: torch.fft.rfft(x).abs(),
        torch.compile(lambda x: x.sin() + 1, backend="eager"),
    ],
)
def test_spellings(function):
    assert check(function, randn(6, 4))


def test_decorated_forward_takes_its_arguments_either_way():
    model, x = Decorated().eval(), randn(2, 4)
    artifact = npucc.compile(model, (x, 3.0), {"shift": x}, quant="none")
    y = randn(2, 4)
    torch.testing.assert_close(artifact(gain=3.0, shift=x, x=y), model(y, 3.0, shift=x))
    assert "gain must be 3.0" in str(failure_of("E501", artifact, y, 2.0, shift=x))


def test_monkey_patched_forward():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval()
    model[1].forward = lambda x: x.tanh()
    assert check(model, randn(2, 4)) == {"linear": 1, "tanh": 1}


def test_fx_graph_module():
    traced = torch.fx.symbolic_trace(nn.Sequential(Net(lambda m, x: x), nn.Linear(4, 4))[1:])
    artifact = compile_exact(traced.eval(), randn(2, 4))
    assert [(node.op, node.module) for node in artifact.report.nodes] == [("linear", "1")]
    assert_matches(artifact, traced, randn(2, 4))


def test_torch_transformer_layer_avoids_its_fused_fast_path():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    kinds = check(layer, randn(2, 5, 16))
    assert (kinds["attention"], kinds["layer_norm"], kinds["linear"]) == (1, 2, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), Net(lambda _, x: x * 0.1))
    assert check(model.to(dtype).eval(), randn(3, 8, dtype=dtype), tolerance=0)["linear"] == 1


@pytest.mark.parametrize("cell", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_are_native(cell):
    model = cell(4, 6, num_layers=2, bidirectional=True, batch_first=True).eval()
    assert check(model, randn(2, 50, 4))[cell.__name__.lower()] == 4


def test_every_node_has_its_module_and_source_line():
    class Block(nn.Module):
        def forward(self, x):
            return F.relu(x)

    model = nn.Sequential(nn.Sequential(nn.Identity(), Block())).eval()
    (node,) = compile_exact(model, randn(2)).report.nodes
    line = Block.forward.__code__.co_firstlineno + 1
    assert node.module == "0.1"
    assert node.source.endswith(f"test_capture.py:{line}")
    assert not node.source.startswith("/")


def test_an_unconsumed_argument_sends_the_call_to_the_host_by_name():
    model = stateless(lambda a, b: a.div(b, rounding_mode="trunc"))
    artifact = compile_exact(model, randn(5), randn(5))
    assert "rounding_mode='trunc'" in artifact.report.nodes[0].reason.text
    assert_matches(artifact, model, randn(5), randn(5))


def test_matrix_work_left_on_the_host_counts():
    model = Net(
        lambda m, x: m.lstm(m.fc(x))[0], fc=nn.Linear(8, 8), lstm=nn.LSTM(8, 8, proj_size=4)
    )
    artifact = compile_exact(model, randn(5, 1, 8))
    assert host_operators(artifact) == {"aten::lstm"}
    assert 0 < artifact.report.summary.npu_mac_share < 0.5


def test_result_structure():
    pair = namedtuple("pair", "left right")

    @dataclass
    class Boxes:
        corners: torch.Tensor
        label: str

    def forward(m, x):
        return {"z": [pair(x + 1, None)], "a": Boxes(x, "cat"), 3: (m.gain, 1.5, float("inf"))}

    model, x = Net(forward, gain=nn.Parameter(randn(2))), randn(2)
    result = compile_exact(model, x)(x)
    assert list(result) == ["z", "a", 3]
    assert torch.equal(result["z"][0].left, x + 1)
    assert result["z"][0].right is None
    assert (result["a"].label, result[3][1:]) == ("cat", (1.5, float("inf")))
    assert torch.equal(result[3][0], model.gain)


def test_one_tensor_passed_twice_is_two_inputs():
    model, x = stateless(lambda a, b: a - b), randn(3)
    assert_matches(compile_exact(model, x, x), model, randn(3), randn(3))


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_torch_are_left_as_they_were(fails):
    def forward(m, x):
        m.seen.append(x)
        m.last, m.calls = x, m.calls + 1
        m.fc.weight.data.mul_(2)
        m.total += x.sum()
        return m.fc(x) + torch.rand(1).item() + (1 // (not fails))

    model = Net(forward, fc=nn.Linear(2, 2), total=torch.zeros(()), seen=[], calls=0).train()
    x, weight = randn(2), model.fc.weight
    before, random_state = weight.detach().clone(), torch.get_rng_state()
    if fails:
        assert "ZeroDivisionError" in str(failure_of("E101", compile_exact, model, x))
    else:
        assert {"W102", "W104"} <= set(codes(compile_exact(model, x).report))
    assert model.fc.weight is weight
    assert torch.equal(weight, before)
    assert (model.total, model.seen, model.calls, model.training) == (0, [], 0, True)
    assert not hasattr(model, "last")
    assert not torch.compiler.is_compiling()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_tensor_cached_during_capture_still_works_afterwards():
    table = functools.cache(lambda n: torch.arange(n) * 2)
    model = stateless(lambda x: x + table(3))
    compile_exact(model, randn(3))
    assert table(3).tolist() == [0, 2, 4]
    assert torch.equal(model(torch.zeros(3)), torch.tensor([0.0, 2, 4]))
    assert check(model, randn(3))


def test_a_dry_run_needs_no_weights_and_colors_alike():
    def build():
        return Net(lambda m, x: m.b(on_host(m.a(x))), a=nn.Linear(512, 512), b=nn.Linear(512, 512))

    x = randn(512, 512)
    with torch.device("meta"):
        empty = build()
        dry = npucc.compile(empty, (x,), dry_run=True)
    assert dry.report.nodes == npucc.compile(build(), (x,)).report.nodes
    assert dry.report.summary.npu_segments == 2
    failure_of("E404", dry, x)
    message = str(failure_of("E103", npucc.compile, empty, (x,)))
    assert "a.weight has no data" in message or "a.bias has no data" in message


def test_a_failure_in_forward_names_its_place():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(5, 2)).eval()
    message = str(failure_of("E101", compile_exact, model, randn(2, 4)))
    assert "in 1  (" in message
    assert len(message.splitlines()) == 2


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_eight_bit_floats_are_rounded_to_on_the_host(dtype):
    model = Net(lambda m, x: x.to(dtype).float() @ m.stored.float(), stored=randn(4, 3).to(dtype))
    assert check(model, randn(2, 4)) == {"aten::_to_copy": 2, "linear": 1}
