"""The most that a file may declare. Each is far above any real model; docs/safety.md lists them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from npucc_ir.diagnostics import Code, error

MAX_NODES = 2_000_000
MAX_NESTING = 64
MAX_RANK = 64
MAX_ELEMENTS = 1 << 36
MAX_TEXT_BYTES = 16 << 20  # of a config or target file
MAX_SETTINGS = 1_000_000  # values in a config file


def require_within(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        shown = f"{amount:,}" if amount < 1 << 128 else "over 10^38"
        raise error(Code.PAST_LIMIT, f"{what}: {shown}, past npucc's limit of {limit:,}")


def require_sane_shape(shape: Sequence[int], owner: str) -> None:
    require_within(len(shape), MAX_RANK, f"axes of {owner}")
    if min(shape, default=0) < 0:
        raise error(Code.PAST_LIMIT, f"{owner} has a negative size")
    require_within(math.prod(size or 1 for size in shape), MAX_ELEMENTS, f"elements of {owner}")
