"""Whole-process compile time and peak memory, beside ExecuTorch's export and lowering.

Both start from the same checkpoint and inputs, quantize nothing, and write their file. ExecuTorch
lowers to XNNPACK. It needs an environment of its own: pip install executorch==1.4.1 torch==2.13.0
transformers.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "input_ids",
    "google/vit-base-patch16-224": "pixel_values",
    "microsoft/resnet-50": "pixel_values",
}
TOKENS = 64
_EXECUTORCH = """
import sys, numpy, torch, transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

source, inputs, output = sys.argv[1:]
config = transformers.AutoConfig.from_pretrained(source)
model = getattr(transformers, config.architectures[0]).from_pretrained(source, dtype="auto").eval()
model.config.use_cache = False
kwargs = {name: torch.from_numpy(array) for name, array in numpy.load(inputs).items()}
program = torch.export.export(model, (), kwargs)
lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
with open(output, "wb") as file:
    lowered.write_to_file(file)
"""


class Cost(NamedTuple):
    cpu_seconds: float
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.cpu_seconds:.1f} CPU s ({self.seconds:.1f} s), {self.gigabytes:.2f} GB"


def measure(*command: str | Path) -> Cost:
    """This process imports little, since a child's peak memory starts from its parent's."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(log.read()[-3000:])
    seconds = time.perf_counter() - start
    return Cost(usage.ru_utime + usage.ru_stime, seconds, usage.ru_maxrss * 1024 / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python", help="of the environment with ExecuTorch; without it, npucc only"
    )
    parser.add_argument("--only", default="", help="part of a model's name")
    options = parser.parse_args()
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {
        "input_ids": random.integers(1000, size=(1, TOKENS)),
        "pixel_values": random.standard_normal((1, 3, 224, 224), np.float32),
    }
    print("| Model | npucc | ExecuTorch | As fast | Memory |")
    for model, name in ((model, name) for model, name in MODELS.items() if options.only in model):
        with tempfile.TemporaryDirectory() as folder:
            inputs, output = Path(folder, "inputs.npz"), Path(folder, "output")
            np.savez(inputs, allow_pickle=False, **{name: arrays[name]})
            flags: list[str | Path] = ["--quant", "none", "--inputs", inputs, "-o", output]
            ours = measure(sys.executable, "-m", "npucc", "compile", model, *flags)
            row = f"| {model} | {ours} |"
            if options.python:
                theirs = measure(options.python, "-c", _EXECUTORCH, model, inputs, output)
                row += f" {theirs} | {theirs.cpu_seconds / ours.cpu_seconds:.1f}x |"
                row += f" {ours.gigabytes / theirs.gigabytes:.0%} |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
