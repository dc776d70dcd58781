"""How each op of the IR is written in ONNX."""

from npucc.export.operators import attention, elementwise, layers, layout
from npucc.export.operators.registry import EXPORTERS

__all__ = ["EXPORTERS", "attention", "elementwise", "layers", "layout"]
