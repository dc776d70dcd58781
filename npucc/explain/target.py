"""What `npucc targets` says of a target: its figures and limits, each with its basis."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from npucc.explain.tables import table, text
from npucc_targets.facts import Amount, Rate
from npucc_targets.schema import Target


def target_view(target: Target) -> Iterator[RenderableType]:
    yield text(f"{target.name}: {target.description}", "bold")
    yield text(f"core modes: {', '.join(target.core_modes)}")
    yield ""
    figures = [
        (f"{section}.{name}", f"{fact.value:g}", fact.basis, fact.note)
        for section in ("npu", "link", "host")
        for name, fact in getattr(target, section)
        if isinstance(fact, Amount | Rate)
    ]
    yield table(["figure", "value>", "basis", "note"], figures)
    yield ""
    rules = [(", ".join(group.ops), "run on the NPU", group.basis) for group in target.native]
    rules.append((", ".join(target.host_work.ops), "host work", target.host_work.basis))
    rules += [
        (", ".join(each.ops) or "all", each.statement, each.basis) for each in target.constraints
    ]
    yield table(["operators", "rule", "basis"], rules)
