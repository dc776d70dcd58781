"""`npucc run` and `npucc verify`. They load torch only once they are called."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import npucc
from npucc.artifact.container import ArtifactFile
from npucc.cli import flags
from npucc.cli.output import show, show_diagnostics, show_json
from npucc.explain.tables import table, text
from npucc.plugins import load_plugins

_SHOWN_VALUES = 6


def run_command(
    artifact: flags.ArtifactPath,
    inputs: Annotated[Path, Option(help="Inputs, as .npz, .npy or .safetensors.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the outputs to such a file.")
    ] = None,
    plugin: flags.Plugins = None,
) -> None:
    """Run an artifact on npucc's simulator."""
    loaded = npucc.load(artifact, plugin=plugin or ())

    from npucc.runtime.calls import from_file_arrays
    from npucc.runtime.structure import named_tensors
    from npucc.runtime.tensor_files import read_tensors, write_tensors
    from npucc.runtime.torch_types import type_of

    file = loaded._file
    arguments = from_file_arrays(file.manifest.signature, file.graph.inputs, read_tensors(inputs))
    outputs = named_tensors(loaded(**arguments))
    if output is not None:
        write_tensors(output, outputs)
    rows = []
    for name, tensor in outputs.items():
        values = [f"{number:.5g}" for number in tensor.reshape(-1)[:_SHOWN_VALUES].tolist()]
        rows.append(
            (name, type_of(tensor), " ".join(values + ["..."] * (tensor.numel() > _SHOWN_VALUES)))
        )
    show(table(["output", "type", "simulated values"], rows))


def verify_command(
    artifact: flags.ArtifactPath,
    source: flags.Source,
    inputs: flags.Inputs = None,
    tolerance: Annotated[
        float | None,
        Option(min=0, help="The relative RMS error to allow (default: 0.1 if quantized)."),
    ] = None,
    plugin: flags.Plugins = None,
    json: flags.Json = False,
) -> None:
    """Compare the simulated artifact with its source model. Exits with 1 past the tolerance."""
    ArtifactFile.open(artifact)  # a bad file is reported before the model is loaded

    from npucc.frontend.sources import resolve
    from npucc.verify import verify

    load_plugins(plugin or ())
    model = resolve(source, inputs=inputs)  # its file may define the custom operators too
    result = verify(npucc.load(artifact), model, tolerance)
    if json:
        show_json(result)
    else:
        rows = [
            (
                c.name,
                f"{c.max_abs_error:.3g}",
                f"{c.relative_error:.3g}",
                f"{c.cosine:.6f}",
                "ok" if c.passed else "FAILED",
            )
            for c in result.outputs
        ]
        show(table(["output", "max error>", "relative error>", "cosine>", ""], rows))
        if result.passed:
            show(
                "", text("the simulated artifact matches its source within the tolerance", "green")
            )
    show_diagnostics(result.diagnostics)
    raise typer.Exit(0 if result.passed else 1)
