"""Compares an image classifier's artifact with its float model, on a folder of images.

npucc compile microsoft/resnet-50 --calibration IMAGES/calibration -o resnet.nxq
python tools/image_accuracy.py microsoft/resnet-50 resnet.nxq IMAGES/evaluation
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

import npucc
from npucc.frontend.sources import resolve
from npucc.quant.files import read_samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("artifact", type=Path)
    parser.add_argument("images", type=Path)
    arguments = parser.parse_args()

    source, artifact = resolve(arguments.model), npucc.load(arguments.artifact)
    with torch.no_grad():
        pairs = [
            (source.model(**sample.arrays).logits, artifact(**sample.arrays).logits)
            for sample in read_samples(arguments.images, source.encode_image)
        ]
    expected, actual = (torch.cat(side).log_softmax(-1) for side in zip(*pairs, strict=True))
    agreement = (expected.argmax(-1) == actual.argmax(-1)).double().mean()
    divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
    summary = artifact.report.summary
    print(
        f"{arguments.model}, {artifact.report.quant}, simulated on {len(pairs)} images:"
        f" top-1 agreement {agreement:.1%}, KL {divergence:.4f};"
        f" {summary.npu_segments} NPU segment(s) with {summary.npu_mac_share:.2%} of the MACs"
    )


if __name__ == "__main__":
    main()
