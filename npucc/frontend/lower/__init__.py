"""Lowerings: how each ATen operator that the IR defines is spelled in it."""

from npucc.frontend.lower import elementwise, indexing, layout, matrix, reduction, spatial  # noqa: F401 (they fill the table)
from npucc.frontend.lower.registry import Lowerer, Unsupported, is_taken_whole, lower

__all__ = ["Lowerer", "Unsupported", "is_taken_whole", "lower"]
