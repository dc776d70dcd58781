import sys
from typing import NamedTuple

import pytest

from npucc.cli.main import main

MODELS = """
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(512, 512), nn.Linear(512, 512)

    def forward(self, x):
        return {"scores": torch.special.i0e(self.head(self.body(x).relu()))}


class Broken(nn.Module):
    def forward(self, x):
        raise ValueError("no forward for you")


def classifier():
    return Classifier().eval(), (torch.randn(256, 512),)


def other_weights():
    torch.manual_seed(1)
    return classifier()


def broken():
    return Broken(), (torch.ones(1),)


def not_a_model():
    return 3
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def npucc(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder that holds `customer.py`."""
    (tmp_path / "customer.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(each) for each in arguments])
        return Result(ended.value.code, *capsys.readouterr())

    return run
