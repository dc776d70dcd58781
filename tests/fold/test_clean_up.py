import pytest
import torch
from torch import nn, randn

from support import Net, check, compile_exact, on_host, operators, stateless


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.double().float(), {}),
        (lambda x: x.double().half(), {"cast": 1}),
        (lambda x: (x > 0).float().long(), {"compare": 1, "cast": 1}),
        (lambda x: x.half().float(), {"cast": 2}),
        (lambda x: x.long().bool(), {"cast": 2}),
        (lambda x: x * (x + 9).reciprocal(), {"add": 1, "div": 1}),
        (lambda x: x.exp() + x.exp(), {"exp": 1, "add": 1}),
        (lambda x: x.view(-1).view(3, 8).unsqueeze(0).reshape(4, 6), {}),
        (lambda x: x.view(2, 2, 6).permute(2, 0, 1).permute(1, 2, 0).flatten(0, 1), {}),
        (lambda x: x[1:][::2], {"slice": 1}),
        (lambda x: torch.cat(x.split([1, 2, 3], 1), 1), {}),
        (lambda x: torch.cat([x, x.exp()])[:4] * 1 + 0, {}),
        (lambda x: x + torch.arange(6.0).cos().cumsum(0), {"add": 1}),
        (lambda x: x[torch.arange(1, 3)], {"slice": 1}),
        (lambda x: x.max(1).values, {"reduce_max": 1, "reshape": 1}),
    ],
)
def test_clean_up(function, expected):
    assert check(function, randn(4, 6)) == expected


def test_float_round_trips_go_only_on_request():
    model = stateless(lambda x: (x.half().float(), x.int().float()))
    artifact, x = compile_exact(model, randn(4), drop_float_round_trips=True), randn(4) * 9
    assert operators(artifact) == {"cast": 2}
    assert torch.equal(artifact(x)[0], x)
    assert torch.equal(artifact(x)[1], x.trunc())


def test_random_numbers_are_neither_merged_nor_precomputed():
    artifact = compile_exact(stateless(lambda x: x + torch.rand(9) - torch.rand(9)), randn(9))
    first, second = artifact(torch.zeros(9)), artifact(torch.zeros(9))
    assert first.abs().sum() > 0
    assert not torch.equal(first, second)


def test_constant_folding_has_a_growth_cap():
    def forward(x):
        steps = torch.arange(2000.0)
        return x * (steps[:, None] - steps)

    artifact = compile_exact(stateless(forward), randn(1))
    assert artifact._file.tensor_bytes < 20_000
    assert "would grow" in artifact.report.nodes[0].declined_folds["constant-folding"]


def test_equal_constants_are_stored_once_and_unused_ones_never():
    def forward(m, x):
        return on_host(m.a(x)) @ m.a.weight.T + m.twin(x)

    layers = {name: nn.Linear(64, 64, bias=False) for name in ("a", "twin", "unused")}
    layers["twin"].load_state_dict(layers["a"].state_dict())
    assert compile_exact(Net(forward, **layers), randn(1, 64))._file.tensor_bytes == 64 * 64 * 4
