"""How each op of the IR is spelled in ONNX."""

from npucc.export.operators import attention, elementwise, layers, layout
from npucc.export.operators.spelling import SPELLINGS

__all__ = ["SPELLINGS", "attention", "elementwise", "layers", "layout"]
