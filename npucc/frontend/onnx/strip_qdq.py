"""Takes a QDQ model's rounding of activations out, for npucc to quantize them itself."""

from __future__ import annotations

import onnx_ir as ir
import torch

from npucc.frontend.onnx.interpreter import OnnxModel
from npucc.frontend.onnx.tensors import DTYPES, to_torch
from npucc_ir.diagnostics import Code, Diagnostic, count, diagnostic


def drop_rounding(model: OnnxModel) -> list[Diagnostic]:
    """Replace each Q/DQ pair by a clip to its range, as exporters drop a ReLU that it implies."""
    graph = model.onnx.graph
    bounds_as_operands = graph.opset_imports.get("", 0) >= 11  # before, they were attributes
    dropped = 0
    for node in list(graph):
        first = node.inputs[0] if _is(node, "DequantizeLinear") else None
        quantize = first.producer() if first else None
        if quantize is None or not _is(quantize, "QuantizeLinear"):
            continue
        x, bounds = quantize.inputs[0], _range(quantize, model)
        if x is None or x.is_initializer() or bounds is None or bounds != _range(node, model):
            continue
        dtype = node.inputs[1].const_value.dtype  # type: ignore[union-attr]
        if bounds_as_operands:
            names = (f"{node.name}.{side}" for side in ("low", "high"))
            operands = [
                ir.Value(name=name, const_value=ir.tensor(bound, dtype))
                for name, bound in zip(names, bounds, strict=True)
            ]
            for operand in operands:
                graph.register_initializer(operand)
            clip = ir.node("Clip", [x, *operands], name=node.name)
        else:
            clip = ir.node("Clip", [x], {"min": bounds[0], "max": bounds[1]}, name=node.name)
        model.sources[clip] = model.sources[node]
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [clip], node.outputs, clip.outputs
        )
        dropped += 1
    if not dropped:
        return []
    message = (
        f"the model's own rounding of {count(dropped, 'activation')} is replaced by npucc's;"
        " their ranges are kept as clips"
    )
    return [diagnostic(Code.REQUANTIZED, message, help="--quant none keeps the model's rounding")]


def _is(node: ir.Node, op_type: str) -> bool:
    return node.op_identifier() == ("", op_type, "")


def _range(node: ir.Node, model: OnnxModel) -> tuple[float, float] | None:
    """A Q or DQ node's range, if it has one constant scale and zero point and converts no type."""
    parameters = [value.const_value for value in node.inputs[1:] if value is not None]
    plain = [p for p in parameters if p is not None and p.size == 1 and p.dtype in DTYPES]
    if not plain or len(plain) != len(parameters) or node.attributes.get_int("output_dtype"):
        return None
    scale, *zeros = (to_torch(each, model.path) for each in plain)
    zero = zeros[0] if zeros else torch.zeros((), dtype=torch.uint8)
    steps, step, origin = torch.iinfo(zero.dtype), float(scale), int(zero)
    return ((steps.min - origin) * step, (steps.max - origin) * step) if step > 0 else None
