"""Files of format 1, which every later version must open. They are never written again.

`answers.json` has what they gave when they were made. The network is a convolution, a norm, an
operator for the host, an embedding and a layer, with a running total as state; its artifact has
4-bit groups, smoothing and both widths of activation. The decoder has one layer and a tokenizer.
"""

import json
from pathlib import Path

import pytest
import torch

import npucc
from npucc.cli.main import main

HERE = Path(__file__).parent
ANSWERS = json.loads((HERE / "answers.json").read_text())
INPUTS = (torch.linspace(-1, 1, 96).reshape(1, 3, 32), torch.tensor([3]))


def assert_answers(artifact, name, tolerance):
    for expected in ANSWERS[name]:
        torch.testing.assert_close(
            artifact(*INPUTS), torch.tensor(expected), rtol=0, atol=tolerance
        )


def test_the_artifact_runs():
    assert_answers(
        npucc.load(HERE / "network-1.nxq"), "simulated", 0.02
    )  # a code may round otherwise


def test_the_graph_compiles():
    assert_answers(
        npucc.compile(HERE / "network-1.nir", quant="none", allocator="greedy"), "float", 1e-5
    )


def test_the_graph_without_weights_colors_the_same():
    whole, bare = (
        npucc.compile(HERE / name, dry_run=True, allocator="greedy").report
        for name in ("network-1.nir", "weightless-1.nir")
    )
    assert bare.nodes == whole.nodes


def test_the_decoder_generates():
    artifact = npucc.load(HERE / "decoder-1.nxq")
    logits = artifact.prefill(torch.tensor([[1, 3, 4, 5, 3, 4]]))
    torch.testing.assert_close(logits, torch.tensor(ANSWERS["logits"]), rtol=0, atol=0.005)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["inspect", "network-1.nxq"], "nxq 1"),
        (["explain-coloring", "network-1.nxq"], "special_i0e"),
        (["explain-coloring", "network-1.nxq", "--pin", "conv=host"], "conv"),
        (["explain-coloring", "decoder-1.nxq", "--entry", "prefill"], "prefill"),
        (["run", "decoder-1.nxq", "--prompt", "a b c", "--max-new-tokens", "1"], ANSWERS["word"]),
    ],
)
def test_the_commands_read_them(arguments, said, capsys, monkeypatch):
    monkeypatch.chdir(HERE)
    with pytest.raises(SystemExit) as ended:
        main(arguments)
    assert (ended.value.code, said in capsys.readouterr().out) == (0, True)
