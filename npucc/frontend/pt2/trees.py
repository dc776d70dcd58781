"""The nests of containers that a program takes and gives, from torch's JSON for them.

torch's own reader would import the classes that a file names.
"""

from __future__ import annotations

import json
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from npucc.interp.pytree import Record
from npucc_ir.diagnostics import Code, error

Spec = Mapping[str, Any]
Fields = Mapping[str, Any]  # of each named tuple, by its type's name


def keys_of(spec: Spec, fields: Fields) -> Sequence[Any] | None:
    """The keys of a container's parts, or None if they go by position."""
    if spec["type"] == "collections.namedtuple":
        return fields.get(spec["context"], {}).get("field_names")  # type: ignore[no-any-return]
    context = json.loads(spec["context"]) if isinstance(spec["context"], str) else spec["context"]
    if isinstance(context, dict):  # a default dict
        context = context.get("dict_context")
    if isinstance(context, list) and context and isinstance(context[0], list):  # a dataclass
        context = context[0]
    fits = isinstance(context, list) and len(context) == len(spec["children_spec"])
    return context if fits else None


def leaves(spec: Spec, given: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of `given` with its path. Without `given`, there are only the paths."""
    if spec["type"] is None:
        yield path, given
        return
    parts = spec["children_spec"]
    keys = keys_of(spec, {}) or range(len(parts))
    if given is not None:
        given = given if isinstance(given, Mapping | Sequence) else getattr(given, "__dict__", {})
        given = given if isinstance(given, Mapping) else dict(enumerate(given))
        if {key for key, each in given.items() if each is not None or key in keys} != set(keys):
            message = f"input {path} must have the parts {', '.join(map(str, keys))}"
            raise error(Code.BAD_INPUT, message)
    for key, part in zip(keys, parts, strict=True):
        yield from leaves(part, None if given is None else given[key], f"{path}.{key}")


def build(spec: Spec, flat: Iterator[Any], fields: Fields) -> Any:
    if spec["type"] is None:
        return next(flat)
    parts = [build(part, flat, fields) for part in spec["children_spec"]]
    if (keys := keys_of(spec, fields)) is None:
        return parts if spec["type"] == "builtins.list" else tuple(parts)
    if spec["type"] == "collections.namedtuple":
        named: Any = namedtuple
        return named("Result", keys, rename=True)(*parts)
    return (dict if spec["type"] == "builtins.dict" else Record)(zip(keys, parts, strict=True))
