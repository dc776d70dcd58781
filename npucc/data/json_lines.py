"""Reads JSON Lines of prompts, conversations and the files that go with them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from npucc.util.text_files import read_text
from npucc_ir.diagnostics import Code, NpuccError, error

_FILE_KEYS = ("images", "image", "file_name", "file_names", "audio", "path", "file")
_TEXT_KEYS = ("prompt", "text", "sentence")
_HELP = (
    'each line is an object such as {"prompt": "What is this?", "image": "cat.jpg"},'
    ' {"file_name": "cat.jpg"} or {"messages": [{"role": "user", "content": "Hello"}]}'
)


class Line(NamedTuple):
    line: int
    text: str
    files: list[str]
    turns: list[tuple[str, str]]


def records(path: Path) -> Iterator[Line]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = _record(number, json.loads(line))
        except (ValueError, RecursionError) as failure:
            message = f"{path}, line {number} is not JSON: {failure}"
            raise error(Code.BAD_INPUT, message, help=_HELP) from None
        if record is None:
            message = f"{path}, line {number} has no prompt or image"
            raise error(Code.BAD_INPUT, message, help=_HELP)
        yield record


def names_files(path: Path) -> bool:
    """Whether a file is a list of samples, and not just notes or labels beside them."""
    try:
        return any(record.files for record in records(path))
    except NpuccError:
        first = next(filter(str.strip, read_text(path).split("\n")), "").lower()
        return any(f'"{key}"' in first for key in _FILE_KEYS)  # so its fault will be reported


def _record(number: int, given: Any) -> Line | None:
    if not isinstance(given, dict):
        return None
    fields = {str(key).strip().lower(): value for key, value in given.items()}
    text = next(filter(None, map(fields.get, _TEXT_KEYS)), "")
    files: Any = next(filter(None, map(fields.get, _FILE_KEYS)), [])
    files = files if isinstance(files, list) else [files]
    turns = []
    for message in fields["messages"] if isinstance(fields.get("messages"), list) else ():
        match message:
            case {"role": str(role), "content": str(content)}:
                turns.append((role, content))
            case {"role": str(role), "content": list(parts)}:
                turns.append((role, "\n".join(filter(None, map(_text_of, parts)))))
                files += filter(None, map(_file_of, parts))
            case {"role": str()}:  # such as a call of a tool
                pass
            case _:
                return None
    text = "\n".join(content for _, content in turns) or text
    is_valid = all(isinstance(each, str) for each in (text, *files))
    return Line(number, text, files, turns) if is_valid and (text or files) else None


def _text_of(part: Any) -> str:
    return str(part.get("text") or "") if isinstance(part, dict) else str(part)


def _file_of(part: Any) -> Any:
    named = map(part.get, ("image", "path", "url", "image_url")) if isinstance(part, dict) else ()
    file = next(filter(None, named), None)
    return file.get("url") if isinstance(file, dict) else file
