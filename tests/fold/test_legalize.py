"""Rewrites that the target's constraints call for."""

import pytest
import torch
from torch import nn, randn

from npucc_targets.constraints import MaxRank
from npucc_targets.loading import load_target
from support import Net, assert_matches, compile_exact, fresh, host_operators, operators, stateless


@pytest.fixture
def limited(monkeypatch):
    """Gives aries-rb a limit on the rank of some operators, or of all."""

    def limit(rank, *kinds):
        aries = load_target("aries-rb")
        constraint = MaxRank(kind="max-rank", limit=rank, ops=kinds, basis="assumed")
        target = aries.model_copy(update={"constraints": (*aries.constraints, constraint)})
        monkeypatch.setattr("npucc.driver.launch.load_target", lambda name: target)

    return limit


def all_on_npu(model, *inputs):
    model = model if isinstance(model, nn.Module) else stateless(model)
    artifact = compile_exact(model.eval(), *inputs, strict=True)
    assert not host_operators(artifact)
    assert_matches(artifact, model, *fresh(inputs))
    return artifact


def test_a_matrix_unit_that_takes_rank_2(limited):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), randn(2, 3, 4)
    assert operators(all_on_npu(model, x)) == {"linear": 2}
    limited(2, "linear", "matmul")
    assert operators(all_on_npu(model, x)) == {"linear": 2, "reshape": 2}
    assert operators(all_on_npu(torch.matmul, x, randn(4, 5)))["matmul"] == 1


@pytest.mark.parametrize("shape", [(5, 3, 2, 4, 4), (1, 3, 4, 9, 12)])
def test_a_patch_embedding_conv3d(limited, shape):
    limited(4, "conv")
    artifact = all_on_npu(nn.Conv3d(3, 6, (2, 4, 4), stride=(2, 4, 4)), randn(shape))
    assert "conv" not in operators(artifact)


def test_an_overlapping_conv3d_stays_on_the_host_with_the_limit(limited):
    limited(4, "conv")
    (node,) = compile_exact(nn.Conv3d(3, 6, 2).eval(), randn(1, 3, 4, 4, 4)).report.nodes
    assert "rank at most 4, and one has rank 5 (assumed)" in node.reason.text


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(2, 2, 3, 2, 3, 5).permute(0, 1, 3, 2, 4, 5).reshape(8, 9, 5),
        lambda x: x.view(2, 2, 3, 2, 3, 5).permute(5, 3, 1, 4, 2, 0).reshape(20, 18),
        lambda x: (x.view(2, 2, 3, 2, 3, 5) * torch.arange(5.0)).softmax(2).flatten(2),
        lambda x: x.view(2, 2, 3, 6, 5)[:, :, 1:].sum(3),
        lambda x: x.repeat_interleave(2, 1),
    ],
)
def test_high_ranks(limited, function):
    limited(4)
    assert all_on_npu(function, randn(2, 6, 6, 5)).report.summary.npu_segments == 1


@pytest.mark.parametrize("rows", [[2, 3, 4], [0, 5], list(range(0, 100, 2))])
def test_masked_scatter_with_a_known_span(rows):
    mask = torch.zeros(1, 100, 1, dtype=torch.bool)
    mask[0, rows] = True
    model = Net(lambda m, x, y: x.masked_scatter(m.mask.expand_as(x), y), mask=mask)
    assert "masked_scatter" not in operators(all_on_npu(model, randn(1, 100, 3), randn(60, 3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.reciprocal(),
        lambda x, y: x.floor(),
        torch.maximum,
        torch.minimum,
        lambda x, y: torch.maximum(x, torch.tensor(0.5)),
        lambda x, y: x[[2, 0, 1]],
        lambda x, y: x.unfold(1, 2, 1),
    ],
)
def test_unlisted_operators_have_exact_rewrites(function):
    artifact = all_on_npu(function, randn(3, 3), randn(3, 3))
    odd = torch.tensor(
        [[float("nan"), float("inf"), -0.0], [-2.5, 3, 1e-30], [1, -float("inf"), 2]]
    )
    assert_matches(artifact, stateless(function), odd, odd.T.clone(), tolerance=0)


@pytest.mark.parametrize(("shape", "dim"), [((3, 11), -1), ((8, 2, 3), 0), ((2, 1), 1)])
def test_cumsum(shape, dim):
    all_on_npu(lambda x: x.cumsum(dim), randn(shape))


def test_cumsum_keeps_an_infinity_out_of_earlier_sums():
    artifact = all_on_npu(lambda x: x.cumsum(0), randn(3))
    assert artifact(torch.tensor([1, 2, -torch.inf])).tolist() == [1, 3, -torch.inf]


@pytest.mark.parametrize("size", [1, 5, 16])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("left", [False, True])
def test_a_solve_with_a_unit_triangle(size, upper, left):
    def solve(a, b):
        return torch.linalg.solve_triangular(a / 4, b, upper=upper, left=left, unitriangular=True)

    all_on_npu(solve, randn(2, size, size), randn(size, size))


def test_any_other_solve_counts_as_matrix_work_on_the_host():
    model = stateless(lambda a, b: torch.linalg.solve_triangular(a, b, upper=True))
    summary = compile_exact(model, randn(4, 4), randn(4, 3)).report.summary
    assert (summary.macs, summary.npu_mac_share) == (24, 0)


@pytest.mark.parametrize("places", [[2, 0, 1], [3, 3, 0], [1, 1, 1]])
def test_index_add_at_known_places(places):
    all_on_npu(lambda x, y: x.index_add(0, torch.tensor(places), y), randn(4, 2), randn(3, 2))
