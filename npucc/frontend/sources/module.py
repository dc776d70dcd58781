"""A PyTorch module as a SOURCE: given as it is, or made by a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from npucc.frontend.capture import Capture, capture, positional_names
from npucc.frontend.importer import import_capture
from npucc.frontend.sources.base import Call, Captured, Request, Source
from npucc.interp.calls import in_model_precision
from npucc.util.plugins import import_file
from npucc_ir.diagnostics import Code, NpuccError, describe, did_you_mean, error
from npucc_ir.graph import with_ingredients
from npucc_ir.tensors import Weight


@dataclass
class ModuleSource(Source):
    # By parameter: what reads it from its file, and leaves nothing in memory afterwards.
    loaders: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)

    def positional_names(self, count: int) -> list[str]:
        return positional_names(self.model.forward, count)

    def capture(self, call: Call) -> Captured:
        traced = self._trace(call)
        program = import_capture(traced)
        for value in with_ingredients(program.graph.constants()) if self.loaders else ():
            if isinstance(value.data, Weight) and value.data.name in self.loaders:
                value.data = Weight(value.data.name, self.loaders[value.data.name])
        return program, traced.warnings

    def _trace(self, call: Call) -> Capture:
        return capture(self.model, *call)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.model.eval()(*args, **kwargs)

    def use_arrays(self, arrays: Mapping[str, Tensor]) -> None:
        dtype = next((each for each in self._dtypes() if each.is_floating_point), torch.float32)
        kwargs = {name: in_model_precision(each, dtype) for name, each in arrays.items()}
        args: list[Tensor] = []
        while f"arr_{len(args)}" in kwargs:
            args.append(kwargs.pop(f"arr_{len(args)}"))
        self.use_example(args, kwargs)

    def _dtypes(self) -> Iterable[torch.dtype]:
        return (each.dtype for each in self.model.parameters())


def from_module(model: nn.Module) -> ModuleSource:
    if not isinstance(model, nn.Module):
        message = f"the model must be a torch.nn.Module, and is a {type(model).__name__}"
        raise error(Code.BAD_SOURCE, message)
    if not hasattr(model, "name_or_path"):
        return ModuleSource(model)
    from npucc.frontend.sources.huggingface import HuggingFaceSource

    return HuggingFaceSource(model)


def open_function(name: str, request: Request) -> Source:
    """Open `file.py:function`."""
    file, _, function = name.rpartition(":") if not name.endswith(".py") else (name, "", "")
    module = import_file(Path(file))
    if not callable(factory := getattr(module, function, None)):
        help = (
            did_you_mean(function, vars(module)) or "name a function that returns (model, inputs)"
        )
        raise error(Code.BAD_SOURCE, f"{file} has no function {function}".rstrip(), help=help)
    return from_factory(name, factory)


def from_factory(source: str, factory: Callable[[], Any]) -> Source:
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # so that `verify` gets the random weights that `compile` got
            made = factory()
    except Exception as failure:
        if isinstance(failure, NpuccError):
            raise
        raise error(Code.BAD_SOURCE, f"{source} raised {describe(failure)}") from failure
    match made:
        case (nn.Module() as model, Mapping() | Tensor() | tuple() | list() as inputs):
            args, kwargs = as_arguments(inputs)
        case (nn.Module() as model, tuple() | list() as args, Mapping() as kwargs):
            pass
        case _:
            raise error(Code.BAD_SOURCE, f"{source} must return (model, args) or (model, kwargs)")
    return replace(from_module(model), args=args, kwargs=kwargs)


def as_arguments(inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The `args` and `kwargs` that a mapping, one tensor or a sequence stands for."""
    if isinstance(inputs, Mapping):
        return (), inputs
    return (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}
