"""Writes a colored graph as an artifact, one constant at a time."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import version
from typing import IO

import torch
from torch import Tensor

from npucc.artifact.container import ArtifactWriter
from npucc.artifact.manifest import (
    Encoding,
    Manifest,
    NpuConstant,
    Stored,
    StoredArena,
    StoredSegment,
    npu_constant_key,
    operand_role,
)
from npucc.color.coloring import Coloring
from npucc.color.problem import HOST, device_name
from npucc.frontend.importer import Program
from npucc.options import Options
from npucc.progress import Progress
from npucc.quant.calibration import mask_carriers
from npucc.quant.constants import quantize_bias, quantize_table, quantize_weight
from npucc.report import Report
from npucc.runtime.constants import evaluate
from npucc.runtime.quantized import pack_nibbles
from npucc.runtime.torch_types import type_of
from npucc_ir import ops
from npucc_ir.diagnostics import Code, Place, error
from npucc_ir.graph import Node, Value
from npucc_ir.text import is_printed_in_full, print_graph
from npucc_targets.schema import Target


def emit(
    file: IO[bytes],
    program: Program,
    coloring: Coloring,
    encodings: Mapping[str, Encoding],
    options: Options,
    target: Target,
    report: Report,
    progress: Progress,
) -> None:
    graph_text = print_graph(program.graph, data=False)  # this also names the constants
    plain, quantized = _constants_by_form(program, coloring, options)
    carriers = mask_carriers(program.graph)
    with ArtifactWriter(file) as writer:
        manifest = Manifest(
            versions={name: version(name) for name in ("npucc", "torch")},
            options=options,
            target=target,
            signature=program.signature,
            custom_ops=sorted(
                {
                    n.op.target
                    for n in coloring.nodes
                    if isinstance(n.op, ops.Opaque) and n.op.is_custom
                }
            ),
            segments=_segments(coloring),
            arenas=_arenas(coloring.in_own_types() if options.scheme == "none" else coloring),
            encodings=dict(encodings),
            constants={
                value.name: _store(writer, evaluate(value))
                for value in progress.track(plain, "write constants")
            },
            npu_constants={
                key: _store_quantized(writer, *quantized[key], options, carriers)
                for key in progress.track(quantized, "quantize weights")
            },
            initial_state=[_store(writer, evaluate(value)) for value in program.initial_state],
        )
        writer.add_program(graph_text, manifest, report)


def _constants_by_form(
    program: Program, coloring: Coloring, options: Options
) -> tuple[list[Value], dict[str, tuple[Node, int]]]:
    """The constants to store as they are, and a use of each to store quantized."""
    plain = [value for value in program.graph.outputs if value.is_constant]
    quantized = {}
    for node, device in zip(coloring.nodes, coloring.plan.devices, strict=True):
        is_integer = device != HOST and options.scheme != "none"
        for index, value in enumerate(node.operands):
            if value.is_constant and is_integer and operand_role(node, index):
                quantized[npu_constant_key(node, index)] = node, index
            elif value.is_constant:
                plain.append(value)
    return [value for value in dict.fromkeys(plain) if not is_printed_in_full(value)], quantized


def _segments(coloring: Coloring) -> list[StoredSegment]:
    return [
        StoredSegment(
            device=device_name(segment.device),
            nodes=[coloring.nodes[task].name for task in segment.tasks],
            uploads=[coloring.values[flow].name for flow, _ in segment.uploads],
            downloads=[coloring.values[flow].name for flow, _ in segment.downloads],
        )
        for segment in coloring.plan.segments
    ]


def _arenas(coloring: Coloring) -> dict[str, StoredArena]:
    return {
        device_name(chip): StoredArena(
            nbytes=memory.arena_bytes,
            slots={
                coloring.values[flow].name: (offset, coloring.problem.flows[flow].nbytes)
                for flow, offset in memory.offsets.items()
            },
        )
        for chip, memory in coloring.plan.memory.items()
    }


def _store(writer: ArtifactWriter, tensor: Tensor) -> Stored:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    member = writer.add_tensor(flat.view(torch.uint8).numpy().data)
    return Stored(member=member, dtype=type_of(tensor).dtype, shape=tuple(tensor.shape))


def _store_quantized(
    writer: ArtifactWriter, node: Node, index: int, options: Options, carriers: set[Value]
) -> NpuConstant:
    value = node.operands[index]
    tensor = evaluate(value)
    if operand_role(node, index) == "table":
        held = quantize_table(tensor, value in carriers)
    elif not all(extreme.isfinite() for extreme in (tensor.aminmax() if tensor.numel() else ())):
        message = f"a weight of {node.name} holds NaN or infinity, which can't be quantized"
        help = f"check the checkpoint, or keep it in float with --pin {node.name}=host"
        raise error(Code.BAD_WEIGHT, message, places=[Place.of(node)], help=help)
    elif index in node.op.weight_axes:
        held = quantize_weight(tensor, node.op.weight_axes[index], options.precision.weight_bits)
    else:
        held = quantize_bias(tensor)
    return NpuConstant(
        codes=_store(writer, pack_nibbles(held.codes) if held.encoding.bits == 4 else held.codes),
        encoding=held.encoding,
        channel_scales=None if held.channel_scales is None else _store(writer, held.channel_scales),
    )
