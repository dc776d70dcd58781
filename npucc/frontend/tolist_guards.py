"""A `tolist()` that is only searched, as in `ids.tolist().index(marker)`, needn't pin every value.

A real list can be read by C code that no guard sees. So a substitute is handed over only where the
caller's bytecode proves that the list goes into a local variable and is only searched from there.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_WITHOUT_EFFECT = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")
_FRAME_READERS = frozenset({"locals", "vars", "eval", "exec", "f_locals"})


class SearchedList:
    """Answers `in`, `index`, `count` and `len`. `matches(x)` says which elements equal x."""

    def __init__(self, length: int, matches: Callable[[Any], list[bool]]) -> None:
        self._length = length
        self._matches = matches

    def __len__(self) -> int:
        return self._length

    def __contains__(self, wanted: Any) -> bool:
        return True in self._matches(wanted)

    def count(self, wanted: Any, /) -> int:
        return self._matches(wanted).count(True)

    def index(self, wanted: Any, /, *bounds: int) -> int:
        matches = self._matches(wanted)
        try:
            return matches.index(True, *bounds)
        except ValueError:
            raise ValueError(f"{wanted!r} is not in list") from None


def only_searches_the_list(caller: FrameType) -> bool:
    """Whether `caller` is at `name = x.tolist()`, and does nothing but search `name`."""
    has_own_len = "len" in caller.f_globals
    return not has_own_len and _is_only_searched(caller.f_code, caller.f_lasti)


@lru_cache(maxsize=256)
def _is_only_searched(code: CodeType, offset: int) -> bool:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _WITHOUT_EFFECT]
    at = max(index for index, each in enumerate(steps) if each.offset <= offset)
    if _FRAME_READERS & set(code.co_names) or not 0 < at < len(steps) - 1:
        return False
    method, call, store = steps[at - 1 : at + 2]
    is_tolist = method.opname in _ATTRIBUTE_LOADS and method.argval == "tolist"
    if not is_tolist or (call.opname, call.arg) != ("CALL", 0) or "STORE_FAST" not in store.opname:
        return False
    name = _locals_named(store)[0]
    return all(
        _locals_named(each).index(name) == len(_locals_named(each)) - 1
        and _is_search(steps[index - 1], steps[index + 1])
        for index, each in enumerate(steps)
        if "LOAD_FAST" in each.opname and name in _locals_named(each)
    )


def _locals_named(step: dis.Instruction) -> Sequence[str]:
    """The locals that an instruction names. From Python 3.13 on, there may be two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _is_search(before: dis.Instruction, after: dis.Instruction) -> bool:
    """Whether the value that is loaded between these two is only searched."""
    if after.opname in _ATTRIBUTE_LOADS:
        return after.argval in ("index", "count")
    if (after.opname, after.arg) == ("CALL", 1):
        return (before.opname, before.argval) == ("LOAD_GLOBAL", "len")
    return after.opname == "CONTAINS_OP"
