"""Turns a SOURCE into a model and example inputs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from npucc.artifact.signature import Program, name_arguments
from npucc.artifact.vendor_formats import refuse_vendor_file
from npucc.frontend import model_files
from npucc.frontend.capture import capture, positional_names
from npucc.frontend.file_model import FileModel
from npucc.frontend.importer import import_capture
from npucc.frontend.nir.stored_graph import StoredGraph
from npucc.hf.examples import build_example
from npucc.interp.calls import from_file_arrays
from npucc.interp.pytree import named_tensors
from npucc.interp.tensor_files import read_tensors
from npucc.options.entry_points import TaskName
from npucc.util.plugins import import_file
from npucc_ir.diagnostics import Code, Diagnostic, NpuccError, describe, did_you_mean, error
from npucc_ir.graph import Graph, with_ingredients
from npucc_ir.origin import Origin
from npucc_ir.tensors import Weight
from npucc_ir.types import Shape

# How a checkpoint is read. A "streamed" model may not be able to run in PyTorch.
Weights = Literal["none", "streamed", "whole"]

_FORMS = (
    "a Hugging Face id or folder, file.py:function, example:NAME, or a .onnx, .pt2 or .nir file"
)


@dataclass
class Loaded:
    model: nn.Module
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    is_from_files: bool = False
    generates: bool = False  # it is to be compiled for that task, and needs no inputs
    # By parameter: what reads it from the checkpoint, and leaves nothing in memory afterwards.
    loaders: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)
    float_modules: Collection[str] = ()  # those that a quantized checkpoint lists as ignored
    host_kernels: Collection[str] = ()  # custom operators that had one where a graph was saved

    @property
    def example(self) -> dict[str, Any]:
        names = positional_names(self.model.forward, len(self.args))
        return name_arguments(names, self.args, self.kwargs)

    def capture(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        forward: Callable[..., Any] | None = None,
    ) -> tuple[Program, Sequence[Diagnostic]]:
        """The graph of a call of the model, or of `forward` which uses it, with any warnings."""
        if isinstance(self.model, StoredGraph):
            parsed = self.model.parsed.copy()
            saved, wanted = (named_tensors(dict(each)) for each in (parsed.example, kwargs))
            if any(name in saved and saved[name].shape != t.shape for name, t in wanted.items()):
                help = "parse the model again with these shapes"
                raise error(Code.BAD_INPUT, "a saved graph takes only its own shapes", help=help)
            return parsed.program, parsed.warnings
        captured = capture(self.model, args, kwargs, forward)
        program = import_capture(captured)
        self.annotate(program.graph)
        return program, captured.warnings

    def completed(self, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        """With the inputs that share a dynamic dimension with those in `shapes`."""
        if not isinstance(self.model, FileModel):
            return shapes
        return {n: s for n, s in self.model.complete_shapes(shapes).items() if s is not None}

    def annotate(self, graph: Graph) -> None:
        """Give a freshly imported graph the checkpoint's loaders, and its spelling of paths."""
        if hasattr(self.model, "base_model_prefix") and "transformers" in sys.modules:
            from npucc.hf.checkpoint import stored_paths

            spelled = stored_paths(self.model)
            for node in graph.nodes:
                if (site := node.origin.site).module in spelled:
                    node.origin = Origin(replace(site, stored_module=spelled[site.module]))
        for value in with_ingredients(graph.constants()) if self.loaders else ():
            if isinstance(value.data, Weight) and value.data.name in self.loaders:
                value.data = Weight(value.data.name, self.loaders[value.data.name])


def resolve(
    source: nn.Module | str | os.PathLike[str],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    inputs: Path | None = None,
    *,
    weights: Weights = "whole",
    task: TaskName | None = "forward",
    shapes: Sequence[Mapping[str, Shape]] = (),
    trust: bool = False,
    requantizes: bool = False,
) -> Loaded:
    """Inputs that are given, directly or in a file, replace the source's own.

    Without a `task`, a Hugging Face model that can generate does so, unless inputs are given.
    If npucc `requantizes`, a QDQ model's own rounding of activations is left out.
    """
    if isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".nir"):
        from npucc.frontend.nir.file import read_nir

        source = StoredGraph(read_nir(Path(source)))
    if isinstance(source, StoredGraph):
        return _from_stored_graph(source, args, kwargs or {}, inputs, task)
    if inputs is not None:
        args, kwargs = _from_file(inputs)
    elif isinstance(args, Mapping | Tensor):
        args, kwargs = _as_arguments(args) if kwargs is None else ((args,), kwargs)
    has_inputs = bool(args or kwargs)
    if isinstance(source, nn.Module):
        loaded = Loaded(source)
    elif isinstance(source, str | os.PathLike) and model_files.is_model_file(Path(source)):
        file = model_files.open_model_file(Path(source), trust=trust, requantizes=requantizes)
        loaded = Loaded(file.model, is_from_files=True, loaders=file.loaders)
        file.model.bound_to = "--shapes" if shapes else "the example"
        if not has_inputs:
            loaded.kwargs = model_files.example_inputs(file, shapes[0] if shapes else {})
    elif isinstance(source, str | os.PathLike):
        loaded = _load(os.fspath(source), weights, task, trust, make_inputs=not has_inputs)
    else:
        message = f"the model must be a torch.nn.Module, and is a {type(source).__name__}"
        raise error(Code.BAD_SOURCE, message)
    if task == "generate":
        if not can_generate(loaded.model):
            message = (
                f"{type(loaded.model).__name__} is not a decoder-only language model of"
                " Transformers"
            )
            raise error(
                Code.NOT_GENERATIVE,
                message,
                help="--task forward compiles it for inputs of fixed shapes",
            )
        loaded.generates = True
    if inputs is not None:
        args, kwargs = _in_model_precision(loaded.model, args, kwargs or {})
    if has_inputs:
        loaded.args, loaded.kwargs = tuple(args), dict(kwargs or {})
    return loaded


