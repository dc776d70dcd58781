"""`npucc targets`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from npucc.cli import flags
from npucc.cli.output import show, show_json
from npucc.explain.tables import table
from npucc.explain.target import target_view
from npucc_targets.loading import load_target, target_names


def targets_command(
    name: Annotated[str | None, Argument(help="Show this target's figures and limits.")] = None,
    json: flags.Json = False,
) -> None:
    """List the targets, or describe one."""

    targets = [load_target(each) for each in ([name] if name else target_names())]
    if json:
        show_json(targets[0] if name else targets)
    elif name:
        show(target_view(targets[0]))
    else:
        show(table(["target", "description"], ((each.name, each.description) for each in targets)))
