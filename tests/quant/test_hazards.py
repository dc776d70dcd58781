"""Tensors that one scale can't hold: each kind, in several axes and behind reshapes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import npucc
from support import Net, codes, compile_quantized, host_operators, relative_error

SCHEMES = pytest.mark.parametrize("quant", ["w8a8", "w8a16", "auto"])
# Each rearranges a [rows, columns] result, and the second function undoes that.
LAYOUTS = pytest.mark.parametrize(
    ("there", "back"),
    [
        (lambda y: y, lambda y, _: y),
        (lambda y: y.T[None], lambda y, _: y[0].T),
        (lambda y: y.flatten(), lambda y, rows: y.view(rows, -1)),
        (lambda y: y.unflatten(0, (4, -1)).permute(2, 0, 1), lambda y, _: y.flatten(1).T),
    ],
    ids=["plain", "transposed", "flat", "permuted"],
)


def compiled(model, *args, quant, **options):
    artifact = compile_quantized(model, *args, quant=quant, samples=32, **options)
    assert artifact.report.summary.npu_mac_share > 0.99
    return artifact


def reasons(artifact):
    return " ".join(n.reason.text for n in artifact.report.nodes if n.device == "host")


def detector(ending):
    return Net(
        lambda m, x: ending(m.box(x), m.classes(x)), box=nn.Linear(16, 4), classes=nn.Linear(16, 80)
    )


@SCHEMES
@LAYOUTS
def test_class_ids_come_out_whole(quant, there, back):
    def ending(boxes, logits):
        scores, ids = logits.sigmoid().max(-1, keepdim=True)
        return there(torch.cat([boxes * 300, scores, ids.float()], -1))

    model, x = detector(ending), randn(64, 16)
    artifact = compiled(model, x, quant=quant)
    actual, expected = back(artifact(x), 64), back(model(x), 64)
    assert torch.equal(actual[:, 5], actual[:, 5].round())
    assert (actual[:, 5] == expected[:, 5]).float().mean() > 0.85
    torch.testing.assert_close(actual[:, 4], expected[:, 4], atol=0.03, rtol=0)
    assert "whole numbers" in reasons(artifact)


@SCHEMES
@pytest.mark.parametrize(
    "whole",
    [
        lambda y: (y > 0).float().sum(-1),
        lambda y: (y * 300).floor()[:, 0],
        lambda y: y.topk(3).indices.float() * 7 + 1,
        lambda y: torch.stack([y[:, 0], y.argmax(-1).to(y.dtype)])[1],
        lambda y: torch.where(y[:, 0] > 0, y.argmax(-1).float(), -1.0),
    ],
    ids=["count", "floor", "arithmetic", "stacked", "or none"],
)
def test_other_whole_numbers(quant, whole):
    model, x = Net(lambda m, x: whole(m.fc(x)), fc=nn.Linear(16, 300)), randn(64, 16)
    actual = compiled(model, x, quant=quant)(x)
    assert torch.equal(actual, actual.round())


@SCHEMES
@LAYOUTS
@pytest.mark.parametrize("by", ["constant", "weights"])
def test_scores_survive_beside_boxes(quant, there, back, by):
    def ending(boxes, logits):
        return there(torch.cat([boxes * 2000 if by == "constant" else boxes, logits.sigmoid()], 1))

    model, x = detector(ending), randn(64, 16)
    model.box.weight.data *= 2000 if by == "weights" else 1
    actual, expected = back(compiled(model, x, quant=quant)(x), 64), back(model(x), 64)
    torch.testing.assert_close(actual[:, 4:], expected[:, 4:], atol=0.02, rtol=0)
    assert relative_error(actual[:, :4], expected[:, :4]) < 0.03


@SCHEMES
@LAYOUTS
@pytest.mark.parametrize("by", ["constant", "weights"])
def test_channels_of_one_layer_in_different_units(quant, there, back, by):
    units = torch.tensor([5000.0, 5000, 1, 1, 1, 0.1])
    gain = units if by == "constant" else torch.tensor(1.0)
    model = Net(lambda m, x: there(m.fc(x) * m.gain), fc=nn.Linear(16, 6, bias=False), gain=gain)
    model.fc.weight.data *= (units / gain)[:, None]
    x = randn(64, 16)
    actual, expected = back(compiled(model, x, quant=quant)(x), 64), back(model(x), 64)
    assert max(map(relative_error, actual.T, expected.T)) < 0.05


@SCHEMES
@LAYOUTS
@pytest.mark.parametrize("sentinel", [-1e9, 1e9, -torch.inf, torch.finfo().min])
@pytest.mark.parametrize("how", ["fill", "add"])
def test_a_sentinel_in_an_output(quant, there, back, sentinel, how):
    def forward(m, x, legal):
        if how == "fill":
            return there(m.fc(x).masked_fill(~legal, sentinel))
        return there(m.fc(x) + torch.where(legal, 0, sentinel))

    model, x, legal = Net(forward, fc=nn.Linear(16, 32)), randn(8, 16), torch.rand(8, 32) < 0.6
    artifact = compiled(model, x, legal, quant=quant)
    actual, expected = back(artifact(x, legal), 8), back(model(x, legal), 8)
    assert relative_error(actual[legal], expected[legal]) < 0.03
    torch.testing.assert_close(actual[~legal], expected[~legal], rtol=1e-3, atol=0)


@SCHEMES
@pytest.mark.parametrize(
    "guarded",
    [
        lambda y, mask: F.normalize(y * mask, dim=1),
        lambda y, mask: F.normalize((y * mask).T, dim=0).T,
        lambda y, mask: y * mask / ((y * mask).sum(1, keepdim=True) + 1e-8),
        lambda y, mask: y * mask * ((y * mask).square().sum(1, keepdim=True) + 1e-12).rsqrt(),
        lambda y, mask: y * mask / mask.clamp(min=1e-9),
    ],
    ids=["normalize", "other axis", "plus epsilon", "rsqrt", "clamped"],
)
@pytest.mark.parametrize("is_inner", [False, True])
def test_a_guarded_division_of_a_row_of_zeros(quant, guarded, is_inner):
    model = Net(
        lambda m, x, mask: m.last(guarded(m.fc(x).relu(), mask)),
        fc=nn.Linear(16, 64),
        last=nn.Linear(64, 64, bias=False) if is_inner else nn.Identity(),
    )
    x, mask = randn(32, 16), torch.ones(32, 1)
    data = [(randn(32, 16), mask.clone()) for _ in range(32)]
    artifact = compiled(model, x, mask, quant=quant, calibration=data)
    mask[16:] = 0
    assert relative_error(artifact(x, mask), model(x, mask)) < 0.1


def tone():
    wave = torch.sin(torch.arange(2048) * (0.05 + torch.rand(1))) * (0.1 + 0.5 * torch.rand(1))
    return (wave + 0.003 * randn(2048))[None]


def power_by_convolution(m, x):
    real, imaginary = F.conv1d(x[:, None], m.basis[:, None], stride=64).chunk(2, 1)
    return real * real + imaginary * imaginary


def power_by_product(m, x):
    parts = (x.view(1, -1, 128) @ m.basis.T).unflatten(-1, (2, 32))
    return parts.pow(2).sum(-2).transpose(1, 2)


def power_by_fourier(m, x):
    return torch.fft.rfft(x.view(1, -1, 128) * m.basis[0])[..., 1:33].abs().transpose(1, 2)


@SCHEMES
@pytest.mark.parametrize("power", [power_by_convolution, power_by_product, power_by_fourier])
@pytest.mark.parametrize(
    "log",
    [
        lambda p: (p + 1e-10).log(),
        lambda p: p.clamp(min=1e-10).log10(),
        torch.log,
        lambda p: p**0.3,
    ],
)
def test_a_log_spectrum(quant, power, log):
    angles = 2 * torch.pi * torch.arange(1, 33)[:, None] * torch.arange(128) / 128
    basis = torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(128)
    model = Net(lambda m, x: m.body(log(power(m, x))), basis=basis, body=nn.Conv1d(32, 12, 3))
    data, x = [tone() for _ in range(32)], tone()
    artifact = compile_quantized(model, x, quant=quant, calibration=data)
    assert artifact.report.nodes[-1].device != "host"
    assert relative_error(artifact(x), model(x)) < 0.05


def test_the_dry_run_knows_what_the_structure_shows():
    def ending(boxes, logits):
        return torch.cat([boxes.sigmoid() * 640, logits.sigmoid()], 1)

    model, x = detector(ending), randn(64, 16)
    dry = npucc.compile(model, (x,), quant="w8a8", allocator="greedy", dry_run=True)
    whole = compiled(model, x, quant="w8a8")
    assert [n.device for n in dry.report.nodes] == [n.device for n in whole.report.nodes]
    assert "concat" in host_operators(dry)
    assert "different range" in reasons(dry)
    assert not host_operators(npucc.compile(model, (x,), quant="none", allocator="greedy"))
    pinned = compiled(model, x, quant="w8a8", pin={"concat": "npu"})
    assert "concat" not in host_operators(pinned)


def test_ordinary_graphs_stay_on_the_npu():
    def forward(m, x):
        joined = torch.cat([m.a(x).relu(), m.b(x).tanh()], 1)
        return m.last(F.layer_norm(joined, (32,)) / 3).softmax(-1)

    model = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16), last=nn.Linear(32, 8))
    assert not host_operators(compiled(model, randn(64, 16), quant="w8a8"))


def test_a_few_huge_channels_between_layers_get_scales_of_their_own(tmp_path):
    def sample():
        x = randn(256, 16)
        x[:, 0] = torch.eye(256)[0]  # only the first token has it, as in a language model
        return x

    layers = {"first": nn.Linear(16, 64), "second": nn.Linear(16, 64), "last": nn.Linear(64, 8)}
    model = Net(lambda m, x: m.last(F.rms_norm(m.first(x) + m.second(x).tanh(), (64,))), **layers)
    model.first.weight.data[7] = 3e4 * torch.eye(16)[0]
    data, x, errors = [sample() for _ in range(8)], sample(), {}
    for is_on in (True, False):
        artifact = compiled(model, x, quant="w8a16", calibration=data, channel_scales=is_on)
        artifact.save(tmp_path / "m.nxq")
        errors[is_on] = relative_error(npucc.load(tmp_path / "m.nxq")(x), model(x))
    assert errors[True] < 0.1 < 0.2 < errors[False]


class Leaky(nn.Module):
    """A state that grows for a while, as a trained cell's does."""

    def __init__(self, layout):
        super().__init__()
        self.into, self.gate, self.out = nn.Linear(8, 32), nn.Linear(8, 32), nn.Linear(32, 4)
        self.layout = layout
        self.train(False)

    def forward(self, x, state):
        new = state.reshape(1, 32) * (0.95 + self.gate(x).tanh() / 30) + self.into(x).tanh() + 0.5
        return self.out(new), new.reshape(self.layout)


