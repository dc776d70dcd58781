"""What a constant holds. Only a literal's value may be read before the graph is colored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from npucc_ir.graph import Value
    from npucc_ir.ops import Op


@dataclass(frozen=True, eq=False)
class Literal:
    """Part of the model's structure, such as an index, a mask or an epsilon."""

    array: NDArray[Any]


@dataclass(frozen=True, eq=False)
class Weight:
    """A learned tensor. `load` is None when the model was built without its weights."""

    name: str
    load: Callable[[], Any] | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Derived:
    """Result `index` of an op on other constants, computed only when it is needed."""

    op: Op
    operands: tuple[Value, ...]
    index: int = 0


@dataclass(frozen=True, eq=False)
class State:
    """Memory that stays on its op's device, and that entry points share by name: a cache.

    It is added after folding, which would take it for a constant.
    """

    name: str


ConstantData = Literal | Weight | Derived | State
