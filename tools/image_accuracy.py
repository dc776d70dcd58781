"""Compares an image classifier's artifact with its float model, on a folder of images.

npucc compile microsoft/resnet-50 --calibration IMAGES/calibration -o resnet.nxq
python tools/image_accuracy.py microsoft/resnet-50 IMAGES/evaluation resnet.nxq [MORE.nxq ...]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import npucc
from npucc.data.items import Prompt
from npucc.data.reader import Reader
from npucc.frontend.sources.resolve import resolve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("artifacts", type=Path, nargs="+")
    arguments = parser.parse_args()

    source = resolve(arguments.model)
    pictures = (item for item in Reader(arguments.images) if isinstance(item, Prompt))
    samples = (source.preprocessor.samples(each, source.example, False) for each in pictures)
    images = [sample.pieces[0] for own in samples for sample in own]

    @torch.no_grad()
    def distributions(model: Callable[..., Any]) -> torch.Tensor:
        return torch.cat([model(**image.arguments).logits for image in images]).log_softmax(-1)

    expected = distributions(source.model)
    for path in arguments.artifacts:
        artifact = npucc.load(path)
        actual, summary = distributions(artifact), artifact.report.summary
        agreement = (expected.argmax(-1) == actual.argmax(-1)).double().mean()
        divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
        print(
            f"{arguments.model}, {artifact.report.quant}, simulated on {len(images)} images:"
            f" top-1 agreement {agreement:.1%}, KL {divergence:.4f};"
            f" {summary.npu_segments} NPU segment(s) with {summary.npu_mac_share:.2%} of the MACs,"
            f" {summary.int8_mac_share:.1%} in 8 bits"
        )


if __name__ == "__main__":
    main()
