"""Finds and reads target files."""

from __future__ import annotations

import tomllib
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from npucc_ir.diagnostics import Code, did_you_mean, error
from npucc_targets.schema import Target

_BUILT_IN = Path(__file__).parent


def target_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_target(name: str) -> Target:
    """A built-in target by its name, or a target file by its path."""
    if name.lower() in target_names():
        return _built_in(name.lower())
    if name.lower().endswith(".toml"):
        return _read(Path(name))
    known = f"the targets are {', '.join(target_names())}, or give the path of a .toml file"
    help = f"{did_you_mean(name, target_names())} {known}".lstrip()
    raise error(Code.UNKNOWN_TARGET, f"there is no target {name}", help=help)


@cache
def _built_in(name: str) -> Target:
    return _read(_BUILT_IN / f"{name}.toml")


def _read(path: Path) -> Target:
    try:
        return Target.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as failure:
        raise error(Code.UNREADABLE_FILE, f"can't read {path}: {failure.strerror}") from failure
    except ValidationError as failure:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in failure.errors())
        raise error(Code.BAD_TARGET, f"{path} is no valid target: {'; '.join(faults)}") from failure
    except ValueError as failure:
        raise error(Code.BAD_TARGET, f"{path} is not TOML: {failure}") from failure
