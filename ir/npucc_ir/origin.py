"""Where a node came from: the calls in the user's model, and the folds since."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Site:
    """One captured call: its FX name, module path and `file:line`."""

    name: str = ""
    module: str = ""
    source: str = ""
    stored_module: str = ""  # the path as the checkpoint spells it, if that differs


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Origin:
    """A node's own site, linked to the origins it absorbed, so that merging takes constant time.

    `fused` calls are computed by this node. `dropped` ones were no-ops or duplicates: their names
    still find the node, but their modules don't claim it.
    """

    site: Site = Site()
    fold: str = ""
    fused: tuple[Origin, ...] = ()
    dropped: tuple[Origin, ...] = ()

    def absorbing(self, dropped: Origin) -> Origin:
        return Origin(self.site, "", (self,), (dropped,))

    def _walk(self, with_dropped: bool) -> Iterator[Origin]:
        seen: set[Origin] = set()
        stack = [self]
        while stack:
            origin = stack.pop()
            if origin not in seen:
                seen.add(origin)
                yield origin
                stack += reversed(origin.fused + origin.dropped if with_dropped else origin.fused)

    def sites(self, *, with_dropped: bool = False) -> list[Site]:
        """Every call that this node stands for, its own first."""
        return list(dict.fromkeys(origin.site for origin in self._walk(with_dropped)))

    def folds(self, *, with_dropped: bool = False) -> list[str]:
        """The rules that made this node, the latest first."""
        return list(
            dict.fromkeys(origin.fold for origin in self._walk(with_dropped) if origin.fold)
        )
