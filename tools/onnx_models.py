"""Compiles ONNX models unquantized, and compares them with ONNX Runtime and with PyTorch's share.

A model is a Hugging Face id, which is exported first, an .onnx file, or `light` for the CNNs that
the onnx package ships.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import npucc
from npucc.frontend.sources.resolve import resolve
from npucc.interp.pytree import named_tensors
from npucc.options.compile import Options


class ByPosition(nn.Module):
    """The exporter takes positional tensors, and gives a flat tuple."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(**dict(zip(self.names, inputs, strict=True)))
        return tuple(named_tensors(outputs).values())


def placement(artifact: npucc.Artifact) -> str:
    summary = artifact.report.summary
    return f"{summary.npu_mac_share:.4%} in {summary.npu_segments}, {summary.nodes} nodes"


def fresh(name: str, example: Tensor) -> Tensor:
    """Other pixels or tokens than at compilation, and a mask with padding."""
    if example.is_floating_point():
        return torch.randn_like(example)
    if "mask" in name:
        return example * (torch.arange(example.shape[-1]) < example.shape[-1] * 0.75)
    return torch.randint_like(example, 1000 if name == "input_ids" else 1)


def compare(label: str, path: Path, example: Mapping[str, Tensor], from_torch: str = "") -> None:
    artifact = npucc.compile(path, kwargs=example, quant="none")
    inputs = {name: fresh(name, each) for name, each in example.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    expected = session.run(None, {name: each.numpy() for name, each in inputs.items()})
    pairs = zip(artifact(**inputs).values(), expected, strict=True)
    worst = max(float(np.abs(a.numpy() - e).max() / np.abs(e).max()) for a, e in pairs)
    print(f"| {label} | {worst:.1e} | {placement(artifact)} | {from_torch} |", flush=True)


def export_and_compare(model_id: str, path: Path) -> None:
    source = resolve(model_id)
    example = {name: each for name, each in source.kwargs.items() if isinstance(each, Tensor)}
    model = ByPosition(source.model, list(example)).eval()
    inputs = tuple(example.values())
    torch.onnx.export(model, inputs, path, input_names=list(example), dynamo=False)
    direct = npucc.compile(model, inputs, quant="none", dry_run=True)
    compare(model_id, path, example, placement(direct))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--shapes", action="append", default=[], help="for .onnx files")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    shapes = Options(shapes=options.shapes).shapes
    print("| Model | Largest error over largest value | NPU share, segments | From PyTorch |")
    for model in options.models:
        if model == "light":
            for path in sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx")):
                compare(path.stem, path, resolve(path).kwargs)
        elif model.endswith(".onnx"):
            compare(Path(model).name, Path(model), resolve(model, shapes=shapes).kwargs)
        else:
            with tempfile.TemporaryDirectory() as folder:
                export_and_compare(model, Path(folder, "model.onnx"))


if __name__ == "__main__":
    main()
