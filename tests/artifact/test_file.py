"""An artifact stands alone, is never half written, and is never trusted when damaged."""

import errno
import json
import zipfile

import pytest
import torch
from torch import nn, randn

import npucc
from npucc.artifact.container import ArtifactFile
from npucc.interp import integer_kernels
from support import compile_quantized, failure_of


@pytest.fixture
def path(tmp_path):
    compile_quantized(
        nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)),
        randn(2, 32),
        output=tmp_path / "m.nxq",
    )
    return tmp_path / "m.nxq"


def run(path):
    return npucc.load(path)(torch.ones(2, 32))


def test_saving_again_gives_the_same_bytes(path):
    npucc.load(path).save(path.with_name("copy.nxq"))
    assert path.with_name("copy.nxq").read_bytes() == path.read_bytes()


def test_it_is_a_plain_zip_of_aligned_tensors(path):
    archive, data = zipfile.ZipFile(path), path.read_bytes()
    assert archive.testzip() is None
    largest = max(
        (archive.read(n) for n in archive.namelist() if n.startswith("tensors/")), key=len
    )
    assert (len(largest), data.index(largest) % 64) == (32 * 32, 0)


def test_the_npu_multiplies_integers(path, monkeypatch):
    seen, linear_sums = [], integer_kernels.linear_sums

    def spy(codes, zero_point, weight):
        seen.append((codes.dtype, weight.weight.codes.dtype))
        return linear_sums(codes, zero_point, weight)

    monkeypatch.setattr(integer_kernels, "linear_sums", spy)
    run(path)
    assert seen == [(torch.int8, torch.int8)] * 2


def test_no_damage_gives_a_wrong_answer(path):
    whole, expected, refused = path.read_bytes(), run(path), 0
    for place in range(0, len(whole), 97):
        damaged = path.with_name(f"{place}.nxq")
        damaged.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            assert torch.equal(run(damaged), expected)
        except npucc.NpuccError as failure:
            refused += damaged.name in str(failure)
    assert refused > len(whole) // 97 // 2


@pytest.mark.parametrize("kept", [0, 10, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    assert "truncated" in str(failure_of("E401", npucc.load, path))


def test_a_newer_format_is_refused(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("format.json", json.dumps({"nxq": 99}))
    assert "99" in str(failure_of("E401", ArtifactFile.open, path))


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("npucc.artifact.container.ArtifactWriter.add_entry", full)
    assert "No space" in str(
        failure_of("E402", compile_quantized, nn.Linear(2, 2), randn(2), output=path)
    )
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_dry_run_has_only_a_report(tmp_path):
    artifact = npucc.compile(
        nn.Linear(2, 2).eval(), (randn(2),), dry_run=True, output=tmp_path / "m.nxq"
    )
    assert artifact.report.summary.nodes == 1
    failure_of("E404", artifact, randn(2))
    assert not list(tmp_path.iterdir())
