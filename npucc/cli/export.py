"""`npucc export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from npucc.artifact.container import ArtifactFile
from npucc.cli import flags
from npucc.cli.output import show
from npucc.explain.tables import table, text
from npucc.util.plugins import require_extra
from npucc_ir.diagnostics import count


def export_command(
    artifact: flags.ArtifactPath,
    onnx: Annotated[Path, Option(metavar="DIR", help="Where to write the models.")],
    linear_as_matmul: Annotated[
        bool, Option("--linear-as-matmul", help="Write MatMul and Add in place of Gemm.")
    ] = False,
) -> None:
    """Write each NPU segment as an ONNX model, for a vendor's own compiler."""
    file = ArtifactFile.open(artifact)

    require_extra("onnx", "npucc export")

    from npucc.export.folder import MANIFEST, export_onnx

    exported = export_onnx(file, onnx, linear_as_matmul=linear_as_matmul)
    rows = [
        (step.file, entry.name, step.device, len(step.nodes))
        for entry in exported.entry_points
        for step in entry.steps
        if step.file
    ]
    if rows:
        show(table(["model", "entry point", "device", "nodes>"], rows), "")
    models = count(len(rows), "QDQ model" if exported.quantized else "float model")
    why = "" if rows else "; the artifact has nothing on the NPU"
    show(text(f"wrote {models} and {onnx / MANIFEST}{why}"))
