"""Opens seeded mutations of each kind of file that npucc reads, under caps on time and memory.

Each must give a result or a diagnosed error. An archive is mutated both as bytes, which must never
change its answer, and part by part with its checksums renewed, which reaches the parsers.
"""

from __future__ import annotations

import argparse
import io
import random
import re
import resource
import signal
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import npucc
import npucc_targets
from npucc.debug.parse import parse as parse_source
from npucc.explain.artifact import inspect_artifact
from npucc.frontend.nir.file import write_nir
from npucc.options.config import Config
from npucc_ir.text import ParseError, parse_graph, print_graph
from npucc_ir.verifier import verify
from npucc_targets.loading import load_target

CPU_SECONDS, SPARE_BYTES = 10, 2 << 30  # for each case
_NUMBERS = [*b"0 -1 1 3 0.5 1e999 NaN 65536 4294967296 9223372036854775808".split(), b"9" * 5000]
_VALUES = [*b'null true "" [] {} "host" [[1]] {"a":1} "\\u0000"'.split(), b"[" * 2000]
_TOKEN = re.compile(rb'"[^"\n]*"|[\w.%-]+|\[[^\[\]\n]*\]|\{[^{}\n]*\}')
_CONFIGS = {
    ".toml": 'quant = "w4a8"\nchips = 2\npin = ["a=host"]\nshapes = ["x=1x3"]\n'
    '[[override]]\nselect = "b"\nweight_bits = 8\n',
    ".yaml": "quant: w8a8\nignore: &some [a, b]\ndisable-folds: *some\nmemory-limit: 2GB\n"
    "image-size: [64x64]\ntie: ['a,b']\n",
    ".json": '{"percentile": 99.9, "pin": {"a": "npu:0"}, "calibration": ["a.npz"]}',
}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 4, 3, padding=1), nn.Linear(16, 20)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        y = nn.functional.max_pool2d(self.conv(x).relu(), 2).flatten(2).cumprod(1)[None]
        y = nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)
        return {"scores": self.head(y.reshape(1, 16))[:, 1:].softmax(1)}


class Kind(NamedTuple):
    suffix: str
    original: bytes
    mutate: Callable[[bytes, random.Random], bytes]
    open: Callable[[Path], object]


def mutated_bytes(data: bytes, pick: random.Random) -> bytes:
    at, length = pick.randrange(len(data)), pick.choice([1, 1, 2, 4, 8, 64])
    noise = pick.choice([pick.randbytes(length), b"\xff" * length, bytes(length)])
    flipped = data[:at] + bytes([data[at] ^ 1 << pick.randrange(8)]) + data[at + 1 :]
    replaced, inserted = data[:at] + noise + data[at + length :], data[:at] + noise + data[at:]
    return pick.choice([flipped, flipped, replaced, replaced, inserted, data[:at]])


def mutated_text(data: bytes, pick: random.Random) -> bytes:
    if pick.random() < 0.1:
        return mutated_bytes(data, pick)
    if pick.random() < 0.1:
        lines = data.split(b"\n")
        lines[pick.randrange(len(lines))] = pick.choice([*lines, b""])
        return b"\n".join(lines)
    is_number = pick.random() < 0.4 and re.search(rb"\d", data)
    tokens = list(re.finditer(rb"\d+", data) if is_number else _TOKEN.finditer(data))
    token = pick.choice(tokens)
    new = pick.choice(
        _NUMBERS if is_number else [*_VALUES, *(t[0] for t in pick.choices(tokens, k=9))]
    )
    return data[: token.start()] + new + data[token.end() :]


def mutated_part(*endings: str) -> Callable[[bytes, random.Random], bytes]:
    def mutate(data: bytes, pick: random.Random) -> bytes:
        out = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
            chosen = pick.choice([name for name in old.namelist() if name.endswith(endings)])
            for name in old.namelist():
                part = old.read(name)
                new.writestr(name, mutated_text(part, pick) if name == chosen else part)
        return out.getvalue()

    return mutate


