"""Many module paths in a few words."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from npucc_ir.diagnostics import count

_SHOWN_PATTERNS = 2


def module_pattern(modules: Iterable[str]) -> str:
    """Shorten paths such as `layers.0.mlp` to `layers.27.mlp` into `layers.{0..27}.mlp`."""
    alike: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for module in dict.fromkeys(modules):
        parts = re.split(r"\b(0|[1-9][0-9]{0,8})\b", module)
        alike[tuple(parts[::2])].append(parts)
    groups = list(alike.values())
    patterns = (
        "".join(map(_merged, zip(*group, strict=True))) or "<model>"
        for group in groups[:_SHOWN_PATTERNS]
    )
    others = sum(map(len, groups[_SHOWN_PATTERNS:]))
    return ", ".join(patterns) + (f" and {count(others, 'other module')}" if others else "")


def _merged(alternatives: tuple[str, ...]) -> str:
    if len(set(alternatives)) == 1:
        return alternatives[0]
    numbers = sorted(set(map(int, alternatives)))
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return "{" + ",".join(f"{r[0]}..{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs) + "}"
