"""Reads the text files that people write: configs and lists."""

from __future__ import annotations

import codecs
from pathlib import Path

from npucc_ir.diagnostics import Code, error


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte-order mark, as Windows saves "Unicode"."""
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")
    except OSError as failure:
        raise error(Code.UNREADABLE_FILE, f"can't read {path}: {failure.strerror}") from None
    except UnicodeError as failure:
        raise error(
            Code.UNREADABLE_FILE, f"{path} is not UTF-8 text: {failure}", help="save it as UTF-8"
        ) from None
