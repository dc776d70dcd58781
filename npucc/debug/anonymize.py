"""Replaces a graph's names and paths with numbered ones, which keep what is inside what."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from npucc.frontend.nir.stored_graph import CapturedGraph, flat_signature
from npucc_ir import ops
from npucc_ir.origin import Origin, Site
from npucc_ir.tensors import Weight


def anonymized(parsed: CapturedGraph) -> CapturedGraph:
    """Replace names and paths. Custom operators keep theirs if the graph can still be run."""
    parsed = parsed.copy()
    program, graph = parsed.program, parsed.program.graph
    known: dict[str, dict[str, str]] = defaultdict(dict)

    def alias(stem: str, name: str) -> str:
        return name and known[stem].setdefault(name, f"{stem}{len(known[stem])}")

    def path(module: str) -> str:
        return ".".join(part if part.isdigit() else alias("m", part) for part in module.split("."))

    def operator(target: str) -> str:
        return target if parsed.inputs is not None else f"custom::{alias('op', target)}.default"

    for number, value in enumerate(graph.inputs):
        value.name = f"input{number}"
    for value in graph.constants():
        if isinstance(value.data, Weight):
            value.data = replace(value.data, name=alias("weight", value.data.name))
    for node in graph.nodes:
        site = node.origin.site
        node.origin = Origin(Site("", path(site.module), alias("line", site.source)))
        if isinstance(node.op, ops.Opaque) and node.op.is_custom and parsed.inputs is None:
            node.op = replace(node.op, target=operator(node.op.target), arguments="{}", refusal="")
    program.signature = flat_signature(graph, program.signature.state)
    return replace(
        parsed,
        warnings=(),
        float_modules=[path(module) for module in sorted(parsed.float_modules)],
        host_kernels=[operator(target) for target in sorted(parsed.host_kernels)],
    )
