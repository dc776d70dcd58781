"""The error that a model can't generate. It loads no Transformers."""

from __future__ import annotations

from collections.abc import Iterable

from npucc_ir.diagnostics import Code, NpuccError, Place, error


def not_generative(problem: str, places: Iterable[Place] = ()) -> NpuccError:
    help = "--task forward compiles the model for inputs of fixed shapes"
    return error(Code.NOT_GENERATIVE, problem, places=places, help=help)
