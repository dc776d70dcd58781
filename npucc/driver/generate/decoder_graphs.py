"""Captures a Transformers decoder without its cache, and gives it npucc's own."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from npucc.artifact.signature import Program, Signature
from npucc.artifact.structure import Scalar, TensorRef
from npucc.driver.generate.shape_template import ShapeTemplate, not_stepwise
from npucc.driver.task import Tracer
from npucc.frontend.sources.base import Call
from npucc.hf.decoder_inputs import token_axis
from npucc_ir import ops
from npucc_ir.diagnostics import Code, NpuccError
from npucc_ir.graph import Graph, Node, Value
from npucc_ir.tensors import State
from npucc_ir.types import DType, TensorType

# A sliding window up to this wide is read off the graph, and a wider one from the config.
_LONGEST_PROBE = 1024


def decoder_template(
    model: Any, example: Mapping[str, Tensor], context: int, trace: Tracer
) -> ShapeTemplate:
    """Trace the decoder at two lengths. `example` holds its inputs for some tokens."""
    if getattr(model, "_is_stateful", False):
        raise not_stepwise("it has recurrent state")

    def graph_at(length: int) -> Graph:
        inputs = {name: _with_length(name, tensor, length) for name, tensor in example.items()}
        return trace(Call((), inputs, partial(_logits, model))).graph

    longest = max(min(context, _LONGEST_PROBE), 8)
    try:
        template = ShapeTemplate(graph_at(longest), graph_at(7), (longest, 7))
    except NpuccError as failure:
        if failure.diagnostics[0].code != Code.NOT_GENERATIVE:
            raise
        # A count that happens to equal another size may fold differently.
        template = ShapeTemplate(graph_at(longest - 1), graph_at(5), (longest - 1, 5))
    if not template.windows:
        raise not_stepwise("no attention was found in it")
    if context > _LONGEST_PROBE:
        _add_wide_windows(template, model.config.get_text_config(decoder=True), context)
    return template


def _with_length(name: str, tensor: Tensor, length: int) -> Tensor:
    shape = list(tensor.shape)
    shape[token_axis(name)] = length
    return (
        torch.arange(length).expand(shape).clone()
        if name == "position_ids"
        else tensor.new_zeros(shape)
    )


def _logits(model: Any, /, input_ids: Tensor, position_ids: Tensor, **images: Tensor) -> Tensor:
    """Run the decoder. Image features arrive as a row for every token, with a mask of images."""
    mask = torch.ones(input_ids.shape, dtype=torch.int64)

    def merge(decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        merged = torch.where(images["is_image"], images["image_embeds"], kwargs["inputs_embeds"])
        return args, kwargs | {"inputs_embeds": merged}

    with ExitStack() as hooks:
        if images:
            hooks.enter_context(
                model.get_decoder().register_forward_pre_hook(merge, with_kwargs=True)
            )
        for number in range(len(images) - 2):
            add = partial(_add_features, images[f"layer_features_{number}"])
            hooks.enter_context(model.get_decoder().layers[number].register_forward_hook(add))
        logits: Tensor = model(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=mask,
            use_cache=False,
            return_dict=True,
        ).logits
    return logits.float()  # or the NPU's 16-bit codes would be rounded to bfloat16's 8


def _add_features(features: Tensor, layer: Any, arguments: Any, result: Any) -> Any:
    return (result[0] + features, *result[1:]) if isinstance(result, tuple) else result + features


def _add_wide_windows(template: ShapeTemplate, config: Any, context: int) -> None:
    layers = transformers.DynamicCache(config=config).layers
    stated = [getattr(layer, "sliding_window", None) or context for layer in layers]
    if min(stated, default=context) >= context:
        return
    if len(stated) != len(template.windows) or getattr(config, "attention_chunk_size", None):
        raise not_stepwise(
            f"its mask changes after {min(stated)} tokens, so --max-context can't exceed that"
        )
    for number, window in zip(template.windows, stated, strict=True):
        template.windows[number] = template.windows[number] or (
            window if window < context else None
        )


def as_program(graph: Graph) -> Program:
    result = TensorRef(tensor=0) if graph.outputs else Scalar(value=None)
    return Program(graph, Signature.flat(graph, result), [])


def add_cache(
    graph: Graph, windows: Mapping[int, int | None], context: int, causal: bool
) -> list[Node]:
    """Give each attention a cache, and return the nodes in the template's order."""
    offset, nodes = graph.add_input("offset", TensorType(DType.I32, ())), graph.nodes
    for layer, (number, window) in enumerate(windows.items()):
        plain = nodes[number]
        assert isinstance(plain.op, ops.Attention)
        caches = [
            Value(each.type.with_axis(2, context), data=State(f"cache.{layer}.{part}"))
            for part, each in zip(("keys", "values"), plain.operands[1:], strict=True)
        ]
        op = ops.CachedAttention(plain.op.scale, plain.op.softcap, window, causal)
        nodes[number] = cached = Node(op, [*plain.operands, offset, *caches], plain.origin)
        graph.insert(cached, plain)
        graph.replace_uses(plain.result, cached.result)
        graph.erase(plain)
    graph.assign_names()
    return nodes


def drop_logits(graph: Graph) -> None:
    """Cut a graph down to what fills the cache."""
    graph.set_outputs([])
    graph.erase_if_dead(graph.nodes)


def from_ids_alone(graph: Graph) -> list[Node]:
    """The nodes that read only positions, or token ids before they are looked up.

    Rotation angles reach thousands of radians, which 16 bits can't hold closely enough.
    """
    by_name = {value.name: value for value in graph.inputs}
    positional, integral = {by_name["position_ids"]}, {by_name["input_ids"]}
    found = []
    for node in graph.nodes:
        operands = {value for value in node.operands if not value.is_constant}
        if operands <= positional:
            positional.update(node.results)
        elif operands <= integral and not any(value.dtype.is_float for value in node.results):
            integral.update(node.results)
        else:
            continue
        found.append(node)
    return found
