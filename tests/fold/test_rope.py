import pytest
import torch
from torch import cat, randn, stack

from support import check, compile_exact, stateless


def halves(x):
    return cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)


def by_chunks(x, cos, sin):
    a, b = x.chunk(2, -1)
    return sin * cat([b.neg(), a], -1) + cos * x


def by_roll(x, cos, sin):
    return x * cos + x.roll(4, -1) * torch.tensor([-1.0] * 4 + [1.0] * 4) * sin


def by_flip(x, cos, sin):
    return x * cos - x.unflatten(-1, (4, 2)).flip(-1).flatten(-2) * sin


def by_unbind(x, cos, sin):
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return x * cos + stack([-odd, even], -1).flatten(-2) * sin


def by_index(x, cos, sin):
    return x * cos + x[..., [4, 5, 6, 7, 0, 1, 2, 3]] * sin


def parts_joined(x, cos, sin):
    a, b, cos, sin = x[..., :4], x[..., 4:], cos[:, :4], sin[:, :4]
    return cat([a * cos - b * sin, b * cos + a * sin], -1)


def parts_stacked(x, cos, sin):
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos[:, :4], sin[:, :4]
    return stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def parts_selected(x, cos, sin):
    pairs, cos, sin = x.unflatten(-1, (4, 2)), cos[:, :4], sin[:, :4]
    turned = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
    return stack(turned, -1).flatten(-2)


def complex_product(x, angles, _):
    turns = torch.polar(torch.ones_like(angles[:, :4]), angles[:, :4])[None, None]
    return torch.view_as_real(torch.view_as_complex(x.reshape(1, 2, 5, 4, 2)) * turns).flatten(3)


def partial(x, cos, sin):
    part = x[..., :4]
    return cat([part * cos[:, :4] + halves(part) * sin[:, :4], x[..., 4:]], -1)


def partial_at_the_end(x, cos, sin):
    kept, part = x.split([2, 6], -1)
    return cat([kept, part * cos[:, :6] + halves(part) * sin[:, :6]], -1)


def partial_by_parts(x, cos, sin):
    a, b, cos, sin = x[..., :2], x[..., 2:4], cos[:, :2], sin[:, :2]
    return cat([a * cos - b * sin, b * cos + a * sin, x[..., 4:]], -1)


FORMS = [by_chunks, by_roll, by_flip, by_unbind, by_index, parts_joined, parts_stacked]
FORMS += [parts_selected, complex_product, partial, partial_at_the_end, partial_by_parts]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_one_op_on_the_whole_tensor(form):
    inputs = randn(1, 2, 5, 8), randn(5, 8), randn(5, 8)
    assert check(form, *inputs)["rope"] == 1
    nodes = compile_exact(stateless(form), *inputs).report.nodes
    touching_x = [node.op for node in nodes if node.operands[0].startswith("f32[1,2,5,")]
    assert touching_x == ["rope"]


@pytest.mark.parametrize(
    "rotate",
    [
        lambda x: cat([-x[..., 5:], x[..., :5]], -1),
        lambda x: cat([-x[..., 4:, :], x[..., :4, :]], -2),
        lambda x: halves(x.flip(-2)),
    ],
)
def test_other_pairings_are_declined_with_a_reason(rotate):
    def almost(x, cos, sin):
        return x * cos + rotate(x) * sin

    inputs = randn(2, 8, 8), randn(8, 8), randn(8, 8)
    assert "rope" not in check(almost, *inputs)
    last = compile_exact(stateless(almost), *inputs).report.nodes[-1]
    assert "paired neither" in last.declined_folds["rope"]


@pytest.mark.parametrize("halves", [(slice(0, 2), slice(2, 4)), (slice(0, 4, 2), slice(1, 4, 2))])
def test_halves_written_into_a_buffer(halves):
    def forward(x, cos, sin):
        result, (low, high) = torch.empty_like(x), (x[..., half] for half in halves)
        result[..., halves[0]] = low * cos - high * sin
        result[..., halves[1]] = low * sin + high * cos
        return result

    kinds = check(forward, randn(2, 5, 4), randn(5, 2), randn(5, 2))
    assert (kinds["rope"], kinds["mul"]) == (1, 0)
