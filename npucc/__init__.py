"""npucc compiles PyTorch models for neural accelerators, and explains every placement.

The names below are the public API. Every module is internal.
"""

from npucc.api import Artifact, compile, load
from npucc.core.report import Report
from npucc.core.saturation import SaturationWarning
from npucc.util.version import __version__
from npucc_ir.diagnostics import NpuccError

__all__ = [
    "Artifact",
    "NpuccError",
    "Report",
    "SaturationWarning",
    "__version__",
    "compile",
    "load",
]
