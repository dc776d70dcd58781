import subprocess
import sys

import pytest
import torch
from torch import nn, randn

import npucc
from support import Net, assert_matches, check, compile_exact, failure_of, stateless


@torch.library.custom_op("npucc_test::shear", mutates_args=())
def shear(x: torch.Tensor, amount: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) * amount).roll(1)


@torch.library.custom_op("npucc_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("npucc_test::warp", mutates_args=(), device_types="cuda")
def warp(x: torch.Tensor) -> torch.Tensor:
    return x + 1


warp.register_fake(torch.empty_like)


def test_a_custom_op_without_a_shape_kernel_runs_on_the_host():
    model = Net(lambda m, x: shear(m.fc(x), 2.0).relu(), fc=nn.Linear(4, 4))
    artifact = compile_exact(model, randn(2, 4))
    assert [node.device for node in artifact.report.nodes] == ["npu:0", "host", "npu:0"]
    assert_matches(artifact, model, randn(2, 4))
    dry = compile_exact(model.to("meta"), randn(2, 4), dry_run=True)
    assert dry.report.nodes == artifact.report.nodes


def test_a_custom_op_that_writes_to_its_argument():
    def forward(x):
        y = x * 2
        before = y + 0.5
        bump(y[0])
        return before, y

    assert check(forward, randn(2, 3))["npucc_test::bump"] == 1


def test_one_error_lists_every_operator_without_a_device(tmp_path):
    model = nn.Sequential(stateless(warp), nn.ReLU(), stateless(lambda x: warp(x[:1]))).eval()
    failure = failure_of("E201", npucc.compile, model, (randn(2, 3),), output=tmp_path / "m.nxq")
    (diagnostic,) = failure.diagnostics
    assert diagnostic.nodes == ("warp_0", "warp_1")
    for part in (
        "2 operators can run on no device of aries-rb",
        "warp_1  npucc_test::warp  f32[1,3] -> f32[1,3]",
        "in  2  (",
        "test_custom_ops.py:",
        "npu   no such operator",
        "host  no kernel is registered for npucc_test::warp",
        "--plugin",
    ):
        assert part in str(failure)
    assert [node.name for node in failure.report.nodes if node.device == "none"] == [
        *diagnostic.nodes
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"strict": True}, {"pin": "0=npu"}])
def test_a_host_operator_is_an_error_under_strict_or_a_pin(options):
    model = nn.Sequential(stateless(lambda x: shear(x.lgamma(), 2.0)), nn.ReLU()).eval()
    code = "E202" if "strict" in options else "E203"
    failure = failure_of(code, npucc.compile, model, (randn(3),), **options)
    assert [name for each in failure.diagnostics for name in each.nodes] == ["lgamma_0", "shear_0"]


PLUGIN = """
import torch

@torch.library.custom_op("npucc_plugin::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3
"""
NEW_PROCESS = """
import sys, npucc, torch

try:
    npucc.load(sys.argv[1])
except npucc.NpuccError as failure:
    print(failure)
print(npucc.load(sys.argv[1], plugin=[sys.argv[2]])(torch.ones(1)))
"""


def test_a_new_process_needs_the_plugin_to_load_the_artifact(tmp_path):
    plugin, path = tmp_path / "tripling.py", tmp_path / "model.nxq"
    plugin.write_text(PLUGIN)
    model = stateless(lambda x: torch.ops.npucc_plugin.triple(x + 1))
    compile_exact(model, randn(1), plugin=[plugin], output=path)
    printed = subprocess.check_output([sys.executable, "-c", NEW_PROCESS, path, plugin], text=True)
    for part in ("E403", "npucc_plugin::triple", "--plugin", "tensor([6.])"):
        assert part in printed
