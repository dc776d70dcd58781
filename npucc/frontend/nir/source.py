"""A saved graph as a SOURCE. It stands in for the model that it came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from npucc.artifact.signature import name_arguments
from npucc.frontend.nir.file import read_nir
from npucc.frontend.nir.stored_graph import CapturedGraph, values_of
from npucc.frontend.sources.base import Call, Captured, Request, Source
from npucc.interp.calls import finish_call, flat_inputs, from_file_arrays
from npucc.interp.pytree import named_tensors
from npucc_ir.diagnostics import Code, error


class NirSource(Source):
    model: CapturedGraph

    def __init__(self, saved: CapturedGraph) -> None:
        super().__init__(saved, (), saved.example)
        self.float_modules, self.host_kernels = saved.float_modules, saved.host_kernels
        self._signature, self._graph = saved.program.signature, saved.program.graph

    def positional_names(self, count: int) -> list[str]:
        return self._signature.positional

    def capture(self, call: Call) -> Captured:
        saved, wanted = (named_tensors(dict(each)) for each in (self.model.example, call.kwargs))
        if any(name in saved and saved[name].shape != t.shape for name, t in wanted.items()):
            help = "parse the model again with these shapes"
            raise error(Code.BAD_INPUT, "a saved graph takes only its own shapes", help=help)
        return self.model.copy().program, self.model.warnings

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the graph in its own types. Every call starts from the initial state."""
        self.require_values()
        arguments = name_arguments(self._signature.positional, args, kwargs)
        inputs = flat_inputs(self._signature, self._graph.inputs, arguments)
        outputs = values_of(self.model.program, inputs, self._graph.outputs, with_guards=True)
        return finish_call(self._signature, arguments, inputs, outputs)

    def use_arrays(self, arrays: Mapping[str, Tensor]) -> None:
        self.use_example((), from_file_arrays(self._signature, self._graph.inputs, arrays))

    def use_example(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.kwargs = self.model.example | name_arguments(self._signature.positional, args, kwargs)

    @property
    def has_values(self) -> bool:
        return self.model.inputs is not None

    def require_generative(self) -> None:
        help = "compile the model itself to generate"
        raise error(Code.NOT_GENERATIVE, "a saved graph is one plain forward call", help=help)


def open_nir(name: str, request: Request) -> Source:
    return NirSource(read_nir(Path(name)))
