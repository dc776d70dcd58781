import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import npucc as api
from npucc.frontend.nir.file import read_nir
from support import Net, assert_same, compile_exact, failure_of, on_host

CASES = Path(__file__).parents[2] / "docs" / "examples" / "cases.py"
MODELS = """
import torch
from torch import nn


class Secret(nn.Module):
    def __init__(self):
        super().__init__()
        self.secret_layer = nn.Linear(512, 512)
        self.register_buffer("secret_shift", torch.full((512,), 0.5) + torch.arange(512) % 2, False)
        self.register_buffer("secret_count", torch.zeros(512))

    def forward(self, secret_input, secret_ids, secret_tag):
        assert secret_ids.tolist()[0] == 987654321
        self.secret_count += 1
        y = self.secret_layer(secret_input + self.secret_shift) + self.secret_count
        return {"secret_output": torch.special.i0e(y)}


def secret():
    return Secret().eval(), (torch.randn(256, 512), torch.tensor([987654321, 5]), "987654321")


class Long(nn.Module):
    def forward(self, x):
        for step in range(500):
            x = torch.special.i0e(x) + x if step == 371 else x.sin() + x
        return x


def long():
    return Long().eval(), (torch.randn(8),)
"""
SOURCE = "private.py:secret"


@pytest.fixture(autouse=True)
def _models(npucc):
    Path("private.py").write_text(MODELS)


def coloring(npucc, source):
    report = json.loads(npucc("explain-coloring", source, "--json").out)
    return report["summary"], [(n["op"], n["device"], n["estimated_us"]) for n in report["nodes"]]


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def test_a_graph_with_weights_compiles_to_the_models_own_bytes(npucc):
    assert npucc("parse", SOURCE).status == 0
    for source, output in ((SOURCE, "a.nxq"), ("secret.nir", "b.nxq")):
        assert npucc("compile", source, "-o", output).status == 0
    assert Path("a.nxq").read_bytes() == Path("b.nxq").read_bytes()
    assert npucc("verify", "a.nxq", "secret.nir").status == 0
    assert "only its own shapes" in npucc("compile", "secret.nir", "--shapes", "2x512").err


def test_a_weightless_graph_holds_no_values_and_colors_as_the_model(npucc):
    assert npucc("parse", SOURCE, "--no-weights", "-o", "g.nir").status == 0
    assert coloring(npucc, "g.nir") == coloring(npucc, SOURCE)
    held = contents("g.nir")
    assert len(held) < 10_000
    assert b"987654321" not in held
    assert np.float32([0.5, 1.5]).tobytes() not in held
    status, _, err = npucc("compile", "g.nir")
    assert (status, "saved without its weights" in err) == (1, True)


def test_an_anonymous_graph_holds_no_names(npucc):
    assert npucc("parse", SOURCE, "--anonymize", "-o", "g.nir").status == 0
    assert coloring(npucc, "g.nir") == coloring(npucc, SOURCE)
    assert not any(word in contents("g.nir").lower() for word in (b"secret", b"private"))
    assert read_nir(Path("g.nir")).inputs is None
    assert npucc("parse", f"{CASES}:missing_op", "--anonymize", "-o", "g.nir").status == 0
    assert b"warp" not in contents("g.nir")
    assert "E201" in npucc("explain-coloring", "g.nir").err


def test_a_damaged_graph_is_refused(npucc):
    npucc("parse", SOURCE, "--no-weights", "-o", "g.nir")
    whole = bytearray(Path("g.nir").read_bytes())
    whole[len(whole) // 2] ^= 0xFF
    Path("g.nir").write_bytes(whole)
    assert "fails its checksum" in npucc("explain-coloring", "g.nir").err


def test_reduce_finds_the_one_offender_among_a_thousand_nodes(npucc):
    status, out, _ = npucc("reduce", "private.py:long", "--code", "E202", "--strict", "-o", "r.nir")
    assert (status, "1 node, with weights" in out) == (0, True)
    assert "special_i0e_0" in npucc("compile", "r.nir", "--strict").err
    assert "E020" in npucc("reduce", "customer.py:classifier", "--code", "E201").err


def test_reduce_keeps_a_mismatch(npucc):
    assert (
        npucc("reduce", f"{CASES}:outlier", "--mismatch", "--quant", "w8a8", "-o", "r.nir").status
        == 0
    )
    nodes = read_nir(Path("r.nir")).program.graph.nodes
    assert [node.origin.site.module for node in nodes] in (["4"], ["5"], ["6"])
    npucc("compile", "r.nir", "--quant", "w8a8", "--allocator", "greedy")
    assert npucc("verify", "r.nxq", "r.nir").status == 1


def test_outputs_cut_the_graph_and_keep_the_guards_that_still_matter():
    def forward(m, x, n):
        y = m.body(x[: n.item()])
        return on_host(y) if y.sum() > -1e9 else y

    model = Net(forward, body=nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    x, n = torch.randn(4, 4), torch.tensor(2)
    artifact = compile_exact(model, x, n, outputs="body")
    assert [node.op for node in artifact.report.nodes] == ["guard", "slice", "linear", "relu"]
    assert_same(artifact(x, n), {"relu_0": model.body(x[:2]).detach()})
    failure_of("E502", artifact, x, n + 1)
    failure_of("E006", api.compile, model, (x, n), outputs="tail")
