"""`npucc parse` and `npucc reduce`, which write a graph that can be sent to someone else."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from npucc.cli import flags
from npucc.cli.compiling import default_output
from npucc.cli.output import show, show_diagnostics
from npucc.explain.tables import text
from npucc.units import size
from npucc_ir.diagnostics import Code, count, error

if TYPE_CHECKING:
    from npucc.nir.stored_graph import Parsed

Output = Annotated[
    Path | None, Option("--output", "-o", help="The .nir file (default: named after SOURCE).")
]
Weights = Annotated[
    bool | None, Option(help="Keep the weights and the example inputs (default, unless anonymous).")
]
Anonymize = Annotated[bool, Option("--anonymize", help="Drop names and paths, and the weights.")]


def parse_command(
    source: flags.Source,
    output: Output = None,
    weights: Weights = None,
    anonymize: Anonymize = False,
    inputs: flags.Inputs = None,
    shapes: flags.Shapes = None,
    plugin: flags.Plugins = None,
    trust: flags.Trust = None,
) -> None:
    """Save a model's captured graph as an .nir file, which `compile` and others take as SOURCE."""
    output = _checked(output or default_output(source, ".nir"))

    from npucc.config import Config
    from npucc.nir.parsing import parse

    config = Config.of(inputs=inputs, shapes=shapes or None, plugin=plugin, trust=trust)
    keeps_values = not anonymize if weights is None else weights
    parsed = parse(source, config, keeps_values)
    if keeps_values and parsed.inputs is None:
        message = f"{source} has weights or inputs without data"
        raise error(Code.NO_WEIGHTS, message, help="save its graph alone with --no-weights")
    show_diagnostics(parsed.warnings)
    _write(output, parsed, keeps_values, anonymize)


@flags.with_compile_flags
def reduce_command(
    source: flags.Source,
    code: Annotated[
        str | None, Option(metavar="E202", help="The diagnostic that must still come.")
    ] = None,
    match: Annotated[str, Option(metavar="TEXT", help="What its text must hold.")] = "",
    mismatch: Annotated[
        bool, Option("--mismatch", help="Keep `verify` failing; the same as --code E504.")
    ] = False,
    output: Output = None,
    weights: Weights = None,
    anonymize: Anonymize = False,
    *,
    given: dict[str, Any],
) -> None:
    """Shrink a graph to a few nodes that still give a diagnostic or a mismatch."""
    if mismatch == bool(code):
        raise typer.BadParameter("give --code CODE, or --mismatch")
    if code and code.upper() not in list(Code):
        raise typer.BadParameter(f"there is no diagnostic {code}")
    output = _checked(output or default_output(source, "-reduced.nir"))

    from npucc.config import Config
    from npucc.nir.parsing import parse
    from npucc.nir.reducing import Symptom, reduce
    from npucc_ir.text import print_graph

    config = Config.of(**given)
    if config.calibration or config.outputs or config.wanted_task == "generate":
        raise typer.BadParameter(
            "reduce works on the whole forward graph, and calibrates each part on its own inputs"
        )
    of_parts = config.model_copy(update={"inputs": None, "shapes": (), "output": None})
    symptom = Symptom(Code(code.upper()) if code else Code.MISMATCH, match, of_parts)
    if symptom.needs_values and "allocator" not in config.model_fields_set:
        print("with --allocator greedy, or so few nodes would stay on the host", file=sys.stderr)
        symptom = Symptom(symptom.code, match, Config.of(of_parts, allocator="greedy"))
    keeps_values = not anonymize if weights is None else weights
    whole = parse(source, config, keeps_values or symptom.needs_values)
    part, seen = reduce(whole, symptom, lambda n: print(count(n, "node"), file=sys.stderr))
    show_diagnostics([seen])
    show(map(text, print_graph(part.program.graph, origins=False, data=False).splitlines()))
    _write(output, part, keeps_values and part.inputs is not None, anonymize)


def _checked(output: Path) -> Path:
    if output.suffix.lower() != ".nir":
        raise typer.BadParameter(f"{output} must end in .nir, by which a SOURCE is known")
    if not output.parent.is_dir():
        raise error(Code.WRITE_FAILED, f"can't write {output}: its folder doesn't exist")
    return output


def _write(output: Path, parsed: Parsed, keeps_values: bool, anonymize: bool) -> None:
    from npucc.nir.anonymizing import anonymized
    from npucc.nir.file import write_nir
    from npucc.nir.withholding import without_values

    if not keeps_values:
        parsed, notes = without_values(parsed)
        show_diagnostics(notes)
    write_nir(output, anonymized(parsed) if anonymize else parsed)
    nodes = count(len(parsed.program.graph.nodes), "node")
    values = f"{'with' if keeps_values else 'without'} weights and inputs"
    show(text(f"wrote {output} ({size(output.stat().st_size)}): {nodes}, {values}"))
