import re
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import randn

from npucc.fold import passes
from npucc.fold.activations import self_gated_activation
from npucc.fold.rewriter import FoldContext, Rule, apply_rules
from npucc_ir import ops
from npucc_ir.text import parse_graph, print_graph
from npucc_ir.verifier import InvalidGraphError
from npucc_targets.loading import load_target
from support import assert_matches, check, compile_exact, failure_of, operators, stateless


def two_silus(x, y):
    return x * x.sigmoid(), y * y.sigmoid()


def test_a_rule_that_raises_costs_one_warning_and_still_fires_elsewhere(monkeypatch):
    def faulty(b, op, *operands):
        replacement = self_gated_activation.rewrite(b, op, *operands)
        return 1 // 0 if operands[0].shape == (2,) else replacement

    monkeypatch.setitem(passes.PASSES, "fuse", [Rule("faulty", (ops.Mul,), faulty)])
    model = stateless(two_silus)
    artifact = compile_exact(model, randn(2), randn(3))
    (warning,) = artifact.report.diagnostics
    assert (warning.code, warning.nodes) == ("W103", ("mul_0",))
    assert "faulty raised ZeroDivisionError" in warning.message
    assert operators(artifact) == {"sigmoid": 1, "mul": 1, "silu": 1}
    assert_matches(artifact, model, randn(2), randn(3))


def test_a_replacement_of_the_wrong_type_is_not_applied():
    text = "input %x : f32[2]\n%relu_0 = relu(%x) : f32[2]\noutput %relu_0\n"
    graph, context = parse_graph(text), FoldContext(load_target("aries-rb"))
    assert not apply_rules(
        graph, [Rule("bad", (ops.Relu,), lambda b, op, x: b.unsqueeze(x, 0))], context
    )
    assert print_graph(graph) == text
    assert "other types" in context.warnings()[0].message


def test_rules_that_undo_each_other_stop():
    graph = parse_graph("input %x : f32[2]\n%y = relu(%x)\noutput %y")
    again = Rule("again", (ops.Relu,), lambda b, op, x: b(op, x))
    assert apply_rules(graph, [again], FoldContext(load_target("aries-rb")))
    assert len(graph.nodes) == 1


def test_a_fold_can_be_disabled():
    options = {"disable_fold": ["self-gated-activation", "gated-mlp"]}
    assert check(two_silus, randn(2), randn(3), **options) == {"sigmoid": 2, "mul": 2}
    failure = failure_of("E001", compile_exact, stateless(two_silus), disable_fold="rms_norm")
    assert "did you mean rms-norm" in str(failure)


def test_the_graph_after_each_pass_can_be_dumped_and_parsed(tmp_path):
    compile_exact(stateless(two_silus), randn(2), randn(3), dump_ir=tmp_path / "ir")
    dumps = {
        path.stem: parse_graph(path.read_text()) for path in sorted((tmp_path / "ir").iterdir())
    }
    assert list(dumps) == ["00-import", "01-clean-up", "02-fuse", "03-refine", "04-legalize"]
    assert [len(graph.nodes) for graph in dumps.values()] == [4, 4, 2, 2, 2]


