"""A weight is packed once for each layout, and oneDNN never has to reorder it again."""

import os
import subprocess
import sys

import pytest
import torch

from npucc.interp import packed_weight
from npucc.interp.int_gemm import Accumulator, safe_digit_bits
from npucc.interp.packed_weight import Geometry, PackedWeight

pytestmark = pytest.mark.skipif(not safe_digit_bits(), reason="this build has no int8 kernels")

STEADY_STATE = """
import torch
from npucc.interp.int_gemm import Accumulator

linear = Accumulator(torch.ones(3072, 768, dtype=torch.int8))
conv = Accumulator(torch.ones(256, 256, 3, 3, dtype=torch.int8))

def calls():
    for threads in (2, 1):
        torch.set_num_threads(threads)
        for dtype in (torch.int8, torch.int16):
            for rows in (64, 1, 5):
                linear(torch.ones(rows, 768, dtype=dtype), 0)
            for side in (40, 3):
                conv(torch.ones(1, side, side, 256, dtype=dtype), 0)

calls()
with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
    calls()
"""


@pytest.mark.parametrize("instructions", ["DEFAULT", "AVX2"])
def test_a_steady_state_has_no_reorder(instructions):
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    log = subprocess.check_output([sys.executable, "-c", STEADY_STATE], env=environment, text=True)
    run = [line for line in log.splitlines() if ",exec," in line]
    assert [line for line in run if ",reorder," in line] == []
    assert len(run) == 20


@pytest.mark.parametrize(
    ("shape", "groups"), [((24, 24), 1), ((5, 24), 1), ((12, 24, 1, 1), 1), ((12, 4, 3, 3), 6)]
)
def test_a_second_layout_holds_the_same_weight(shape, groups, monkeypatch):
    monkeypatch.setattr(packed_weight, "_layout", lambda weight, geometry, x, threads: x)
    weight = torch.randint(-128, 128, shape, dtype=torch.int8)
    multiply = PackedWeight(weight, Geometry(groups=groups))
    for batch in (1, 2, 3):
        x = torch.randint(128, (batch, 24, *shape[2:]), dtype=torch.uint8)
        if len(shape) == 2:
            expected = x.float() @ weight.float().T
        else:
            expected = torch.conv2d(x.float(), weight.float(), groups=groups)
        assert torch.equal(multiply(x), expected)


def test_shapes_that_want_one_layout_share_one_copy(monkeypatch):
    monkeypatch.setattr(packed_weight, "_layout", lambda *_: b"")
    accumulate = Accumulator(torch.ones(8, 8, dtype=torch.int8))
    for rows in (1, 2, 64):
        accumulate(torch.ones(rows, 8, dtype=torch.int8), 0)
    assert len(accumulate._multiply._by_layout) == 1
