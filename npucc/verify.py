"""Compares an artifact's outputs with those of its source model in eager PyTorch."""

from __future__ import annotations

import copy
import math

import torch
from pydantic import BaseModel
from torch import Tensor

from npucc.api import Artifact
from npucc.frontend.sources import Loaded
from npucc.runtime.structure import named_tensors
from npucc_ir.diagnostics import Code, Diagnostic, describe, diagnostic, error

# Relative RMS errors. Unquantized, only the order of float operations differs.
_TOLERANCES = {torch.float16: 0.01, torch.bfloat16: 0.05}
_FLOAT_TOLERANCE = 1e-4
_QUANTIZED_TOLERANCE = 0.1


class OutputCheck(BaseModel):
    name: str
    shape: list[int]
    max_abs_error: float
    relative_error: float  # RMS error over RMS value; for integers, the share that differ
    cosine: float  # about the means, so that a large common offset can't hide an error
    tolerance: float
    passed: bool


class Verification(BaseModel):
    passed: bool
    outputs: list[OutputCheck]
    diagnostics: list[Diagnostic]


def verify(artifact: Artifact, source: Loaded, tolerance: float | None = None) -> Verification:
    args, kwargs = copy.deepcopy((source.args, source.kwargs))  # either side may write to them
    actual = named_tensors(artifact(*args, **kwargs))
    try:
        with torch.no_grad():
            expected = named_tensors(source.model.eval()(*source.args, **source.kwargs))
    except Exception as failure:
        raise error(Code.FORWARD_RAISED, f"the model raised {describe(failure)}") from failure
    for name in {**expected, **actual}:
        if name not in actual or name not in expected or actual[name].shape != expected[name].shape:
            message = f"the artifact and the model differ in the shape or presence of output {name}"
            raise error(Code.MISMATCH, message, help="was the artifact compiled from this source?")
    is_quantized = artifact.report.quant != "none" and artifact.report.summary.npu_nodes > 0
    checks = []
    for name, wanted in expected.items():
        default = (
            _QUANTIZED_TOLERANCE
            if is_quantized
            else _TOLERANCES.get(wanted.dtype, _FLOAT_TOLERANCE)
        )
        checks.append(
            _compare(name, actual[name], wanted, default if tolerance is None else tolerance)
        )
    diagnostics = []
    if failed := [check for check in checks if not check.passed]:
        worst = max(failed, key=lambda check: check.relative_error)
        message = (
            f"output {worst.name} is off by {worst.relative_error:.3g}, past the"
            f" tolerance of {worst.tolerance:g}"
        )
        help = "compile with --quant none to tell a quantization loss from a fault in folding"
        if not is_quantized:
            help = (
                "if this is the artifact's source, look for the fold at fault with --disable-fold"
            )
        diagnostics.append(diagnostic(Code.MISMATCH, message, help=help))
    return Verification(passed=not failed, outputs=checks, diagnostics=diagnostics)


def _compare(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> OutputCheck:
    a, e = (
        (torch.view_as_real(t) if t.is_complex() else t).double().reshape(-1)
        for t in (actual, expected)
    )
    same = (a == e) | (a.isnan() & e.isnan())
    # Infinities and mask sentinels that agree would swamp or poison every sum.
    ordinary = ~same | (e.abs() < 1e30)
    a, e = a[ordinary], e[ordinary]
    if same.all():
        largest, relative, cosine = 0.0, 0.0, 1.0
    else:
        largest = (a - e).abs().max().item()
        cosine = torch.cosine_similarity(a - a.mean(), e - e.mean(), dim=0).item()
        is_real = expected.is_floating_point() or expected.is_complex()
        relative = ((a - e).norm() / e.norm() if is_real else (~same).double().mean()).item()
        relative = math.inf if math.isnan(relative) else relative
    return OutputCheck(
        name=name,
        shape=list(expected.shape),
        max_abs_error=largest,
        relative_error=relative,
        cosine=cosine,
        tolerance=tolerance,
        passed=relative <= tolerance,
    )