def drift(artifact, model, layout):
    ours = theirs = torch.zeros(layout)
    actual, expected = [], []
    for x in randn(60, 1, 8):
        (y, ours), (wanted, theirs) = artifact(x, ours), model(x, theirs)
        actual, expected = [*actual, y], [*expected, wanted]
    return relative_error(torch.cat(actual), torch.cat(expected))


@pytest.mark.parametrize("layout", [(1, 32), (2, 16, 1)])
@pytest.mark.parametrize("data", ["none", "zeros", "stream"])
def test_state_that_is_fed_back(layout, data):
    model, first = Leaky(layout), (randn(1, 8), torch.zeros(layout))
    samples = [first]
    for _ in range(63):
        state = model(*samples[-1])[1].detach() if data == "stream" else first[1]
        samples.append((randn(1, 8), state))
    calibration = None if data == "none" else samples
    artifact = compiled(model, *first, quant="auto", calibration=calibration)
    assert drift(artifact, model, layout) < 0.02
    assert ("W305" in codes(artifact.report)) == (data != "stream")


@pytest.mark.parametrize("activation", [F.gelu, F.silu, F.mish, F.hardswish, torch.sigmoid])
def test_no_codes_are_spent_where_an_activation_is_flat(activation):
    model = Net(
        lambda m, x: m.last(activation(m.first(x).view(8, 8, -1))),
        first=nn.Linear(16, 64),
        last=nn.Linear(64, 8, bias=False),
    )
    model.first.bias.data[:8] = -500
    x = randn(64, 16)
    artifact = compiled(model, x, quant="w8a8")
    assert codes(artifact.report) == []
    assert relative_error(artifact(x), model(x)) < 0.08


