"""The warning that a call's input lies far outside the range that it was calibrated for."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from npucc_ir.diagnostics import Code, Diagnostic, diagnostic


class SaturationWarning(UserWarning):
    """An input saturates the NPU's integers, so the answer is likely to be wrong."""


@contextmanager
def saturation_diagnostics() -> Iterator[list[Diagnostic]]:
    """Collect the warnings of saturation as diagnostics, the first one for each input."""
    found: list[Diagnostic] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SaturationWarning)
        yield found
    by_input: dict[str, str] = {}
    for each in caught:
        if each.category is SaturationWarning:
            by_input.setdefault(str(each.message).partition(" spans ")[0], str(each.message))
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    help = "check that it is scaled as the calibration data was"
    found += [diagnostic(Code.SATURATED, message, help=help) for message in by_input.values()]
