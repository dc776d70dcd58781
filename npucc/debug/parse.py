"""Captures a SOURCE, to be saved or reduced."""

from __future__ import annotations

from collections.abc import Sequence

from npucc.artifact.signature import name_arguments
from npucc.driver.shape_variants import ShapeVariants
from npucc.frontend.nir.stored_graph import CapturedGraph, StoredGraph
from npucc.frontend.sources import resolve
from npucc.interp.calls import flat_inputs
from npucc.interp.kernels.host import has_host_kernel
from npucc.interp.pytree import named_tensors
from npucc.options.config import Config
from npucc.util.plugins import load_plugins
from npucc_ir import ops
from npucc_ir.diagnostics import Code, error
from npucc_ir.graph import Value
from npucc_ir.tensors import Weight


def parse(source: str, config: Config, with_weights: bool) -> CapturedGraph:
    """The plain forward call, also of a language model."""
    if len(config.shapes) > 1:
        raise error(Code.BAD_OPTION, "a saved graph has one set of shapes: give --shapes once")
    load_plugins(config.plugin)
    loaded = resolve(
        source,
        inputs=config.inputs,
        weights="streamed" if with_weights else "none",
        shapes=config.shapes,
        trust=config.trust,
        requantizes=config.quant != "none",
    )
    variants = ShapeVariants(loaded.example, [loaded.completed(each) for each in config.shapes])
    args, kwargs = variants.call(next(iter(variants)), len(loaded.args))
    program, warnings = loaded.capture(args, kwargs)
    arguments = name_arguments(program.signature.positional, args, kwargs)
    graph = program.graph
    is_weightless = isinstance(loaded.model, StoredGraph) and loaded.model.parsed.inputs is None
    has_values = with_weights and not is_weightless and _are_loadable(graph.constants())
    has_values &= not any(each.is_meta for each in named_tensors(arguments).values())
    custom = {n.op.target for n in graph.nodes if isinstance(n.op, ops.Opaque) and n.op.is_custom}
    return CapturedGraph(
        program,
        flat_inputs(program.signature, graph.inputs, arguments) if has_values else None,
        warnings,
        loaded.float_modules,
        [target for target in custom if has_host_kernel(target) or target in loaded.host_kernels],
    )


def _are_loadable(constants: Sequence[Value]) -> bool:
    return all(value.data.load for value in constants if isinstance(value.data, Weight))
