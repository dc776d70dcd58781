"""Measures the time and peak memory of compiling a model with olmOCR-2-7B's dimensions.

python tools/large_model.py dry-run SCRATCH          needs only the config
python tools/large_model.py compile SCRATCH [FLAGS]  writes 16.6 GB of random bf16 shards first

SCRATCH needs 35 GB for the second, and is left for the caller to delete.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path
from typing import Any

# This process stays small: a child's peak memory starts from its parent's.
_IMPORTS = "import torch; from transformers import Qwen2_5_VLForConditionalGeneration"


def olmocr_config() -> Any:
    import transformers

    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    text = {"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
    text |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    return transformers.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 3584},
        architectures=["Qwen2_5_VLForConditionalGeneration"],
        dtype="bfloat16",
    )


def write_checkpoint(folder: Path, with_weights: bool) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file

    config = olmocr_config()
    config.save_pretrained(folder)
    if not with_weights:
        return
    with torch.device("meta"):
        shapes = transformers.Qwen2_5_VLForConditionalGeneration(config).state_dict()
    # Drawing 8 billion numbers would take longer than compiling them, so windows of a pool serve.
    pool = (torch.randn(1 << 24, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    weight_map: dict[str, str] = {}

    def drawn(name: str) -> torch.Tensor:
        shape, start = shapes[name].shape, len(weight_map) * 7919
        weight_map[name] = shard
        if len(shape) == 1 and name.endswith("weight"):
            return torch.ones(shape, dtype=torch.bfloat16)
        return (
            pool[start:]
            .repeat(-(-shape.numel() // (len(pool) - start)))[: shape.numel()]
            .view(shape)
        )

    for number, (_, names) in enumerate(groupby(shapes, lambda name: name.split(".")[:4])):
        shard = f"model-{number:05}.safetensors"
        save_file({name: drawn(name) for name in names}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )


def measure(*arguments: str | Path) -> tuple[float, float]:
    """The seconds and the peak resident gigabytes of a Python process."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["dry-run", "compile", "write-config", "write-weights"])
    parser.add_argument("scratch", type=Path)
    arguments, flags = parser.parse_known_args()
    scratch = arguments.scratch
    compiling = ["-m", "npucc", "compile", "--target", "aries-rb", *flags]
    if arguments.job.startswith("write"):
        write_checkpoint(scratch, arguments.job == "write-weights")
    elif arguments.job == "dry-run":
        measure(__file__, "write-config", scratch / "config")
        runs = [
            (measure("-c", _IMPORTS), measure(*compiling, scratch / "config", "--dry-run"))
            for _ in range(3)
        ]
        (imports, _), (seconds, peak) = (min(side) for side in zip(*runs, strict=True))
        print(
            f"dry run: {seconds:.1f} s, {seconds / imports:.2f} times the imports' {imports:.1f}"
            f" s; peak {peak:.2f} GB"
        )
    else:
        if not (scratch / "model" / "model.safetensors.index.json").exists():
            measure(__file__, "write-weights", scratch / "model")
        seconds, peak = measure(*compiling, scratch / "model", "-o", scratch / "model.nxq")
        print(f"compile: {seconds:.0f} s, peak {peak:.2f} GB")


if __name__ == "__main__":
    main()