def test_places_in_time_get_no_scales_of_their_own():
    def click(place):
        x = 1e-3 * randn(1, 1, 4000)
        x[..., place] = 10
        return x

    model = nn.Sequential(nn.Conv1d(1, 16, 1, bias=False), nn.LeakyReLU(), nn.Conv1d(16, 4, 1))
    artifact = compiled(model, click(0), quant="w8a16", calibration=[*map(click, range(8))])
    assert relative_error(artifact(x := click(3000)), model(x)) < 0.01


def test_a_state_of_unlike_parts_is_taken_apart_on_the_host():
    def forward(m, x, state):
        hidden = (m.into(x) + m.again(state[..., 0])).tanh()
        return m.out(hidden), torch.stack([hidden, state[..., 1] + 2], -1)

    model = Net(forward, into=nn.Linear(8, 32), again=nn.Linear(32, 32), out=nn.Linear(32, 4))
    data = [(randn(1, 8), torch.zeros(1, 32, 2)) for _ in range(64)]
    artifact = compiled(model, *data[0], quant="w8a16", calibration=data)
    assert {"slice", "concat"} <= host_operators(artifact)
    assert drift(artifact, model, (1, 32, 2)) < 0.01


@SCHEMES
@pytest.mark.parametrize("size", [8, 64])
def test_a_table_of_divisors_that_spans_decades(quant, size):
    def forward(m, places):
        return m.last((m.first(places) / m.periods).sin())

    periods = 10000 ** torch.linspace(0, 1, size)
    model = Net(forward, first=nn.Linear(1, 1), last=nn.Linear(size, 8), periods=periods)
    model.first.weight.data.fill_(2)
    x = randn(64, 1)
    assert "div" in host_operators(artifact := compiled(model, x, quant=quant))
    assert relative_error(artifact(x), model(x)) < (0.06 if quant == "w8a8" else 0.03)
