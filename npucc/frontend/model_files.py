"""Opens an `.onnx` or `.pt2` file as a model, with inputs in the shapes that were asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from npucc.frontend.file_model import FileModel, made_up
from npucc_ir.diagnostics import Code, error
from npucc_ir.types import Shape


@dataclass
class ModelFile:
    model: FileModel
    example: Mapping[str, Any] = field(default_factory=dict)  # the inputs that the file holds
    loaders: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)


def is_model_file(path: Path) -> bool:
    return path.suffix.lower() in (".onnx", ".pt2") and path.is_file()


def require_onnx(purpose: str) -> None:
    if find_spec("onnx") is None or find_spec("onnx_ir") is None:
        help = 'install npucc with its extra: pip install ".[onnx]" in its checkout'
        raise error(Code.BAD_SOURCE, f"{purpose} needs the packages onnx and onnx-ir", help=help)


def open_model_file(path: Path, *, trust: bool, requantizes: bool) -> ModelFile:
    if path.suffix.lower() == ".pt2":
        from npucc.frontend.pt2.loading import open_exported

        return ModelFile(*open_exported(path, trust=trust))
    require_onnx(f"reading {path}")
    from npucc.frontend.onnx.loading import open_onnx

    model, loaders = open_onnx(path, requantizes=requantizes)
    return ModelFile(model, {}, loaders)


def example_inputs(file: ModelFile, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """The file's own example if it has one, and otherwise inputs made up in these shapes."""
    model = file.model
    if file.example:
        return dict(file.example)
    completed = model.complete_shapes(shapes)
    known = {name: shape for name, shape in completed.items() if shape is not None}
    if unbound := [model.declared[name] for name in completed if name not in known]:
        raise error(
            Code.BAD_INPUT,
            f"the model's inputs have dynamic dimensions: {', '.join(map(str, unbound))}",
            help=f'give their sizes with --shapes "{unbound[0].name}=...", or give --inputs',
        )
    generator = torch.Generator().manual_seed(0)
    return {name: made_up(model.declared[name], shape, generator) for name, shape in known.items()}
