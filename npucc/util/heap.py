"""Hands freed memory back to the system.

glibc can't reuse the hole that an aligned block leaves for the next block of that size. So a loop
that makes large temporaries between small results grows without bound, unless it is trimmed.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from pathlib import Path

_GROWTH_BYTES = 256 << 20

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_after_last_trim = 0


def _private_bytes() -> int:
    resident, shared = Path("/proc/self/statm").read_bytes().split()[1:3]
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def trim_if_grown() -> None:
    global _after_last_trim
    if _trim is None or not Path("/proc/self/statm").exists():
        return
    _after_last_trim = min(_after_last_trim, now := _private_bytes())
    if now > _after_last_trim + _GROWTH_BYTES:
        _trim(0)
        _after_last_trim = _private_bytes()