def kinds(folder: Path) -> dict[str, Kind]:
    torch.manual_seed(0)
    model, x = Model().eval(), torch.randn(1, 2, 4, 4)
    artifact = npucc.compile(model, (x,), quant="w4a8", allocator="greedy", output=folder / "a.nxq")
    expected, nxq = artifact(x)["scores"], (folder / "a.nxq").read_bytes()
    torch.export.save(torch.export.export(model, (x,)), folder / "a.pt2")
    write_nir(folder / "a.nir", parse_source(str(folder / "a.pt2"), Config(), with_weights=True))
    nir = (folder / "a.nir").read_bytes()
    with warnings.catch_warnings(action="ignore"):
        exportable = nn.Sequential(model.conv, nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), model.head)
        torch.onnx.export(exportable, (x,), folder / "a.onnx", dynamo=False, opset_version=14)

    def run_unchanged(path: Path) -> None:
        assert torch.equal(npucc.load(path)(x)["scores"], expected), "the answer changed"

    def inspect_and_run(path: Path) -> None:
        inspect_artifact((loaded := npucc.load(path))._file)
        loaded(x)

    def parse(path: Path) -> None:
        verify(graph := parse_graph(path.read_text(errors="replace")))
        assert print_graph(parse_graph(text := print_graph(graph))) == text

    def compile_file(path: Path) -> None:
        npucc.compile(path, quant="none", allocator="greedy")

    def use_target(path: Path) -> None:
        load_target(str(path))
        npucc.compile(model, (x,), target=path, dry_run=True)

    target = Path(npucc_targets.__file__).with_name("aries-rb.toml").read_bytes()
    parts = mutated_part(
        "graph.txt", "manifest.json", "report.json", "premises.json", "entries.json"
    )
    return {
        "nxq bytes": Kind(".nxq", nxq, mutated_bytes, run_unchanged),
        "nxq parts": Kind(".nxq", nxq, parts, inspect_and_run),
        "nir bytes": Kind(".nir", nir, mutated_bytes, compile_file),
        "nir parts": Kind(".nir", nir, mutated_part("graph.txt", "index.json"), compile_file),
        "IR text": Kind(".txt", artifact._file.graph_text.encode(), mutated_text, parse),
        "target": Kind(".toml", re.sub(rb"#.*", b"", target), mutated_text, use_target),
        **{
            f"config{suffix}": Kind(suffix, text.encode(), mutated_text, Config.of)
            for suffix, text in _CONFIGS.items()
        },
        "onnx": Kind(".onnx", (folder / "a.onnx").read_bytes(), mutated_bytes, compile_file),
        "pt2": Kind(".pt2", (folder / "a.pt2").read_bytes(), mutated_part(".json"), compile_file),
    }


class TooSlow(BaseException):
    """No `except Exception` turns it into a diagnostic."""


@contextmanager
def capped() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise TooSlow

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, stop)
    room = (
        int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + SPARE_BYTES
    )
    resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def outcomes(kind: Kind, seeds: range, folder: Path) -> tuple[Counter[str], list[str]]:
    """How many were "clean" and "diagnosed", and a line for each that was neither."""
    counts: Counter[str] = Counter()
    faults = []
    for seed in seeds:
        path = folder / f"{seed}{kind.suffix}"  # a new file, as an earlier one may still be mapped
        path.write_bytes(kind.mutate(kind.original, random.Random(seed)))
        try:
            with capped():
                kind.open(path)
            counts["clean"] += 1
        except (Exception, TooSlow) as failure:
            if isinstance(failure, ParseError) or (
                isinstance(failure, npucc.NpuccError) and failure.diagnostics[0].code != "E099"
            ):
                counts["diagnosed"] += 1
            else:
                frame = traceback.extract_tb(failure.__traceback__)[-1]
                faults.append(f"seed {seed}: {failure!r:.200} at {frame.filename}:{frame.lineno}")
        path.unlink()
    return counts, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000, help="for each kind of file")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression for the kinds")
    options = parser.parse_args()
    seeds, failed = range(options.first_seed, options.first_seed + options.cases), False
    print("| File | Clean | Diagnosed | Faults |")
    with tempfile.TemporaryDirectory() as name:
        for label, kind in kinds(folder := Path(name)).items():
            if re.search(options.only, label):
                (folder / f"original{kind.suffix}").write_bytes(kind.original)
                kind.open(folder / f"original{kind.suffix}")
                (folder / f"original{kind.suffix}").unlink()
                counts, faults = outcomes(kind, seeds, folder)
                row = f"| {label} | {counts['clean']} | {counts['diagnosed']} | {len(faults)} |"
                print(row, *faults[:12], sep="\n", flush=True)
                failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
