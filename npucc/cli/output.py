"""Data goes to standard output; progress and diagnostics go to standard error."""

from __future__ import annotations

import json
from collections.abc import Iterable

from pydantic import BaseModel
from rich.console import Console, RenderableType
from rich.text import Text

from npucc_ir.diagnostics import Diagnostic, render

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
_PIPED_WIDTH = 120


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def show(*views: RenderableType | Iterable[RenderableType]) -> None:
    console = _console()
    for view in views:
        for part in view if isinstance(view, Iterable) and not isinstance(view, str) else [view]:
            console.print(part, soft_wrap=isinstance(part, Text))


def show_json(data: BaseModel | Iterable[BaseModel]) -> None:
    # Through `json`, which escapes every control character, also those above 127.
    if isinstance(data, BaseModel):
        print(json.dumps(json.loads(data.model_dump_json()), indent=2))
    else:
        print(json.dumps([json.loads(each.model_dump_json()) for each in data], indent=2))


def show_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    console = _console(stderr=True)
    for each in diagnostics:
        rendered = Text(render(each) + "\n")
        rendered.stylize(_STYLES[each.severity], 0, len(f"{each.severity}[{each.code}]"))
        console.print(rendered, soft_wrap=True)
