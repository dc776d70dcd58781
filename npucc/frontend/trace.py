"""The functional FX graph that capture builds, and the lazy evaluation of its nodes."""

from __future__ import annotations

import math
import operator as python_operators
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import fx

from npucc.frontend.callsite import CallSites
from npucc.frontend.shape_inference import Layout, LayoutInference, map_nested
from npucc.interp.kernels.host import call_functionally, written_arguments
from npucc.interp.torch_private import OpOverload, schema
from npucc_ir.diagnostics import Code, Diagnostic, NpuccError, describe, diagnostic, error, location
from npucc_ir.graph import in_dependency_order

aten = torch.ops.aten


class Role(Enum):
    INPUT = "input"
    WEIGHT = "weight"  # learned: its value is not read before coloring
    STRUCTURE = "structure"  # an index, a mask, a table of frequencies


@dataclass
class Leaf:
    """A tensor that enters the graph. `load` is None if it has no data."""

    name: str
    role: Role
    load: Callable[[], torch.Tensor] | None


def guard(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """The FX target of a guard."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def bind_arguments(operator: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in schema(operator).arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


class Trace:
    """The FX graph that is being recorded.

    Node metadata: `layout`, `module` and `line`; `source` on leaves; `weighted` if it depends
    on weights; `checks_shape` if only running it gave its layout.

    A call that writes to arguments stands for one that writes to copies and returns those too.
    """

    def __init__(self, sites: CallSites) -> None:
        self.graph = fx.Graph()
        self.sites = sites
        self.infer = LayoutInference()
        self.warnings: dict[str, Diagnostic] = {}
        self.is_finished = False
        # Kept, because a model that catches it goes on down a path that real calls may not take.
        self.failure: NpuccError | None = None
        self._values: dict[fx.Node, Any] = {}
        self._guarded: set[fx.Node] = set()

    def close(self) -> None:
        self.is_finished = True

    def leaf(self, source: Leaf, layout: Layout) -> fx.Node:
        is_input = source.role is Role.INPUT
        node = (
            self.graph.placeholder("input")
            if is_input
            else self.graph.create_node("get_attr", "tensor")
        )
        node.meta.update(source=source, layout=layout, weighted=source.role is Role.WEIGHT)
        return node

    def refusal(self, what: str, remedy: str, code: Code = Code.NOT_CAPTURABLE) -> NpuccError:
        self.failure = error(code, f"{what}, in {location(*self.sites.current())}", help=remedy)
        return self.failure

    @contextmanager
    def _depending_on_values(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            remedy = "test for the condition, or compile with an example that doesn't raise"
            self.refusal(f"forward catches {describe(failure)}, which depends on values", remedy)
            raise

    def constant(self, tensor: torch.Tensor) -> fx.Node:
        return self.leaf(Leaf("", Role.STRUCTURE, lambda: tensor), Layout.dense(tensor))

    def call(self, operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Record a call on nodes. Returns its results, with nodes for tensors."""
        try:
            layouts = self.infer(operator, *map_nested((args, kwargs), fx.Node, layout_of))
        except Exception as failure:
            return self._call_for_real(operator, args, kwargs, failure)
        return self.record(operator, args, kwargs, layouts)

    def record(self, operator: OpOverload, args: Any, kwargs: Any, layouts: Any) -> Any:
        if written := written_arguments(operator):
            arguments = bind_arguments(operator, args, kwargs)
            layouts = (layouts, *(layout_of(arguments[name]) for name in written))
        return self._unpack(self._add(operator, args, kwargs), layouts)

    def _add(self, target: Any, args: Any, kwargs: Any) -> fx.Node:
        name = target.__name__.partition(".")[0]
        node = self.graph.create_node("call_function", target, tuple(args), kwargs, name)
        node.meta["module"], node.meta["line"] = self.sites.current()
        node.meta["weighted"] = any(each.meta["weighted"] for each in node.all_input_nodes)
        return node

    def _unpack(self, node: fx.Node, layouts: Any) -> Any:
        node.meta["layout"] = layouts
        if isinstance(layouts, Layout):
            return node
        if not isinstance(layouts, tuple):
            return layouts
        return tuple(
            self._unpack(self._add(python_operators.getitem, (node, index), {}), part)
            for index, part in enumerate(layouts)
        )

    def _call_for_real(
        self, operator: OpOverload, args: Any, kwargs: Any, failure: Exception
    ) -> Any:
        """Record a call by running it: its shapes depend on data, or it has no meta kernel."""
        is_dynamic, earlier = torch.Tag.dynamic_output_shape in operator.tags, self.failure
        try:
            real = map_nested((args, kwargs), fx.Node, self.value)
        except NpuccError:  # the weights are missing
            if is_dynamic:
                raise
            self.failure = earlier
            if operator.namespace == "aten" and not isinstance(failure, NotImplementedError):
                raise failure from None
            real = map_nested((args, kwargs), fx.Node, _zeros)
        is_bad_call = not is_dynamic and not isinstance(failure, NotImplementedError)
        with nullcontext() if is_bad_call else self._depending_on_values():
            results = _run(operator, *real)
        layouts = map_nested(results, torch.Tensor, Layout.dense)
        node = self._add(operator, args, kwargs)
        node.meta["checks_shape"] = True
        if is_dynamic:
            self._warn_if_weighted(node)
        return self._unpack(node, layouts)

    def read(self, node: fx.Node) -> torch.Tensor:
        """The value of `node` for Python to use, and a guard that it is the same at every call."""
        value: torch.Tensor = self.value(node)
        if node not in self._guarded:
            self._guarded.add(node)
            check = self._add(guard, (node, self.constant(value)), {})
            check.meta["layout"] = None
            self._warn_if_weighted(check)
        return value

    def _warn_if_weighted(self, node: fx.Node) -> None:
        if node.meta["weighted"] and node.meta["line"] not in self.warnings:
            place = location(node.meta["module"], node.meta["line"])
            self.warnings[node.meta["line"]] = diagnostic(
                Code.WEIGHT_DEPENDENT_GUARD,
                f"Python depends on a value computed from weights, in {place}",
                help="the artifact checks it at every call, and refuses an input that changes it",
            )

    def value(self, node: fx.Node) -> Any:
        """What `node` is for the example inputs. Only what it depends on is computed."""
        known = self._values
        for each in in_dependency_order([node], lambda n: () if n in known else n.all_input_nodes):
            if each in known:
                continue
            if each.op == "call_function":
                args, kwargs = map_nested((each.args, each.kwargs), fx.Node, self._values.get)
                with self._depending_on_values():
                    self._values[each] = _run(each.target, args, kwargs)
            elif each.meta["source"].load is None:
                name = each.meta["source"].name
                what = f"Python reads a value that depends on {name}, which has no data"
                remedy = "this model can only be captured with its weights"
                raise self.refusal(what, remedy, Code.NO_WEIGHTS)
            else:
                self._values[each] = each.meta["source"].load()
        return self._values[node]


def layout_of(node: fx.Node) -> Layout:
    layout: Layout = node.meta["layout"]
    return layout


def elements_of(node: fx.Node) -> int:
    return math.prod(layout_of(node).shape)


def _zeros(node: fx.Node) -> torch.Tensor:
    return torch.zeros(layout_of(node).shape, dtype=layout_of(node).dtype)


def _run(target: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(target, OpOverload):
        return call_functionally(target, bind_arguments(target, args, kwargs))
    return target(*args, **kwargs)
