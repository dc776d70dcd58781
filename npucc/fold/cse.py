"""Merges equal nodes and equal constants. Weights are equal only if they are the same tensor."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

from npucc_ir.graph import Graph, Node, Value, with_ingredients
from npucc_ir.tensors import Derived, Literal


def merge_duplicates(graph: Graph) -> bool:
    """Merge equal nodes and constants, and return whether any nodes were merged."""
    _merge_constants(graph)
    first: dict[Hashable, Node] = {}
    merged = False
    for node in graph.nodes:
        if not node.op.is_deterministic:
            continue
        original = first.setdefault((type(node.op), node.op, *node.operands), node)
        if original is not node:
            for old, new in zip(node.results, original.results, strict=True):
                graph.replace_uses(old, new)
            graph.erase(node)
            original.origin = original.origin.absorbing(node.origin)
            merged = True
    return merged


def _merge_constants(graph: Graph) -> None:
    first: dict[Hashable, Value] = {}
    kept: dict[Value, Value] = {}
    for value in list(with_ingredients(graph.constants())):
        key: Hashable = value
        match value.data:
            case Literal(array):
                key = value.type, hashlib.sha256(array.tobytes()).digest()
            case Derived(op, operands, index):
                key = op, index, *(kept[operand] for operand in operands)
        kept[value] = first.setdefault(key, value)
        if kept[value] is not value:
            graph.replace_uses(value, kept[value])
