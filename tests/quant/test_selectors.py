"""Ignores, overrides and shared weights."""

import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import npucc
from models import builders
from support import Net, by_module, compile_quantized, error_on, failure_of, on_host


def stack():
    return nn.Sequential(
        nn.Conv1d(8, 8, 1),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)),
    )


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("3", ["linear_0", "linear_1"]),
        ("3.1", ["linear_1"]),
        ("1", ["conv_0"]),  # the batch norm that was folded into it
        ("3.*", ["linear_0", "linear_1"]),
        (r"re:.*\.0", ["linear_0"]),
        ("relu", ["relu_0"]),
        ("linear_1", ["linear_1"]),
    ],
)
def test_an_ignored_node_stays_on_the_host(selector, expected):
    report = compile_quantized(stack(), randn(1, 8, 8), ignore=selector, dry_run=True).report
    assert [
        n.name for n in report.nodes if (n.device, n.reason.kind) == ("host", "ignored")
    ] == expected
    assert [(s.option, s.selector, s.nodes) for s in report.selectors] == [
        ("ignore", selector, len(expected))
    ]


def test_what_is_ignored_is_computed_in_float():
    model, x = stack(), randn(1, 8, 8)
    assert error_on(compile_quantized(model, x, ignore="*"), model, x) < 1e-6


@pytest.mark.parametrize(
    "selector",
    ["model.vision_tower", "vision_tower", "re:vision_tower\\..*", "re:.*vision_tower.*"],
)
def test_the_checkpoints_spelling_and_the_loaded_models_agree(selector):
    model, inputs = builders.mistral3()
    report = npucc.compile(model, kwargs=inputs, ignore=selector, dry_run=True).report
    layers = [node for node in report.nodes if node.macs]
    assert [n.reason.kind == "ignored" for n in layers] == [
        "vision_tower" in n.module for n in layers
    ]


@pytest.mark.parametrize(
    "option",
    [{"ignore": "re:.vision_tower."}, {"override": "vision_towr=a16"}, {"pin": "vision_towr=host"}],
)
def test_a_selector_that_matches_nothing_is_an_error(option):
    model, inputs = builders.mistral3()
    failure = failure_of("E006", npucc.compile, model, kwargs=inputs, dry_run=True, **option)
    assert "did you mean vision_tower" in str(failure)


def test_a_later_override_wins_and_takes_effect():
    model, x = stack(), randn(1, 8, 8)
    artifact = compile_quantized(
        model, x, quant="w4a8", override=["*=w8a16", {"select": "3.1", "weight_bits": 4}]
    )
    bits = {path: (n.weight_bits, n.activation_bits) for path, n in by_module(artifact).items()}
    assert bits == {"0": (8, 16), "2": (None, 16), "3.0": (8, 16), "3.1": (4, 16)}
    assert error_on(compile_quantized(model, x, quant="w4a8", override="*=w8a16"), model, x) < 0.01


def test_auto_obeys_an_override():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4)))
    artifact = compile_quantized(
        model, randn(512, 128), quant="auto", samples=1, error_budget=9, override="1=a16"
    )
    assert [node.activation_bits for node in artifact.report.nodes] == [8, 16, 16, 8]


def tied():
    table, head = nn.Embedding(2048, 32), nn.Linear(32, 2048, bias=False)
    head.weight = table.weight
    return Net(
        lambda m, ids: (rows := m.table(ids), m.head(on_host(rows))),
        table=table,
        head=head,
        unused=nn.Linear(512, 512),
    )


def large_members(artifact, tmp_path):
    artifact.save(tmp_path / "m.nxq")
    members = zipfile.ZipFile(tmp_path / "m.nxq").infolist()
    return sorted(
        m.file_size
        for m in members
        if m.filename.startswith("tensors/") and m.file_size >= 2048 * 16
    )


@pytest.mark.parametrize(
    ("options", "bytes_a_weight", "table_error"),
    [
        ({}, [1], 0.03),
        ({"quant": "w4a16"}, [1], 0.03),
        ({"quant": "w4a16", "embedding_bits": 4}, [0.5], 0.5),
        ({"quant": "w4a16", "override": "head=w4"}, [0.5], 0.5),
        ({"ignore": "table"}, [1, 4], 0),
        ({"embedding_bits": "float"}, [1, 4], 0),
    ],
)
def test_a_tied_weight_is_stored_once_for_each_form(options, bytes_a_weight, table_error, tmp_path):
    model, ids = tied(), torch.tensor([[0, 7, 2047]])
    artifact = compile_quantized(model, ids, **options)
    assert large_members(artifact, tmp_path) == [2048 * 32 * each for each in bytes_a_weight]
    torch.testing.assert_close(artifact(ids)[0], model(ids)[0], rtol=0, atol=table_error)


@pytest.mark.parametrize("token", [-1, 2048])
def test_a_token_outside_a_quantized_table_is_refused(token):
    artifact = compile_quantized(tied(), torch.tensor([[1]]))
    assert "embedding" in str(failure_of("E503", artifact, torch.tensor([[token]])))


def test_a_layer_that_is_called_twice_is_rounded_once():
    model = Net(lambda m, x: m.fc(m.fc(x).tanh()), fc=nn.Linear(16, 16))
    x = randn(32, 16)
    artifact = compile_quantized(model, x, quant="w8a16")
    assert artifact.report.quantization.weights == {"gptq": 1}
    assert error_on(artifact, model, x) < 0.01


def test_weights_without_names_are_not_taken_for_each_other():
    first, second = (nn.Parameter(randn(8, 8)) for _ in range(2))
    model, x = Net(lambda _, x: F.linear(F.linear(x, first).tanh(), second)), randn(4, 8)
    artifact = compile_quantized(model, x, quant="w8a16", shapes=["4x8", "2x8"])
    assert error_on(artifact, model, x) < 0.03
