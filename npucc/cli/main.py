"""The command's entry point. Exit status: 0 done, 1 a diagnosed failure, 2 wrong usage."""

from __future__ import annotations

import atexit
import gc
import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from npucc.cli import compile, explain, export, inspect, parse, reduce, run, targets, verify
from npucc.cli.output import show_diagnostics
from npucc.util.version import __version__
from npucc_ir.diagnostics import Code, NpuccError, describe, diagnostic

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("compile")(compile.compile_command)
app.command("explain-coloring")(explain.explain_command)
app.command("run")(run.run_command)
app.command("verify")(verify.verify_command)
app.command("parse")(parse.parse_command)
app.command("reduce")(reduce.reduce_command)
app.command("diff")(explain.diff_command)
app.command("inspect")(inspect.inspect_command)
app.command("export")(export.export_command)
app.command("targets")(targets.targets_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"npucc {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    debug: Annotated[
        bool, typer.Option("--debug", help="Show tracebacks; it may stand anywhere.")
    ] = False,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile PyTorch models for neural accelerators, and explain every placement.

    Latencies are estimates, and artifacts run on npucc's simulator, not on silicon.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:  # the process is npucc's own, so the collector can be spared its modules
        arguments = sys.argv[1:]
        gc.freeze()
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not fail for the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app([each for each in arguments if each != "--debug"], prog_name="npucc")
    except Exception as failure:
        if "--debug" in arguments:
            raise
        if isinstance(failure, NpuccError):
            show_diagnostics(failure.diagnostics)
            sys.exit(2 if failure.diagnostics[0].code == Code.BAD_OPTION else 1)
        help = "this is a fault in npucc; --debug shows the traceback"
        show_diagnostics([diagnostic(Code.INTERNAL, describe(failure), help=help)])
        sys.exit(1)
