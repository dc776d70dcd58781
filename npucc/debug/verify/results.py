"""What `npucc verify --json` prints. Every figure is of the simulator."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from npucc_ir.diagnostics import Diagnostic


class Agreement(BaseModel):
    """How well two tensors agree. An infinite figure, such as an exact SQNR, is null in JSON."""

    max_abs_error: float
    relative_error: float  # RMS error over RMS value; for integers, the share that differ
    # Each element's error weighed against its own row, column or channel, so that small ones count.
    weighted_error: float
    cosine: float  # about the means, so that a large common offset can't hide an error
    sqnr_db: float
    worst_channel: int | None  # on axis 1 of an image, and otherwise on the last
    worst_channel_error: float


class OutputCheck(Agreement):
    name: str
    shape: list[int]
    tolerance: float
    error: (
        float  # its field's relative error or its own weighted one: whichever is nearer its limit
    )
    passed: bool


class NodeCheck(Agreement):
    """How well a node's worst result agrees with the model's."""

    name: str
    op: str
    module: str
    source: str
    device: str
    bits: str
    added_error: float  # the weighted error beyond its worst operand's
    fold_error: float | None  # of the folded graph in float; None if the model has no such tensor


class Fault(BaseModel):
    """The first node that goes wrong."""

    node: str
    module: str
    cause: Literal["folding", "quantization", "calibration", "weights"]
    text: str
    flags: list[str]  # to add to the compile command
    error_with_flags: float | None  # of the outputs; None if none were tried
    is_mended: bool


class Verification(BaseModel):
    passed: bool
    outputs: list[OutputCheck]
    fault: Fault | None = None
    nodes: list[NodeCheck] = []
    diagnostics: list[Diagnostic]
