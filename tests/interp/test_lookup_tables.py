"""A table gives the codes that computing would."""

import pytest
import torch
from torch import nn, randn

import npucc
from npucc.interp import bindings, lookup_tables
from support import compile_quantized


@pytest.mark.parametrize("quant", ["w8a8", "w8a16"])
@pytest.mark.parametrize("function", [nn.GELU, nn.Tanh])
def test_a_table_changes_no_bit(function, quant, tmp_path, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 32, 1), function(), nn.Conv2d(32, 4, 3))
    x, path, tables = randn(1, 3, 64, 64), tmp_path / "m.nxq", []
    compile_quantized(model, x, quant=quant, output=path)
    monkeypatch.setattr(
        bindings, "tabulated", lambda *args: tables.append(args) or lookup_tables.tabulated(*args)
    )
    looked_up = npucc.load(path)(x)
    monkeypatch.setattr(bindings, "is_worth_a_table", lambda *_: False)
    assert torch.equal(looked_up, npucc.load(path)(x))
    assert len(tables) == 1
