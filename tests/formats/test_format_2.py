"""A file of format 2, which every later version must open. It is never written again.

It is a small detector with all that the format adds: a recipe, scales by channel, its input's
range, and class ids that are kept on the host.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import npucc
from npucc.cli.main import main

FILE = Path(__file__).parent / "network-2.nxq"
X = torch.linspace(-0.3, 0.3, 192).view(1, 3, 8, 8)


def succeeds(*arguments):
    with pytest.raises(SystemExit) as ended:
        main([str(each) for each in arguments])
    return ended.value.code == 0


def test_it_runs_and_knows_its_range():
    artifact = npucc.load(FILE)
    boxes, classes = artifact(X)
    assert boxes[0, 0].tolist() == pytest.approx([-186.4, 126.27, 0.0411, 0.094], rel=0.08)
    assert classes[0, 0].tolist() == pytest.approx([0.5605, 4], abs=0.005)
    with pytest.warns(npucc.SaturationWarning):
        artifact(X * 255)


def test_it_takes_a_picture(tmp_path):
    Image.new("RGB", (20, 10), (51, 102, 204)).save(tmp_path / "a.png")
    assert succeeds("run", FILE, "--inputs", tmp_path / "a.png", "-o", tmp_path / "y.npz")
    boxes, _ = npucc.load(FILE)(torch.tensor([0.3, -0.1, -0.3]).view(3, 1, 1).expand(1, 3, 8, 8))
    np.testing.assert_allclose(next(iter(np.load(tmp_path / "y.npz").values())), boxes, rtol=0.08)


def test_a_what_if_keeps_its_reasons(capsys):
    assert succeeds("explain-coloring", FILE, "--chips", "2", "--node", "concat_0")
    assert "whole numbers" in capsys.readouterr().out
