"""Finds the nodes that a user means: by node name, op kind, module path, glob, `re:` or FX name."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from npucc.core.report import SelectorMatch
from npucc_ir.diagnostics import Code, did_you_mean, error

if TYPE_CHECKING:
    from npucc_ir.graph import Node

_CAPTURED = "captured:"  # FX numbers its nodes otherwise than the IR, so its names need a prefix


class Names(NamedTuple):
    """All that a node answers to."""

    name: str
    op: str
    modules: Sequence[str]  # of every call that was fused into it, in each spelling
    captured: Sequence[str] = ()


def captured_names(node: Node) -> list[str]:
    """A node's FX names, and the modules that were dropped into it: an ONNX node is a module."""
    sites, own = node.origin.sites(with_dropped=True), {site.module for site in node.origin.sites()}
    names = [*(site.name for site in sites), *(s.module for s in sites if s.module not in own)]
    return list(dict.fromkeys(filter(None, names)))


def names_of(node: Node, selector: str) -> Names:
    """The names that `selector` can match. Dropped calls are listed only if it asks for them."""
    if selector.startswith(_CAPTURED):
        return Names(
            "", "", (), [*captured_names(node), *(site.module for site in node.origin.sites())]
        )
    paths = [path for site in node.origin.sites() for path in (site.module, site.stored_module)]
    return Names(node.name, node.op.label, paths)


def select(nodes: Sequence[Node], selector: str, or_captured: bool = False) -> list[Node]:
    """The nodes that a selector matches; if none and `or_captured`, those with such an FX name."""
    if (
        or_captured
        and not matches_any(nodes, selector)
        and matches_any(nodes, _CAPTURED + selector)
    ):
        selector = _CAPTURED + selector
    return [
        nodes[n] for n in select_indices([names_of(each, selector) for each in nodes], selector)
    ]


def match_counts(
    nodes: Sequence[Node], selectors: Iterable[tuple[str, str]]
) -> list[SelectorMatch]:
    return [
        SelectorMatch(option=option, selector=s, nodes=len(select(nodes, s)))
        for option, s in selectors
    ]


def matches_any(nodes: Sequence[Node], selector: str) -> bool:
    matches = _matcher(selector)
    return any(any(map(matches, _spellings(names_of(n, selector), selector))) for n in nodes)


def select_indices(
    candidates: Sequence[Names], selector: str, or_captured: bool = False
) -> list[int]:
    """The positions that a selector matches. Matching nothing is an error, not a silent no-op."""

    def matching(spelt: str) -> list[int]:
        matches = _matcher(spelt)
        return [
            i for i, each in enumerate(candidates) if any(map(matches, _spellings(each, spelt)))
        ]

    found = matching(selector) or (matching(_CAPTURED + selector) if or_captured else [])
    if not found:
        known = (spelling for names in candidates for spelling in _spellings(names, selector))
        raise error(
            Code.BAD_SELECTOR,
            f"the selector {selector} matches no node",
            help=_nearest(selector.removeprefix(_CAPTURED), set(known))
            or "`npucc explain-coloring --all` lists the nodes",
        )
    return found


def _nearest(selector: str, known: set[str]) -> str:
    """Suggest names for a selector: the shortest that hold its words, or else the nearest."""
    words = re.findall(r"\w{2,}", selector.removeprefix("re:"))
    holding = sorted(
        (name for name in known if words and all(w in name for w in words)),
        key=lambda n: (len(n), n),
    )
    return (
        f"did you mean {' or '.join(holding[:2])}?"
        if holding
        else did_you_mean(selector.removeprefix("re:"), known)
    )


def _spellings(names: Names, selector: str) -> Iterable[str]:
    """Every string that a selector is tried on. A module's path stands for all inside it."""
    if selector.startswith(_CAPTURED):
        yield from filter(None, names.captured)
        return
    yield from (names.name, names.op, names.op.removeprefix("aten::"))
    for module in names.modules:
        parts = module.split(".")
        yield from (".".join(parts[:stop]) for stop in range(1, len(parts) + 1) if module)


def _matcher(selector: str) -> Callable[[str], object]:
    selector = selector.removeprefix(_CAPTURED)
    if not selector.startswith("re:"):
        return lambda name: name == selector or fnmatch.fnmatchcase(name, selector)
    try:
        return re.compile(selector.removeprefix("re:")).fullmatch
    except re.error as failure:
        raise error(Code.BAD_SELECTOR, f"{selector} is no regular expression: {failure}") from None
