"""Hands freed memory back to the system, and diagnoses running out of it.

glibc can't reuse the hole that an aligned block leaves for the next block of that size. So a loop
that makes large temporaries between small results grows without bound, unless it is trimmed.
"""

from __future__ import annotations

import ctypes
import mmap
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npucc_ir.diagnostics import Code, describe, error

_GROWTH_BYTES = 256 << 20
_CHECK_SECONDS = 0.01
# mallopt's parameters, from glibc's malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_LARGEST_BLOCK = 32 << 20  # that glibc takes from a heap
_USUAL_PAD = 128 << 10

_STATM = Path("/proc/self/statm")
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and _STATM.exists() else None


def _private_bytes() -> int:
    resident, shared = _STATM.read_bytes().split()[1:3]
    return (int(resident) - int(shared)) * mmap.PAGESIZE


class _Heap:
    """Trims the heap when the process has grown by more than what is held on purpose explains."""

    def __init__(self) -> None:
        self._held = self._most_held = 0
        self._unexplained = 0  # bytes, after the last trim
        self._next_check = 0.0

    def note_held(self, change: int) -> None:
        """Count bytes that are kept, or no longer. The room that they took will serve again."""
        self._held += change
        self._most_held = max(self._most_held, self._held)

    def trim_if_grown(self) -> None:
        if _libc is None or time.monotonic() < self._next_check:
            return
        self._next_check, now = time.monotonic() + _CHECK_SECONDS, _private_bytes()
        self._unexplained = min(self._unexplained, max(now - self._held, 0))
        if now > self._unexplained + self._most_held + _GROWTH_BYTES:
            self._trim(_libc)

    def _trim(self, libc: ctypes.CDLL) -> None:
        libc.malloc_trim(0)
        self._unexplained = max(_private_bytes() - self._held, 0)

    def reuse_large_blocks(self) -> None:
        """Put glibc's thresholds where it puts them itself once large blocks have been freed.

        Until then, each temporary of a few megabytes goes back to the system and is paged in anew.
        """
        if _libc is not None:
            _libc.mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
            _libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)

    @contextmanager
    def reusing_freed_pages(self) -> Iterator[None]:
        """Keep freed pages until they are trimmed: a new page costs more than a ReLU on it."""
        if _libc is None:
            yield
            return
        self.reuse_large_blocks()
        _libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
        _libc.mallopt(_TOP_PAD, 2 * _LARGEST_BLOCK)  # a thread's heap is then kept when empty
        try:
            yield
        finally:
            self.reuse_large_blocks()
            _libc.mallopt(_TOP_PAD, _USUAL_PAD)
            self._most_held = self._held
            self._trim(_libc)


heap = _Heap()


@contextmanager
def memory_errors(work: str) -> Iterator[None]:
    """Turn a failed allocation, by Python or by torch on any device, into a diagnostic."""
    try:
        yield
    except (MemoryError, RuntimeError) as failure:
        if type(failure).__name__ == "OutOfMemoryError":
            message = f"{work} ran out of memory on the GPU: {describe(failure, 160)}"
            help = "leave --device out to work on the CPU"
            raise error(Code.NO_RESOURCES, message, help=help) from failure
        if isinstance(failure, RuntimeError) and "allocate memory" not in str(failure):
            raise
        raise error(Code.NO_RESOURCES, f"{work} needs more memory than there is") from failure
