"""The views of a report: the summary, the segments, and the reason for each node."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from npucc.explain.tables import device, table, text
from npucc.report import UNPLACED, NodeReport, Report
from npucc.selectors import Names, select_indices
from npucc.units import duration, percent, size
from npucc_ir.diagnostics import Code, count, location

_MAX_SEGMENT_ROWS = 12


def verdict(report: Report) -> Iterator[RenderableType]:
    summary = report.summary
    yield text(
        f"{report.target} ({report.core_mode}), {report.quant}, {report.allocator} allocator",
        "bold",
    )
    if unplaced := sum(node.device == UNPLACED for node in report.nodes):
        yield text(
            f"{count(unplaced, 'operator')} could not be colored, and count as host work below",
            "red",
        )
    elif any(each.code == Code.CONFLICT for each in report.diagnostics):
        yield text("the plan below leaves out the first demand of each conflict", "red")
    work = (
        f", with {percent(summary.npu_mac_share)} of the multiply-accumulates"
        if summary.macs
        else ""
    )
    yield text(
        f"{summary.npu_nodes:,} of {count(summary.nodes, 'operator')} on the NPU in"
        f" {count(summary.npu_segments, 'segment')}{work}"
    )
    proof = f"gap to the best plan {percent(summary.gap)} at most"
    proof = proof if summary.gap else "proven the best plan"
    yield text(
        f"estimated latency {duration(summary.estimated_us)}, {proof} (greedy:"
        f" {duration(summary.greedy_us)})"
    )
    for chip in report.memory:
        parts = {
            "weights": chip.weight_bytes,
            "state": chip.state_bytes,
            "activations": chip.activation_bytes,
        }
        held = ", ".join(f"{size(nbytes)} of {what}" for what, nbytes in parts.items() if nbytes)
        yield text(f"{chip.device} holds {held or 'nothing'} in its {size(chip.capacity_bytes)}")


def operator_summary(report: Report) -> RenderableType:
    return table(
        ["operator", "count>", "NPU>", "host>", "MACs>", "est. time>"],
        (
            (
                row.op,
                row.count,
                row.npu or "",
                row.host or "",
                percent(row.mac_share) if row.mac_share else "",
                percent(row.time_share),
            )
            for row in report.operators
        ),
    )


def overview(report: Report) -> Iterator[RenderableType]:
    """Every node is accounted for: those with the same device, op and reason share a row."""
    yield from verdict(report)
    yield ""
    rows = [
        (
            n,
            device(s.device),
            s.nodes,
            f"{s.first} .. {s.last}" if s.nodes > 1 else s.first,
            duration(s.compute_us),
            *(duration(us) if us else "" for us in (s.transfer_us, s.launch_us)),
        )
        for n, s in enumerate(report.segments[:_MAX_SEGMENT_ROWS])
    ]
    yield table(
        ["segment>", "device", "nodes>", "from .. to", "compute>", "transfers>", "launch>"], rows
    )
    if len(report.segments) > len(rows):
        yield text(f"and {len(report.segments) - len(rows)} more segments")
    groups: dict[tuple[str, ...], list[NodeReport]] = defaultdict(list)
    for node in report.nodes:
        cause = node.reason.text if node.reason.kind != "cost" else ""
        is_detailed = node.reason.kind == "illegal"
        groups[
            node.device, node.reason.kind, cause, *([node.source] if is_detailed else [])
        ].append(node)
    for key in sorted(groups, key=lambda key: (key[0].startswith("npu"), key[0] != UNPLACED)):
        yield ""
        yield from _group(groups[key])


def _group(nodes: list[NodeReport]) -> Iterator[RenderableType]:
    first = nodes[0]
    kinds = list(dict.fromkeys(node.op for node in nodes))
    names = ", ".join(node.name for node in nodes[:3]) + (", ..." if len(nodes) > 3 else "")
    what = (
        f"{len(nodes)} x {kinds[0]} ({names})"
        if len(kinds) == 1
        else f"{count(len(nodes), 'operator')} ({', '.join(kinds)})"
    )
    yield device(first.device) + text(f"  {what}", "default")
    if len({node.source for node in nodes}) == 1:
        yield text(
            f"  in {location(module_pattern([node.module for node in nodes]), first.source)}"
        )
    reason = first.reason.text
    if first.reason.kind == "cost" and len(nodes) > 1:
        reason = (
            "the plan is estimated to be fastest with them here, counting transfers and launches"
        )
    yield text(f"  {first.reason.kind}: {reason}")


def module_pattern(modules: Sequence[str]) -> str:
    """`layers.0.mlp` to `layers.27.mlp` as `layers.{0..27}.mlp`."""
    distinct = list(dict.fromkeys(modules))
    split = [re.split(r"\b(\d+)\b", module) for module in distinct]
    if len({tuple(parts[::2]) for parts in split}) > 1:
        return f"{distinct[0] or '<model>'} and {count(len(distinct) - 1, 'other module')}"

    def merged(alternatives: tuple[str, ...]) -> str:
        if len(set(alternatives)) == 1:
            return alternatives[0]
        numbers = sorted(set(map(int, alternatives)))
        is_run = numbers == list(range(numbers[0], numbers[-1] + 1))
        return (
            f"{{{numbers[0]}..{numbers[-1]}}}" if is_run else f"{{{','.join(map(str, numbers))}}}"
        )

    return "".join(map(merged, zip(*split, strict=True)))


def node_lines(report: Report) -> Iterator[RenderableType]:
    """One line a node, unwrapped, so that it can be searched."""
    width = max((len(node.name) for node in report.nodes), default=0)
    for node in report.nodes:
        where = location(node.module, node.source)
        yield (
            text(f"{node.name:<{width}}  ")
            + device(node.device)
            + text(f"  {node.reason.kind}: {node.reason.text}  in {where}")
        )


def selected(report: Report, selector: str) -> list[NodeReport]:
    names = [Names(node.name, node.op, [node.module, *node.fused_modules]) for node in report.nodes]
    return [report.nodes[index] for index in select_indices(names, selector)]


def node_details(node: NodeReport) -> Iterator[RenderableType]:
    yield text(
        f"{node.name}  {node.op}  {', '.join(node.operands)} ->"
        f" {', '.join(node.results) or 'nothing'}",
        "bold",
    )
    rows = [
        ("in", location(node.module, node.source)),
        (
            "on",
            f"{node.device}, segment {node.segment}, an estimated {duration(node.estimated_us)}",
        ),
        ("why", f"{node.reason.kind}: {node.reason.text}"),
        ("fuses", ", ".join(filter(None, node.fused_modules))),
        ("folds", ", ".join(node.folds)),
        *(("not", f"{rule}: {why}") for rule, why in node.declined_folds.items()),
    ]
    yield from (text(f"  {label:<6}{content}") for label, content in rows if content)
