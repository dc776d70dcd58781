"""In-place operators, views, and state."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, randn, tensor

import npucc
from support import Net, assert_matches, check, compile_exact, failure_of, stateless

VIEWS = [
    lambda t: t,
    lambda t: t[1:],
    lambda t: t[..., ::2],
    lambda t: t[-1] if t.dim() > 1 and len(t) else t,
    lambda t: t.transpose(0, -1),
    lambda t: t.unsqueeze(1),
    lambda t: t.movedim(0, -1),
    lambda t: t.reshape(-1),  # a view or a copy, as the strides decide
    lambda t: t.contiguous(),
    lambda t: t.chunk(2)[-1],
    lambda t: t.diagonal() if t.dim() > 1 else t,
    lambda t: t.detach(),
    lambda t: t.to(torch.float32),
]
WRITES = [
    lambda t: t.mul_(-2),
    lambda t: t.zero_(),
    lambda t: t.copy_(t.flip(0)),
    lambda t: t.add_(t.sum().double()),
    lambda t: t.masked_fill_(t > 0, 3),
    lambda t: F.relu(t, inplace=True),
    lambda t: torch.sin(t.clone(), out=t),
]


@settings(max_examples=120)
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(VIEWS + WRITES)), max_size=8))
def test_any_series_of_views_and_writes(steps):
    def forward(x):
        tensors = [x * 1]
        for choice, step in steps:
            tensors.append(step(tensors[-1 - choice % len(tensors)]))
        return tensors

    model = stateless(forward)
    assert_matches(compile_exact(model, randn(4, 4, 3)), model, randn(4, 4, 3))


def _assigns(x):
    y = x.new_zeros(4, 5)
    y[tensor([0, 2])] = x[:2]
    y[:, tensor([4, 1])] += x[:, :2]
    y[y < -1] = 0.5
    y[1, 1::2] = x[3, 3]
    return y


def _changes_shape(x):
    y = x + 1
    view = y[0]
    y.t_().unsqueeze_(0).add_(1)
    return y, view


def _writes_complex_pairs(x):
    y = x[:, :4].clone()
    torch.view_as_complex(y.view(4, 2, 2)).mul_(1j)
    return y


def _assigns_data(x):
    y = x + 1
    y.data = y.data[:2] * 2
    return y


def _resizes_out(x):
    return torch.cat([x, x], out=torch.empty(0))


@pytest.mark.parametrize(
    "function", [_assigns, _changes_shape, _writes_complex_pairs, _assigns_data, _resizes_out]
)
def test_writes(function):
    assert check(function, randn(4, 5))


def test_a_write_to_an_input_reaches_the_caller():
    example, x = torch.ones(3), torch.ones(3)
    artifact = compile_exact(stateless(lambda x: x[:2].add_(1) * 2), example)
    assert example.tolist() == [1, 1, 1]
    assert artifact(x).tolist() == [4, 4]
    assert x.tolist() == [2, 2, 1]


def _in_place(m, x):
    return m.total.add_(x) * 1


def _rebinding(m, x):
    m.total = m.total + x
    return m.total


def _through_data(m, x):
    m.total.data = m.total.data + x
    return m.total * 1


@pytest.mark.parametrize("forward", [_in_place, _rebinding, _through_data])
def test_a_changed_buffer_is_state(forward, tmp_path):
    model = Net(forward, total=tensor([10.0]))
    artifact = compile_exact(model, torch.ones(1))
    assert [artifact(torch.ones(1)).item() for _ in range(3)] == [11, 12, 13]
    artifact.save(tmp_path / "state.nxq")
    assert npucc.load(tmp_path / "state.nxq")(torch.ones(1)).item() == 11
    assert model.total.item() == 10


def test_a_refused_call_leaves_state_alone():
    model = Net(lambda m, x: m.total.add_(1) * (1 if x.sum() > 0 else 2), total=torch.zeros(1))
    artifact = compile_exact(model, torch.ones(1))
    failure_of("E502", artifact, -torch.ones(1))
    assert artifact(torch.ones(1)).item() == 1


def test_state_that_python_reads_is_guarded():
    model = Net(lambda m, x: x * int(m.step.add_(1)), step=tensor(0))
    artifact = compile_exact(model, torch.ones(1))
    assert artifact(torch.ones(1)).item() == 1
    assert "step" in str(failure_of("E502", artifact, torch.ones(1)))


def test_state_that_grows_is_refused():
    def forward(m, x):
        m.history = torch.cat([m.history, x])
        return m.history.sum()

    model = Net(forward, history=torch.zeros(1))
    assert "history" in str(failure_of("E102", compile_exact, model, torch.ones(1)))


def test_a_write_to_memory_that_two_buffers_share_is_refused():
    whole = torch.zeros(4)
    model = Net(lambda m, x: m.part.add_(x).sum() + m.whole, whole=whole, part=whole[:2])
    assert "shares memory" in str(failure_of("E102", compile_exact, model, torch.ones(2)))


def test_later_changes_to_the_model_leave_the_artifact_alone():
    model, x = nn.Linear(2, 2).eval(), randn(2)
    artifact, expected = compile_exact(model, x), model(x)
    nn.init.zeros_(model.weight)
    torch.testing.assert_close(artifact(x), expected)


def test_a_deep_copy_is_a_tensor_of_its_own():
    def forward(x):
        y = x + 1
        kept = copy.deepcopy({"y": y})
        return y.mul_(2), kept["y"]

    assert check(forward, randn(3)) == {"add": 1, "mul": 1}
