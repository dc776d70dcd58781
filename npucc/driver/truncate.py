"""`--outputs`: ends a folded graph at the nodes that the user names."""

from __future__ import annotations

from collections.abc import Sequence

from npucc.artifact.signature import Program, Write
from npucc.artifact.structure import Fields, Plain, Scalar, Structure, TensorRef
from npucc.core.selectors import select
from npucc_ir.diagnostics import Code, error
from npucc_ir.graph import Value


def truncate(program: Program, selectors: Sequence[str]) -> None:
    """End a graph at the selected nodes. Its result becomes a mapping, and state carries over."""
    graph, signature = program.graph, program.signature
    nodes = graph.nodes
    ends: dict[Value, None] = {}
    for selector in selectors:
        chosen = dict.fromkeys(select(nodes, selector, or_captured=True))
        results = (value for node in chosen for value in node.results)
        # Of a module, what leaves it.
        leaving = [v for v in results if v.output_slots or not chosen.keys() >= v.users.keys()]
        if not leaving:
            raise error(Code.BAD_SELECTOR, f"--outputs {selector} names only nodes without results")
        ends |= dict.fromkeys(leaving)
    state = [graph.outputs[write.output] for write in signature.state]
    graph.set_outputs([*ends, *state])
    # A check of something that is computed after the cut can't have shaped what comes before it.
    last = max(n for n, node in enumerate(nodes) if any(v.output_slots for v in node.results))
    later = set(nodes[last + 1 :])
    for node in reversed(nodes[last + 1 :]):
        is_moot = bool(node.results) or any(value.producer in later for value in node.operands)
        if is_moot and not any(value.is_used for value in node.results):
            graph.erase(node)
    graph.erase_if_dead(graph.nodes)

    fields: list[tuple[Plain, Structure]] = [
        (Scalar(value=value.name), TensorRef(tensor=slot)) for slot, value in enumerate(ends)
    ]
    writes = enumerate(signature.state, len(ends))
    program.signature = signature.model_copy(
        update={
            "result": Fields(fields=fields, kind="dict"),
            "updated_arguments": {},
            "written_inputs": [],
            "state": [Write(input=write.input, output=slot) for slot, write in writes],
        }
    )
    graph.assign_names()
