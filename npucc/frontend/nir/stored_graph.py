"""A captured graph with its example: what an `.nir` file holds."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from npucc.artifact.signature import Program, Signature, Write
from npucc.artifact.structure import Items, TensorRef
from npucc.interp import pytree
from npucc.interp.const_eval import evaluate, run_nodes
from npucc.interp.torch_types import TORCH_DTYPES
from npucc_ir.diagnostics import Diagnostic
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

    def copy(self) -> CapturedGraph:
        """Copy it with its graph, which folds change in place."""
        return replace(self, program=replace(self.program, graph=copied(self.program.graph)[0]))


def values_of(
    program: Program, inputs: Sequence[Tensor], wanted: Sequence[Value], with_guards: bool = False
) -> list[Tensor]:
    """Compute the `wanted` values, running only as much of the graph as that takes."""
    graph = program.graph
    given = dict(zip(graph.inputs, [*inputs, *map(evaluate, program.initial_state)], strict=True))
    needed = {value.producer for value in ancestors(wanted)}
    return run_nodes([n for n in graph.nodes if with_guards or n in needed], given, wanted)


def flat_signature(graph: Graph, state: Sequence[Write] = ()) -> Signature:
    """The signature in which each input is an argument of its own, and the result a tuple."""
    slots = sorted(set(range(len(graph.outputs))) - {write.output for write in state})
    result = Items(items=[TensorRef(tensor=slot) for slot in slots], kind="tuple")
    return Signature.flat(graph, result, state)
