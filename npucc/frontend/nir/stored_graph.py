"""A captured graph that stands in for the model that it came from."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from npucc.artifact.signature import Program, Signature, Write, name_arguments
from npucc.artifact.structure import Items, TensorRef
from npucc.interp import pytree
from npucc.interp.calls import finish_call, flat_inputs
from npucc.interp.const_eval import evaluate, run_nodes
from npucc.interp.torch_types import TORCH_DTYPES
from npucc_ir.diagnostics import Code, Diagnostic, error
from npucc_ir.extract import copied
from npucc_ir.graph import Graph, Value, ancestors


@dataclass(frozen=True)
class CapturedGraph:
    program: Program
    inputs: Sequence[Tensor] | None  # the example's, without the state; None if it has no values
    warnings: Sequence[Diagnostic] = ()
    float_modules: Collection[str] = ()
    host_kernels: Collection[str] = ()  # the custom operators that had one where it was captured

    @property
    def example(self) -> dict[str, Any]:
        signature = self.program.signature
        inputs = self.program.graph.inputs[: len(self.program.graph.inputs) - len(signature.state)]
        tensors = self.inputs or [
            torch.empty(v.shape, dtype=TORCH_DTYPES[v.dtype], device="meta") for v in inputs
        ]
        return {name: pytree.rebuild(each, tensors) for name, each in signature.arguments.items()}

    def require_values(self) -> Sequence[Tensor]:
        if self.inputs is None:
            help = "color it with explain-coloring, or with compile --dry-run"
            raise error(Code.NO_WEIGHTS, "the graph was saved without its weights", help=help)
        return self.inputs

    def copy(self) -> CapturedGraph:
        """Folds change a graph in place."""
        return replace(self, program=replace(self.program, graph=copied(self.program.graph)[0]))


class StoredGraph(nn.Module):
    def __init__(self, parsed: CapturedGraph) -> None:
        super().__init__()
        self.parsed = parsed
        self.train(False)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Every call is as the first."""
        self.parsed.require_values()
        program = self.parsed.program
        arguments = name_arguments(program.signature.positional, args, kwargs)
        inputs = flat_inputs(program.signature, program.graph.inputs, arguments)
        outputs = values_of(program, inputs, program.graph.outputs, with_guards=True)
        return finish_call(program.signature, arguments, inputs, outputs)


def values_of(
    program: Program, inputs: Sequence[Tensor], wanted: Sequence[Value], with_guards: bool = False
) -> list[Tensor]:
    """Runs as much of the graph as it takes, and lets go of each tensor after its last use."""
    graph = program.graph
    given = dict(zip(graph.inputs, [*inputs, *map(evaluate, program.initial_state)], strict=True))
    needed = {value.producer for value in ancestors(wanted)}
    return run_nodes([n for n in graph.nodes if with_guards or n in needed], given, wanted)


def flat_signature(graph: Graph, state: Sequence[Write] = ()) -> Signature:
    """Each input is an argument of its own, and the result is a tuple."""
    slots = sorted(set(range(len(graph.outputs))) - {write.output for write in state})
    result = Items(items=[TensorRef(tensor=slot) for slot in slots], kind="tuple")
    return Signature.flat(graph, result, state)
