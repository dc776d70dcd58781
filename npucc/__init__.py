"""npucc compiles PyTorch models for neural accelerators, and explains every placement.

The names below are the public API. Every module is internal.
"""

from npucc.api import Artifact, compile, load
from npucc.report import Report
from npucc_ir.diagnostics import NpuccError

__all__ = ["Artifact", "NpuccError", "Report", "compile", "load"]
