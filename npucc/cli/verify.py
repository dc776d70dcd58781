"""`npucc verify`. It loads torch only once it is called."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import RenderableType
from typer import Option

from npucc.api import load
from npucc.artifact.container import ArtifactFile
from npucc.cli import flags
from npucc.cli.output import show, show_diagnostics, show_json
from npucc.debug.verify.results import Agreement, Verification
from npucc.explain.tables import table, text
from npucc.options.config import Config
from npucc.util.plugins import load_plugins
from npucc_ir.diagnostics import count

_SHOWN_ROWS = 8
_SHOWN_NODES = 5
_FIGURES = ("cosine>", "SQNR>", "worst channel>")


@flags.with_options("plugin", "trust")
def verify_command(
    artifact: flags.ArtifactPath,
    source: flags.Source,
    inputs: Annotated[
        Path | None, Option(help="Tensors, or for a Hugging Face model a picture or a text file.")
    ] = None,
    prompt: Annotated[str | None, Option(help="For an artifact that generates.")] = None,
    tolerance: Annotated[
        float | None,
        Option(min=0, help="The relative RMS error to allow (default: 0.1 if quantized)."),
    ] = None,
    everything: Annotated[bool, Option("--all", help="List every output and node.")] = False,
    json: flags.Json = False,
    *,
    given: dict[str, Any],
) -> None:
    """Compare the simulated artifact with its source, node by node. Exits with 1 past tolerance."""
    file = ArtifactFile.open(artifact)  # a bad file is reported before the model is loaded
    if prompt is not None and (inputs or file.generation is None):
        raise typer.BadParameter("--prompt is for an artifact that generates, in place of --inputs")

    from npucc.debug.verify.inputs import with_natural_picture, with_prepared
    from npucc.frontend.sources.resolve import resolve
    from npucc.interp.tensor_files import SUFFIXES

    config = Config.of(**given)
    load_plugins(config.plugin)
    shapes = [{value.name: value.shape for value in file.graph.inputs}]  # for inputs to be made up
    # Its file may define the custom operators too.
    is_raw = inputs is not None and inputs.suffix.lower() not in SUFFIXES
    model = resolve(source, inputs=None if is_raw else inputs, shapes=shapes, trust=config.trust)
    if inputs and is_raw:
        model = with_prepared(model, inputs)
    elif not inputs and (done := file.report.quantization) and done.samples > 1:
        model = with_natural_picture(model)
    loaded = load(artifact)
    if file.generation is None:
        from npucc.debug.verify.forward import verify

        result = verify(loaded, model, tolerance)
    else:
        from npucc.debug.verify.generation import verify_generation

        result = verify_generation(loaded, file.generation, model, prompt, bool(inputs), tolerance)
    if json:
        show_json(result)
    else:
        show(_view(result, everything))
    show_diagnostics(result.diagnostics)
    raise typer.Exit(0 if result.passed else 1)


def _view(result: Verification, everything: bool) -> Iterator[RenderableType]:
    outputs, nodes = result.outputs, result.nodes
    if not everything and len(outputs) > _SHOWN_ROWS:
        yield text(f"the worst {_SHOWN_ROWS} of {len(outputs)} outputs")
        outputs = sorted(outputs, key=lambda c: (c.passed, -c.relative_error))[:_SHOWN_ROWS]
    yield table(
        ["output", "error>", "limit>", *_FIGURES, ""],
        (
            (
                c.name,
                f"{c.error:.3g}",
                f"{c.tolerance:g}",
                *_figures(c),
                "ok" if c.passed else "FAILED",
            )
            for c in outputs
        ),
    )
    if nodes:
        yield ""
        if not everything:
            most = sorted(nodes, key=lambda check: -check.added_error)[:_SHOWN_NODES]
            shown = {check.name for check in most} | {result.fault and result.fault.node}
            yield text(f"of {count(len(nodes), 'node')}, these add the most error; --all lists all")
            nodes = [check for check in nodes if check.name in shown]
        yield table(
            ["node", "module", "on", "adds>", "error>", *_FIGURES],
            (
                (
                    c.name,
                    c.module,
                    f"{c.device} {c.bits}",
                    f"{c.added_error:.3g}",
                    f"{c.weighted_error:.3g}",
                    *_figures(c),
                )
                for c in nodes
            ),
        )
    yield ""
    if result.passed:
        yield text("the simulated artifact matches its source within the tolerance", "green")
    elif fault := result.fault:
        place = f" in module {fault.module}" if fault.module else ""
        yield text(f"the first node to go wrong is {fault.node}{place} ({fault.cause})", "red")


def _figures(found: Agreement) -> tuple[str, str, str]:
    channel = f"{found.worst_channel}: {found.worst_channel_error:.3g}"
    return (
        f"{found.cosine:.6f}",
        f"{found.sqnr_db:.1f} dB",
        "" if found.worst_channel is None else channel,
    )
