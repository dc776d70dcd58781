"""The errors that say what a model lacks. They load no Transformers."""

from __future__ import annotations

from collections.abc import Iterable

from npucc_ir.diagnostics import Code, NpuccError, Place, error


def unprepared(where: str, kind: str, lacking: str) -> NpuccError:
    message = f"{where} is {kind}, and the model has no {lacking} to prepare it"
    return error(
        Code.BAD_CALIBRATION, message, help="save the prepared samples as .npz or .npy files"
    )


def not_generative(problem: str, places: Iterable[Place] = ()) -> NpuccError:
    help = "--task forward compiles the model for inputs of fixed shapes"
    return error(Code.NOT_GENERATIVE, problem, places=places, help=help)