def _from_stored_graph(
    model: StoredGraph,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    inputs: Path | None,
    task: TaskName | None,
) -> Loaded:
    parsed = model.parsed
    signature, graph = parsed.program.signature, parsed.program.graph
    if task == "generate":
        help = "compile the model itself to generate"
        raise error(Code.NOT_GENERATIVE, "a saved graph is one plain forward call", help=help)
    given = name_arguments(signature.positional, args, kwargs)
    if inputs is not None:
        given = from_file_arrays(signature, graph.inputs, read_tensors(inputs))
    return Loaded(
        model,
        (),
        parsed.example | given,
        float_modules=parsed.float_modules,
        host_kernels=parsed.host_kernels,
    )


def can_generate(model: Any) -> bool:
    is_generative = hasattr(model, "can_generate") and model.can_generate()
    return (
        is_generative
        and not model.config.is_encoder_decoder
        and model.main_input_name == "input_ids"
    )


def _load(
    source: str, weights: Weights, task: TaskName | None, trust: bool, make_inputs: bool
) -> Loaded:
    if source.startswith("example:"):
        return _from_factory(source, lambda: build_example(source.removeprefix("example:")))
    if match := re.fullmatch(r"(.+\.py)(?::(\w*))?", source):
        module, name = import_file(Path(match[1])), match[2] or ""
        if not callable(factory := getattr(module, name, None)):
            help = (
                did_you_mean(name, vars(module)) or "name a function that returns (model, inputs)"
            )
            raise error(Code.BAD_SOURCE, f"{match[1]} has no function {name}".rstrip(), help=help)
        return _from_factory(source, factory)
    if Path(source).is_file():
        refuse_vendor_file(Path(source))
        raise error(Code.BAD_SOURCE, f"can't compile the file {source}", help=f"give {_FORMS}")
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not re.search(
        r"\.(pt2?|onnx|nir|nxq|mxq|mblt)$", source
    )
    if not Path(source).is_dir() and not is_hub_id:
        message = f"can't read {source}: No such file or folder"
        raise error(Code.UNREADABLE_FILE, message, help=f"give {_FORMS}")

    from npucc.hf import loading as huggingface  # Transformers is slow to import

    return huggingface.load(source, weights, task, make_inputs, trust)


def _from_factory(source: str, factory: Callable[[], Any]) -> Loaded:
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
            return Loaded(model, *_as_arguments(inputs))
        case (nn.Module() as model, tuple() | list() as args, Mapping() as kwargs):
            return Loaded(model, args, kwargs)
    raise error(Code.BAD_SOURCE, f"{source} must return (model, args) or (model, kwargs)")


def _as_arguments(inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), inputs
    return (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}


def _from_file(path: Path) -> tuple[Sequence[Any], Mapping[str, Any]]:
    tensors = read_tensors(path)
    if not tensors:
        raise error(Code.BAD_INPUT, f"{path} holds no tensor")
    args: list[Tensor] = []
    while f"arr_{len(args)}" in tensors:
        args.append(tensors.pop(f"arr_{len(args)}"))
    return args, tensors


def _in_model_precision(
    model: nn.Module, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]
) -> tuple[Sequence[Tensor], Mapping[str, Tensor]]:
    """NumPy makes float64 by default, and has no bfloat16."""
    typed = model.declared.values() if isinstance(model, FileModel) else model.parameters()
    dtype = next((each.dtype for each in typed if each.dtype.is_floating_point), torch.float32)

    def converted(tensor: Tensor) -> Tensor:
        is_numpy_float = tensor.dtype is torch.float64 or dtype is torch.bfloat16
        return tensor.to(dtype) if tensor.is_floating_point() and is_numpy_float else tensor

    return [converted(t) for t in args], {name: converted(t) for name, t in kwargs.items()}
