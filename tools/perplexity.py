"""Compiles a language model for windows of 512 tokens, and compares its perplexity with float's.

python tools/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct TEXT auto w4a16

TEXT is a folder with calibration.txt and evaluation.txt. The first 16 windows of each are used.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import npucc

_WINDOWS, _LENGTH = 16, 512


@torch.no_grad()
def perplexity(model: Callable[..., Any], windows: torch.Tensor) -> float:
    losses = [
        torch.nn.functional.cross_entropy(
            model(input_ids=ids[None], use_cache=False).logits[0, :-1].float(), ids[1:]
        )
        for ids in windows
    ]
    return math.exp(torch.stack(losses).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("schemes", nargs="+")
    arguments = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = (arguments.text / "evaluation.txt").read_text(encoding="utf-8")
    windows = torch.tensor(tokenizer(text, verbose=False)["input_ids"][: _WINDOWS * _LENGTH]).view(
        _WINDOWS, _LENGTH
    )
    in_float = perplexity(model, windows)
    print(f"{arguments.model}, float: perplexity {in_float:.2f}", flush=True)
    example = {"input_ids": windows[:1], "use_cache": False}
    for scheme in arguments.schemes:
        artifact = npucc.compile(
            model,
            kwargs=example,
            quant=scheme,
            calibration=arguments.text / "calibration.txt",
            progress=True,
        )
        found, share = perplexity(artifact, windows), artifact.report.summary.int8_mac_share
        print(
            f"{scheme}, simulated: perplexity {found:.2f} ({found / in_float - 1:+.1%});"
            f" {share:.1%} of the MACs in 8 bits",
            flush=True,
        )


if __name__ == "__main__":
    main()