WEIGHT, GAIN = randn(4, 4, generator=torch.Generator().manual_seed(1)), torch.linspace(-1, 2, 4)
KEEP = torch.ones(4, 4).tril().bool()
# Each maps two cubes to a cube. All axes have one size, so a mistaken axis gives no type error.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b.tanh(),
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a * 0.5,
    lambda a, b: 1 + a,
    lambda a, b: -a,
    lambda a, b: a * GAIN,
    lambda a, b: a * GAIN[:, None],
    lambda a, b: a + GAIN,
    lambda a, b: a @ WEIGHT,
    lambda a, b: a @ b.mT * 0.25,
    lambda a, b: a.softmax(-1) @ b,
    lambda a, b: a.softmax(1) @ b,
    lambda a, b: (a @ b).masked_fill(~KEEP, -1e9).softmax(-1) @ a,
    lambda a, b: a - b.mean(-1, keepdim=True),
    lambda a, b: a * (b.square().mean(-1, keepdim=True) + 0.1).rsqrt(),
    lambda a, b: a * (b.square().mean(-1) + 0.1).rsqrt(),
    lambda a, b: a * (b.abs() + 1).reciprocal(),
    lambda a, b: a * WEIGHT + torch.cat([-b[..., 2:], b[..., :2]], -1) * WEIGHT.T,
    lambda a, b: torch.cat([a[:1], b[1:]]),
    lambda a, b: torch.cat([a[:, 2:], b[:, :2]], 1),
    lambda a, b: torch.stack([a[..., 0::2], b[..., 1::2]], -1).flatten(-2),
    lambda a, b: torch.cat([a.mT[:2], b.mT[2:]]),
    lambda a, b: a.permute(2, 0, 1),
    lambda a, b: a.transpose(0, 1),
    lambda a, b: a.reshape(2, 2, 16).transpose(0, 1).reshape(4, 4, 4),
    lambda a, b: a[:, ::2].repeat_interleave(2, 1),
    lambda a, b: a[:, :1].expand(4, 4, 4) + b[1],
    lambda a, b: a[[3, 1, 1, 0]],
    lambda a, b: a.double().float(),
    lambda a, b: torch.maximum(a, b),
    lambda a, b: torch.where(KEEP, a, b),
]


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.sampled_from(STEPS), st.integers(0, 2), st.integers(0, 2)),
        min_size=2,
        max_size=10,
    )
)
def test_folding_random_graphs_keeps_their_values(program):
    def forward(x, y):
        cubes = [y, x]
        for step, first, second in program:
            a, b = (cubes[-1 - back % len(cubes)].contiguous() for back in (first, second))
            cubes.append(step(a, b))
        return cubes[-1], cubes[len(cubes) // 2]

    torch.manual_seed(0)
    check(forward, randn(4, 4, 4), randn(4, 4, 4), tolerance=2e-3)


def test_the_manual_lists_every_fold():
    manual = (Path(__file__).parents[2] / "docs" / "folds.md").read_text()
    rows = re.findall(r"^\| (`.*?`) \|", manual, re.MULTILINE)
    assert sorted(re.findall(r"[\w-]+", " ".join(rows))) == sorted(passes.fold_names())


def test_no_stage_recurses_on_depth():
    def forward(x):
        constant, signs = GAIN[:2], WEIGHT[0, :2].sign()
        for _ in range(sys.getrecursionlimit()):
            x, constant = x.t().sin(), constant * signs
        return x * constant

    assert check(forward, randn(2, 2))["sin"] == sys.getrecursionlimit()


def test_running_out_of_fuel_is_a_warning_that_names_the_rules(monkeypatch):
    monkeypatch.setitem(
        passes.PASSES, "fuse", [Rule("again", (ops.Relu,), lambda b, op, x: b(op, x))]
    )
    model = stateless(torch.relu)
    artifact = compile_exact(model, randn(2))
    (warning,) = artifact.report.diagnostics
    assert (warning.code, "with again still firing" in warning.message) == ("W105", True)
    assert_matches(artifact, model, randn(2))


def test_running_out_of_rounds_is_one_too(monkeypatch):
    monkeypatch.setitem(passes._WHOLE_GRAPH, "restless", lambda graph: True)
    (warning,) = compile_exact(stateless(torch.relu), randn(2)).report.diagnostics
    assert (warning.code, "--disable-fold restless" in warning.help) == ("W105", True)


def test_a_pass_that_breaks_the_graph_is_caught_at_once(monkeypatch):
    def reverse(graph):
        first = graph.nodes[0]
        graph.erase(first)
        graph.insert(first)

    monkeypatch.setitem(passes._WHOLE_GRAPH, "planted", reverse)
    with pytest.raises(InvalidGraphError, match="before it is defined"):
        compile_exact(stateless(lambda x: x.sin().cos()), randn(2))
