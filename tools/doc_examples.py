"""Runs the console examples of a page in docs/, and writes their real output into it.

python tools/doc_examples.py docs/diagnostics.md docs/support-cases.md

They run in a copy of docs/examples. Under a heading that is a code, only that diagnostic is shown.
"""

from __future__ import annotations

import io
import re
import runpy
import shlex
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

from npucc.cli.main import main

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
_QUIET = " &>/dev/null"
_PROGRESS = re.compile(r"(?m)^ *[a-z ]+ +\d+\.\d s\n")
_PARTS = re.compile(r"(?ms)^#+ (?P<heading>\S+)|^```console\n(?P<block>.*?)^```$")


def refreshed(page: str, folder: Path) -> str:
    shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True)
    heading = ""

    def rerun(part: re.Match[str]) -> str:
        nonlocal heading
        if part["heading"]:
            heading = part["heading"]
            return part[0]
        commands = re.findall(r"(?m)^\$ (.*)", part["block"])
        shown = (f"$ {command}\n{_shown(command, heading)}" for command in commands)
        return f"```console\n{''.join(shown)}```"

    # The examples register operators, which must happen once in a process.
    with chdir(folder), patch.object(sys, "path", list(sys.path)):
        for source in EXAMPLES.glob("*.py"):
            Path(source.name).unlink()
            Path(source.name).symlink_to(source)
        return _PARTS.sub(rerun, page)


def _shown(command: str, heading: str) -> str:
    program, *arguments = shlex.split(command.removesuffix(_QUIET))
    written = io.StringIO()
    with redirect_stdout(written), redirect_stderr(written), suppress(SystemExit):
        if program == "npucc":
            main(arguments)
        else:
            with patch.object(sys, "argv", arguments):
                runpy.run_path(arguments[0], run_name="__main__")
    output = "" if command.endswith(_QUIET) else _PROGRESS.sub("", written.getvalue())
    if re.fullmatch(r"[EWN]\d{3}", heading):
        found = re.search(rf"(?m)^\w+\[{heading}\].*\n(\n? {{2,4}}\S.*\n)*", output)
        output = found[0] if found else ""
    lines = [line.rstrip() for line in output.rstrip().splitlines()]
    return "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            path.write_text(refreshed(path.read_text(), Path(scratch)))
