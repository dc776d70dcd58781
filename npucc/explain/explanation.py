"""What `explain-coloring --json` prints. docs/report.schema.json is this model's schema."""

from __future__ import annotations

from pydantic import BaseModel, Field

from npucc.core.report import Report
from npucc.explain.diff import Difference


class Move(BaseModel):
    """What pinning a node to the other side would do, found by solving again."""

    node: str
    to: str  # host, or npu for any chip
    cost_us: float | None  # None if no plan then meets the other demands
    npu_segments: int | None
    moves_with_it: list[str]


class Explanation(Report):
    """A compilation's report, with the answers to what was asked of it."""

    moves: list[Move] = Field(default=[])  # of the legal nodes that --node selects
    what_if: Difference | None = None  # if one was asked, the report is of its outcome
