"""Which devices each node may have, why not the others, and the error when none is left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from npucc.color.problem import HOST, NPU, device_name
from npucc.options import Pin
from npucc.selectors import select
from npucc_ir import ops
from npucc_ir.diagnostics import Code, Diagnostic, Place, count, diagnostic
from npucc_ir.graph import Node
from npucc_targets.schema import Refusal, Target


@dataclass
class Standing:
    """What is known of one node before costs are weighed."""

    npu_refusals: list[Refusal]
    host_refusal: str = ""
    is_host_work: bool = False  # `--strict` lets it be
    pins: list[Pin] = field(default_factory=list)
    ignored_by: str = ""  # the selector that keeps it in float, and so on the host

    @property
    def legal(self) -> tuple[int, ...]:
        return (HOST,) * (not self.host_refusal) + (NPU,) * (
            not self.npu_refusals and not self.ignored_by
        )

    @property
    def devices(self) -> tuple[int, ...]:
        return tuple(d for d in self.legal if all(pin.allows(d) for pin in self.pins))

    @property
    def npu_text(self) -> str:
        return "; ".join(map(str, self.npu_refusals))

    def remarks(self) -> list[tuple[str, str]]:
        ignored = self.ignored_by and f"--ignore {self.ignored_by} keeps it in float"
        remarks = [
            ("npu", self.npu_text or ignored or "can run it"),
            ("host", self.host_refusal or "can run it"),
        ]
        return remarks + [("pin", str(pin)) for pin in self.pins]


def assess(
    nodes: Sequence[Node],
    target: Target,
    pins: Sequence[Pin],
    ignored: Mapping[Node, str],
    has_host_kernel: Callable[[str], bool],
) -> dict[Node, Standing]:
    guard_work = _guard_work(nodes)
    standings = {}
    for node in nodes:
        refusals = target.refusals(node)
        if node in guard_work:
            refusals = [Refusal("guards, and what only they use, are checked on the host")]
        standing = Standing(
            refusals,
            is_host_work=node in guard_work or node.op.kind in target.host_work.ops,
            ignored_by=ignored.get(node, ""),
        )
        if isinstance(node.op, ops.Opaque) and not has_host_kernel(node.op.target):
            standing.host_refusal = f"no kernel is registered for {node.op.label}"
        standings[node] = standing
    for pin in pins:
        for node in select(nodes, pin.selector):
            # Pinning a module to the NPU is about its work, not about the guards found inside it.
            if node not in guard_work or pin.selector in (node.name, node.op.label):
                standings[node].pins.append(pin)
    return standings


def _guard_work(nodes: Sequence[Node]) -> set[Node]:
    work: set[Node] = set()
    for node in reversed(nodes):
        feeds_output = any(value.output_slots for value in node.results)
        only_feeds_guards = node.results and not feeds_output and work.issuperset(node.users)
        if only_feeds_guards or isinstance(node.op, ops.Guard):
            work.add(node)
    return work


def missing_operators(
    standings: dict[Node, Standing], target: Target, strict: bool
) -> list[Diagnostic]:
    """Every node that can get no color, grouped by cause."""
    groups: dict[tuple[Code, str, str], list[Node]] = defaultdict(list)
    for node, standing in standings.items():
        if (fault := _fault(node, standing, target, strict)) is not None:
            groups[fault].append(node)
    return [
        diagnostic(
            code,
            f"{count(len(nodes), 'operator')} {cause}",
            help=remedy,
            places=(Place.of(node, standings[node].remarks()) for node in nodes),
        )
        for (code, cause, remedy), nodes in sorted(groups.items(), key=lambda group: group[0][0])
    ]


def _fault(
    node: Node, standing: Standing, target: Target, strict: bool
) -> tuple[Code, str, str] | None:
    """The code, cause and remedy if `node` can get no color."""
    if not standing.legal:
        remedy = (
            f"register a CPU kernel for {node.op.label}, and load the file that does with --plugin"
        )
        return Code.NO_DEVICE, f"can run on no device of {target.name}", remedy
    if not standing.devices:
        pins = " and ".join(f"--pin {pin}" for pin in standing.pins)
        if not any(all(pin.allows(d) for pin in standing.pins) for d in (HOST, NPU)):
            return (
                Code.CONFLICT,
                f"can't obey both {pins}",
                "drop one of the pins, or narrow its selector",
            )
        remedy = (
            f"drop the pin or narrow its selector; {device_name(standing.legal[0])} can run them"
        )
        return Code.ILLEGAL_PIN, f"can't run on the device of {pins}", remedy
    is_wanted_on_host = standing.ignored_by or any(pin.allows(HOST) for pin in standing.pins)
    if strict and standing.npu_refusals and not standing.is_host_work and not is_wanted_on_host:
        cause = (
            f"can't run on the NPU of {target.name}, as --strict demands:"
            f" {standing.npu_refusals[0].cause}"
        )
        return Code.STRICT, cause, "drop --strict, or accept some on the host with --pin OP=host"
    return None
