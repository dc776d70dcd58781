"""`.pt2` files. Their programs are interpreted, so nothing in one runs as Python."""

import io
import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import npucc
from npucc.frontend.pt2 import archive, interpreter
from support import assert_same, codes, failure_of, operators


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.GELU())
        self.tied = nn.Linear(4, 4)
        self.tied.weight = self.body[0].weight
        self.register_buffer("calls", torch.zeros(4))
        self.register_buffer("gain", torch.rand(4), persistent=False)

    def forward(self, x, times=2, *, extra):
        self.calls.add_(1)
        with torch.no_grad():
            y = self.tied(self.body(x)) * self.gain * times + self.calls
        z = torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,)).masked_fill(y > 9, -torch.inf)
        pairs = z.reshape(x.shape[0] * 2, 2) + extra["shift"]
        return {"pairs": pairs, "rest": [y.max(1)[1], None, y.chunk(2, 1)[1]]}


def call(function, rows, sign=1):
    x = torch.rand(rows, 4, generator=torch.Generator().manual_seed(rows)) * sign
    return function(x, 2, extra={"shift": torch.ones(2)})


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    dynamic = {"x": {0: 2 * torch.export.Dim("n", max=4)}, "times": None, "extra": {"shift": None}}
    inputs = (torch.randn(4, 4), 2), {"extra": {"shift": torch.zeros(2)}}
    program = torch.export.export(Model().eval(), *inputs, dynamic_shapes=dynamic)
    path = tmp_path_factory.mktemp("exported") / "model.pt2"
    torch.export.save(program, path)
    return path


def compile_file(path, **options):
    return npucc.compile(path, quant="none", allocator="greedy", **options)


def edited(path, folder, member, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(folder / path.name, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(member) else old.read(name))
    return folder / path.name


@pytest.mark.parametrize("is_functional", [False, True])
def test_it_runs_as_torch_runs_it_with_its_state(exported, tmp_path, is_functional):
    path, program = exported, torch.export.load(exported)
    if is_functional:
        args, kwargs = program.example_inputs
        program = torch.export.export(Model().eval(), args, kwargs).run_decompositions()
        torch.export.save(program, path := tmp_path / "functional.pt2")
    artifact, module = compile_file(path), program.module()
    for sign in (1, -1, 1):
        assert_same(call(artifact, 4, sign), call(module, 4, sign))


def test_nodes_have_module_paths_and_source_lines(exported):
    artifact = compile_file(exported)
    linear = next(node for node in artifact.report.nodes if node.op == "linear")
    file, line = linear.source.split(":")
    assert (linear.module, file) == ("body.0", "test_pt2.py")
    assert "self.body(x)" in Path(__file__).read_text().splitlines()[int(line) - 1]
    assert operators(artifact)["gelu"] == 1
    assert codes(artifact.report) == ["N101"]
    assert "bound to the example" in artifact.report.diagnostics[0].message


def test_shapes_bind_a_dynamic_dimension_within_what_the_export_assumed(exported):
    artifact = compile_file(exported, shapes="x=6x4")
    assert_same(call(artifact, 6), call(torch.export.load(exported).module(), 6))
    assert "bound to --shapes" in artifact.report.diagnostics[0].message
    for shape in ("x=5x4", "x=10x4", "x=4x5"):
        failure_of("E501", compile_file, exported, shapes=shape)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_unrestricted_pickle_needs_trust(exported, tmp_path):
    def with_code(data):
        out = io.BytesIO()
        torch.save((*torch.load(io.BytesIO(data)), Touches(tmp_path / "ran")), out)
        return out.getvalue()

    path = edited(exported, tmp_path, "sample_inputs/model.pt", with_code)
    assert "--trust" in str(failure_of("E007", compile_file, path))
    assert not (tmp_path / "ran").exists()
    compile_file(path, trust=True)
    assert (tmp_path / "ran").exists()


def test_guards_are_never_run_as_python(exported, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    path = edited(
        exported,
        tmp_path,
        "model.json",
        lambda d: json.dumps(json.loads(d) | {"guards_code": [code]}),
    )
    assert "can't be checked" in str(failure_of("E501", compile_file, path, shapes="x=6x4"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "target", ["torch.save", "torch.ops.aten.from_file.default", "torch.ops.acme.warp.default"]
)
def test_only_allowed_operators_are_called(exported, tmp_path, target):
    def swapped(data):
        return data.replace(b"torch.ops.aten.gelu.default", target.encode())

    failure = failure_of("E201", compile_file, edited(exported, tmp_path, "model.json", swapped))
    assert failure.diagnostics[0].places[0].module == "body.1"


def test_damage_is_refused(exported, tmp_path):
    data, path = exported.read_bytes(), tmp_path / "damaged.pt2"
    weight = zipfile.ZipFile(exported).read("model/data/weights/weight_0")
    for damaged, cause in ((data[:-99], "truncated"), (data.replace(weight, weight[::-1]), "sum")):
        path.write_bytes(damaged)
        assert cause in str(failure_of("E005", compile_file, path))


def test_the_schemas_numbers_are_torchs():
    from torch._export.serde import serialize

    assert archive.DTYPES.items() <= serialize._SERIALIZE_TO_TORCH_DTYPE.items()
    assert interpreter.MEMORY_FORMATS == serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT
    assert serialize._SERIALIZE_TO_TORCH_LAYOUT[interpreter.STRIDED] is torch.strided
