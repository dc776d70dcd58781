"""Finds the module and the user's source line that a call comes from."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from torch import nn

# A line in one of these libraries says less than the line that called it.
_PLUMBING = ("torch.", "einops.", "accelerate.", "npucc.", "contextlib.")


class CallSites:
    def __init__(self, model: nn.Module, place: Callable[[], tuple[str, str]] | None) -> None:
        self._place = place  # if given, it knows better than Python's stack
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._boundary = sys._getframe(1)  # frames from here outwards are not the model's

    def current(self) -> tuple[str, str]:
        """The module path and `file:line` of the code that is running."""
        return self.locate((frame, frame.f_lineno) for frame in self._frames())

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._boundary:
            yield frame
            frame = frame.f_back

    def locate(self, innermost_first: Iterable[tuple[FrameType, int]]) -> tuple[str, str]:
        if self._place:
            return self._place()
        module: str | None = None
        source = fallback = ""
        for frame, line in innermost_first:
            name = f"{frame.f_globals.get('__name__', '')}."
            if not source and not name.startswith(_PLUMBING):
                source = f"{_file_name(frame)}:{line}"
            if module is None and frame.f_code.co_varnames[:1] == ("self",):
                module = self._paths.get(id(frame.f_locals.get("self")))
                if module is not None:
                    fallback = f"{_file_name(frame)}:{line}"
            if source and module is not None:
                break
        return module or "", source or fallback


def _file_name(frame: FrameType) -> str:
    """The path from the top of its package, so that an artifact holds no absolute path."""
    file = frame.f_code.co_filename
    if file.startswith("<eval_with_key>"):  # FX numbers its generated code by process
        return "<fx graph>"
    package = frame.f_globals.get("__package__") or ""
    return "/".join([*filter(None, package.split(".")), os.path.basename(file)])
