"""The input sizes of `--shapes`. Each is an entry point, with an example of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npucc.artifact.container import MAIN_ENTRY
from npucc.artifact.signature import Program
from npucc.data.calls import Variant
from npucc.frontend.sources.base import Call, Source
from npucc.interp.pytree import named_tensors, with_tensors
from npucc_ir.diagnostics import Code, did_you_mean, error
from npucc_ir.types import Shape


class ShapeVariants:
    def __init__(self, source: Source, shapes: Sequence[Mapping[str, Shape]]) -> None:
        self._example = example = source.example
        self._positional = len(source.args)
        self._own = (
            {name: tuple(each.shape) for name, each in named_tensors(dict(example)).items()}
            if shapes
            else {}
        )
        self._shapes: dict[str, Mapping[str, Shape]] = {} if shapes else {MAIN_ENTRY: {}}
        for given in map(source.complete_shapes, shapes):
            named = {self._input(name, shape): shape for name, shape in given.items()}
            self._shapes[
                ",".join(f"{n}={'x'.join(map(str, shape))}" for n, shape in named.items())
            ] = named

    def _input(self, name: str, shape: Shape) -> str:
        """The input that a shape of `--shapes` is for. One without a name is for the first."""
        name = name or next(iter(self._own), "")
        if name not in self._own:
            help = did_you_mean(name, self._own, "its inputs")
            raise error(
                Code.BAD_OPTION,
                f"--shapes names {name}, and the model has no such input",
                help=help,
            )
        if len(shape) != len(self._own[name]) or not all(self._own[name]):
            raise error(
                Code.BAD_OPTION,
                f"--shapes gives {name} {list(shape)}, which its example {list(self._own[name])}"
                " can't become",
            )
        return name

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def call(self, variant: str) -> Call:
        arguments, split = list(self.example(variant).items()), self._positional
        return Call([each for _, each in arguments[:split]], dict(arguments[split:]))

    def example(self, variant: str) -> Mapping[str, Any]:
        return self.fitted(variant, self._example)

    def variant(self, name: str, program: Program) -> Variant:
        inputs, fitted = program.graph.inputs, partial(self.fitted, name)
        return Variant(name, program.signature, inputs, self.example(name), fitted)

    def fitted(self, variant: str, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Crop or repeat inputs of the example's or any variant's size to this variant's."""
        wanted = self._shapes[variant]
        if not wanted:
            return arguments

        def fit(name: str, tensor: Tensor) -> Tensor:
            known = (each.get(name) for each in (self._own, *self._shapes.values()))
            if tuple(tensor.shape) not in known:
                return tensor
            for axis, size in enumerate(wanted.get(name, self._own[name])):
                tensor = tensor.detach().index_select(
                    axis, torch.arange(size, device=tensor.device) % tensor.shape[axis]
                )
            return tensor

        tensors = named_tensors(dict(arguments))
        fitted: Mapping[str, Any] = with_tensors(
            dict(arguments), (fit(*each) for each in tensors.items())
        )
        return fitted
