"""All that the runtime needs beside the graph and the tensors' bytes."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict

from npucc.artifact.signature import Signature
from npucc.options import Options
from npucc_ir.graph import Node
from npucc_ir.ops import Cast, Unit
from npucc_ir.types import DType
from npucc_targets.schema import Target

# No format is fixed yet: an artifact opens only in a version that writes the same number.
FORMAT = 0


class Encoding(BaseModel):
    """A real number is `(code - zero_point) * scale`, with signed codes of `bits` bits.

    A mask's sentinel would swamp any range, so it gets a code of its own: the lowest code means
    `below`, if that is set, and the highest `above`.
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    bits: int
    scale: float
    zero_point: int = 0
    below: float | None = None
    above: float | None = None


class Stored(BaseModel):
    """A tensor in the file. Tensors with equal bytes share one member."""

    member: str
    dtype: DType
    shape: tuple[int, ...]


class NpuConstant(BaseModel):
    """A constant as the NPU holds it. 4-bit codes are packed two to a byte, the first low."""

    codes: Stored
    encoding: Encoding
    channel_scales: Stored | None = None  # a weight's, in place of the encoding's one scale


class StoredSegment(BaseModel):
    device: str
    nodes: list[str]
    uploads: list[str]
    downloads: list[str]


class StoredArena(BaseModel):
    """A chip's memory for state and activations. Values that are never alive together overlap."""

    nbytes: int
    slots: dict[str, tuple[int, int]]  # the offset and size in bytes, by value


class Manifest(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    versions: dict[str, str]
    options: Options
    target: Target
    signature: Signature
    custom_ops: list[str]
    segments: list[StoredSegment]
    arenas: dict[str, StoredArena]  # by device
    encodings: dict[str, Encoding]  # of the NPU's activations, by value
    constants: dict[str, Stored]  # in their own types, by value
    npu_constants: dict[str, NpuConstant]  # by `npu_constant_key`
    initial_state: list[Stored]


def operand_role(node: Node, index: int) -> str | None:
    """How the NPU holds a constant operand; None if as it is (an index, a mask, one number)."""
    operand = node.operands[index]
    if not operand.dtype.is_float:
        return None
    if index in node.op.weight_axes:
        return f"weight{node.op.weight_axes[index]}"
    if index in node.op.bias_operands:
        return "bias"
    is_immediate = operand.type.elements == 1 and node.op.unit is Unit.VECTOR
    return None if is_immediate else "table"


def keeps_encoding(node: Node) -> bool:
    """Whether its result is its first operand's codes, at most rearranged."""
    is_float_cast = isinstance(node.op, Cast) and node.op.dtype.is_float
    return (node.op.unit is Unit.MOVE or is_float_cast) and node.operands[0].dtype.is_float


def npu_constant_key(node: Node, index: int) -> str:
    return f"{node.operands[index].name}:{operand_role(node, index)}"
