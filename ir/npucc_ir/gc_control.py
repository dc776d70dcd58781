"""Keeps Python's cycle collector out of passes over large graphs."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the cycle collector during a pass, whose many new objects all live on."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def long_lived() -> Iterator[None]:
    """Spare the collector the millions of lasting objects that imports and a model make.

    They skip the young generations. If the application freezes objects, they are frozen too.
    """
    is_freezing = gc.get_freeze_count() > 0
    with gc_paused():
        yield
        gc.freeze()
        if not is_freezing:
            gc.unfreeze()
