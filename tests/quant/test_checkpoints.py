"""Checkpoints that are streamed, and those that llm-compressor has quantized."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn, randn

import npucc
from models import builders
from npucc.debug.parse import parse
from npucc.frontend.nir.file import write_nir
from npucc.frontend.sources.resolve import resolve
from npucc.options.config import Config
from npucc.quant import memory_budget, weight_rows
from support import by_module, compile_quantized, failure_of, relative_error


def test_the_bytes_depend_on_neither_shards_memory_nor_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_rows, "_ELEMENTS_AT_ONCE", 3000)
    model, inputs = builders.mistral3()
    model.save_pretrained(tmp_path / "model", max_shard_size="50KB")
    assert (
        set(resolve(tmp_path / "model", kwargs=inputs, weights="streamed").loaders)
        == dict(model.named_parameters()).keys()
    )
    calibration = [builders.with_other_content(inputs) for _ in range(3)]
    options = {"kwargs": inputs, "calibration": calibration, "allocator": "greedy"}
    for name, source, shared_out in [("a", model, (10**9, 1)), ("b", tmp_path / "model", (0, 3))]:
        monkeypatch.setattr("npucc.driver.job.split_memory", lambda *_, given=shared_out: given)
        npucc.compile(source, output=tmp_path / f"{name}.nxq", **options)
    assert (tmp_path / "a.nxq").read_bytes() == (tmp_path / "b.nxq").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.nxq", "b.nxq", "model"]


def test_a_limit_that_is_too_low_says_what_is_needed():
    failure = failure_of(
        "E303", compile_quantized, nn.Linear(512, 512), randn(2, 512), memory_limit="1MB"
    )
    assert "needs about" in str(failure)


def test_a_missing_gpu_is_reported_before_the_model_is_loaded(monkeypatch):
    monkeypatch.setattr(memory_budget.torch.cuda, "device_count", lambda: 0)
    assert "--device cuda" in str(
        failure_of("E303", npucc.compile, "example:none-such", device="cuda")
    )


def in_words(codes, bits):
    """As compressed-tensors packs them."""
    padded = nn.functional.pad(codes.long() + 2 ** (bits - 1), (0, -codes.shape[1] % (32 // bits)))
    return (padded.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def compress(
    model,
    folder,
    bits,
    group_size=None,
    symmetric=True,
    packed=True,
    shuffled=False,
    ignore=("lm_head",),
):
    """Save it quantized, and give `model` the weights that the file stands for."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key, weight in [
        (k, w) for k, w in tensors.items() if w.dim() == 2 and k.endswith("proj.weight")
    ]:
        if "vision_tower" in key:
            continue
        rows, columns = weight.shape
        group = torch.arange(columns) // (group_size or columns)
        group = group[torch.randperm(columns)] if shuffled else group
        scales = (
            ((1 + torch.rand(rows, int(group.max()) + 1)) * 0.1 / 2 ** (bits - 1))
            .bfloat16()
            .float()
        )
        zeros = torch.randint(-2, 3, scales.shape, dtype=torch.int8) * (not symmetric)
        # Far from the full range, so that quantizing again would give other codes.
        codes = torch.randint(
            -(2 ** (bits - 2)), 2 ** (bits - 2) + 2, weight.shape, dtype=torch.int8
        )
        own = next(p for p in model.parameters() if torch.equal(p, weight))
        own.data = (codes.int() - zeros[:, group]) * scales[:, group]
        del tensors[key]
        tensors[f"{key}_scale"] = scales
        tensors |= (
            {f"{key}_packed": in_words(codes, bits), f"{key}_shape": torch.tensor([rows, columns])}
            if packed
            else {key: codes}
        )
        tensors |= (
            {}
            if symmetric
            else {f"{key}_zero_point": in_words(zeros.T, bits).T.contiguous() if packed else zeros}
        )
        tensors |= {f"{key}_g_idx": group.int()} if shuffled else {}
    save_file(tensors, folder / "model.safetensors")
    weights = {
        "num_bits": bits,
        "type": "int",
        "symmetric": symmetric,
        "group_size": group_size,
        "strategy": "group" if group_size else "channel",
    }
    describe(
        folder,
        {
            "quant_method": "compressed-tensors",
            "ignore": ignore,
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        },
    )


def describe(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


@pytest.mark.parametrize(
    "how",
    [
        {"bits": 8, "packed": False},
        {"bits": 8, "packed": False, "symmetric": False},
        {"bits": 8, "group_size": 16},
        {"bits": 4},
        {"bits": 4, "group_size": 16, "symmetric": False},
        {"bits": 4, "group_size": 16, "shuffled": True},
    ],
)
def test_a_quantized_checkpoint_keeps_its_integers(how, tmp_path):
    model, inputs = (
        builders.decoder(tie_word_embeddings=True),
        builders.text_inputs(builders.words(1, 9)),
    )
    compress(model, tmp_path, **how)
    options = {"kwargs": inputs, "allocator": "greedy", "quant": "w8a16", "smoothquant": True}
    artifact = npucc.compile(tmp_path, **options)
    nodes = by_module(artifact)
    assert (nodes["lm_head"].device, nodes["lm_head"].reason.kind) == ("host", "ignored")
    assert nodes["model.layers.1.mlp.down_proj"].weight_bits == how["bits"]
    assert artifact.report.quantization.weights["checkpoint"] == 14
    assert npucc.compile(tmp_path, dry_run=True, **options).report.nodes == artifact.report.nodes
    expected = model(**inputs).logits
    exact_table = npucc.compile(tmp_path, embedding_bits="float", **options)
    assert relative_error(exact_table(**inputs).logits, expected) < 1e-3
    torch.testing.assert_close(resolve(tmp_path).model(**inputs).logits, expected)


def test_a_saved_graph_keeps_a_checkpoints_integers(tmp_path):
    compress(builders.decoder(), tmp_path, bits=4)
    options = {"allocator": "greedy", "quant": "w8a16", "task": "forward"}
    expected = npucc.compile(tmp_path, **options).report
    expected.quantization.metric = None  # a graph doesn't know its task
    for with_weights in (True, False):
        write_nir(path := tmp_path / "g.nir", parse(str(tmp_path), Config(), with_weights))
        report = npucc.compile(path, dry_run=not with_weights, **options).report
        assert report.nodes == expected.nodes
        assert report.quantization == (expected.quantization if with_weights else None)


def test_the_ignore_list_is_in_the_checkpoints_spelling(tmp_path):
    model, inputs = builders.mistral3()
    compress(
        model,
        tmp_path,
        4,
        ignore=[
            "re:vision_tower.*",
            "re:multi_modal_projector",
            "language_model.lm_head",
            "re:none-such",
        ],
    )
    artifact = npucc.compile(tmp_path, kwargs=inputs, allocator="greedy")
    for node in (node for node in artifact.report.nodes if node.op in ("linear", "conv")):
        assert (node.reason.kind == "ignored") == ("language_model" not in node.module)
    assert relative_error(artifact(**inputs).logits, model(**inputs).logits) < 0.02


@pytest.mark.parametrize(
    ("quantization", "said"),
    [
        ({"quant_method": "awq"}, "quantized by awq"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"type": "float", "num_bits": 8}}},
            },
            "float8",
        ),
    ],
)
def test_other_quantized_formats_are_refused_by_name(quantization, said, tmp_path):
    builders.decoder().save_pretrained(tmp_path)
    describe(tmp_path, quantization)
    assert said in str(failure_of("E005", npucc.compile, tmp_path))
