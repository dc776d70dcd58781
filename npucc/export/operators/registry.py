"""The table of how each op of the IR is written in ONNX."""

from collections.abc import Sequence

from npucc_ir.ops import OpTable

# Each takes the writer, the op, the node and the operands' names, and gives the results' names.
EXPORTERS = OpTable[str | Sequence[str]]()
exports = EXPORTERS.register
