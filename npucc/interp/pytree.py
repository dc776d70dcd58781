"""Describes, matches and rebuilds the nests of containers that a model takes and returns."""

from __future__ import annotations

import collections
import copy
import enum
import math
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from npucc.artifact.structure import (
    RECORD,
    Array,
    ClassRef,
    Fields,
    Items,
    NamedItems,
    NonFinite,
    Plain,
    Scalar,
    Structure,
    TensorRef,
    TorchDevice,
    TorchDtype,
    Unstorable,
)
from npucc_ir.diagnostics import Code, error

# A file may ask for Transformers' caches and outputs only. Other objects come back as records.
_CACHES, _OUTPUTS = "transformers.cache_utils", "transformers.utils.generic"
_MAX_DEPTH = 32


class Record(dict[Any, Any]):
    """A result object of any other class: its fields are keys, attributes and positions."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return self.to_tuple()[key]
        raise KeyError(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def _fields(item: Any) -> Mapping[Any, Any] | None:
    if isinstance(item, Mapping):
        return item
    is_plain_object = hasattr(item, "__dict__") and not callable(item)
    return vars(item) if is_plain_object and not isinstance(item, enum.Enum) else None


def _plain(item: Any) -> Plain:
    if isinstance(item, enum.Enum):
        return _plain(item.value)
    if isinstance(item, np.generic):
        return _plain(item.item())
    if isinstance(item, float) and not math.isfinite(item):
        return NonFinite.model_validate({"float": str(item)})
    if item is None or isinstance(item, bool | int | float | str):
        return Scalar(value=item)
    if isinstance(item, torch.dtype):
        return TorchDtype(dtype=str(item).removeprefix("torch."))
    if isinstance(item, torch.device):
        return TorchDevice(device="cpu")
    return ClassRef(name=_name(item)) if isinstance(item, type) else Unstorable(other=_name(item))


def _leaf(item: Any) -> Array | Plain:
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
        return Array(array=[_plain(x) for x in item.flat], of=item.dtype.name, shape=[*item.shape])
    return _plain(item)


def _name(item: Any) -> str:
    named = item if hasattr(item, "__qualname__") else type(item)
    return RECORD if named is Record else f"{named.__module__}:{named.__qualname__}"


def describe(
    item: Any, path: str, on_tensor: Callable[[str, torch.Tensor], int], depth: int = 0
) -> Structure:
    """The structure of `item`. `on_tensor` takes each tensor's path, and gives it its number."""
    if depth > _MAX_DEPTH:
        raise error(Code.NOT_CAPTURABLE, f"{path[:60]}... contains itself or is nested too deeply")
    if isinstance(item, torch.Tensor):
        return TensorRef(tensor=on_tensor(path, item))

    def child(key: Any, part: Any) -> Structure:
        return describe(part, f"{path}.{key}" if path else str(key), on_tensor, depth + 1)

    if isinstance(item, list | tuple):
        items = [child(*pair) for pair in enumerate(item)]
        if hasattr(item, "_fields"):
            return NamedItems(items=items, names=list(item._fields))
        return Items(items=items, kind="list" if isinstance(item, list) else "tuple")
    if (fields := _fields(item)) is not None:
        kind = "dict" if type(item) in (dict, collections.OrderedDict) else _name(type(item))
        return Fields(fields=[(_plain(k), child(k, part)) for k, part in fields.items()], kind=kind)
    return _leaf(item)


def rebuild(structure: Structure, tensors: Sequence[torch.Tensor]) -> Any:
    """The Python object that a structure describes, with these tensors in it."""
    match structure:
        case TensorRef(tensor=index):
            return tensors[index]
        case Items(items=items, kind=kind):
            return (list if kind == "list" else tuple)(rebuild(item, tensors) for item in items)
        case NamedItems(items=items, names=names):
            namedtuple: Any = collections.namedtuple
            return namedtuple("Result", names, rename=True)(*(rebuild(x, tensors) for x in items))
        case Fields(fields=pairs):
            fields = {rebuild(key, ()): rebuild(part, tensors) for key, part in pairs}
            if (cls := _rebuildable_class(structure.kind)) is None:
                return fields if structure.kind == "dict" else Record(fields)
            base: Any = collections.OrderedDict if issubclass(cls, dict) else object
            overwrite(instance := base.__new__(cls), fields)
            return instance
        case Scalar(value=value):
            return value
        case NonFinite():
            return float(structure.float)
        case TorchDtype(dtype=name) if isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        case TorchDevice():
            return torch.device("cpu")
        case Array(array=elements, of=dtype, shape=shape):
            return np.array([rebuild(each, ()) for each in elements], dtype).reshape(shape)
        case ClassRef(name=name):
            return _rebuildable_class(name)
    return None


def _rebuildable_class(name: str) -> type | None:
    """The class that a file names, if it is a cache or output of a loaded Transformers."""
    module, _, qualname = name.partition(":")
    loaded = sys.modules.get(module) if module.startswith("transformers.") else None
    found = vars(loaded).get(qualname) if loaded else None
    if not isinstance(found, type) or found.__module__ != module:
        return None
    is_output = issubclass(found, getattr(sys.modules.get(_OUTPUTS), "ModelOutput", ()))
    return found if is_output or (module == _CACHES and not issubclass(found, Mapping)) else None


def match_tensors(structure: Structure, given: Any, path: str) -> Iterator[tuple[int, Any]]:
    """Each tensor of `given` with its number, if all else in it is as `structure` has it."""

    def mismatch(expected: str) -> Exception:
        shown = repr(given) if isinstance(given, bool | int | float | str | None) else None
        return error(
            Code.BAD_INPUT,
            f"input {path} must be {expected}, as it was at compilation,"
            f" and is {shown or 'a different ' + type(given).__name__}",
            help="only the values of tensors may change from call to call",
        )

    match structure:
        case TensorRef(tensor=index):
            if not isinstance(given, torch.Tensor | np.ndarray):
                raise mismatch("a tensor")
            yield index, given
        case Items(items=items) | NamedItems(items=items):
            if not isinstance(given, list | tuple) or len(given) != len(items):
                raise mismatch(f"a sequence of {len(items)}")
            for position, (item, part) in enumerate(zip(items, given, strict=True)):
                yield from match_tensors(item, part, f"{path}.{position}")
        case Fields(fields=pairs):
            expected = {rebuild(key, ()): part for key, part in pairs}
            fields = _fields(given)
            if fields is None or set(fields) != set(expected):
                raise mismatch(f"an object with the fields {', '.join(map(str, expected))}")
            for key, part in expected.items():
                yield from match_tensors(part, fields[key], f"{path}.{key}")
        case _ if _leaf(given) != structure:
            raise mismatch(getattr(structure, "other", "") or repr(rebuild(structure, ())))


def named_tensors(item: Any, root: str = "") -> dict[str, torch.Tensor]:
    """The tensors inside `item`, by path."""
    found: dict[str, torch.Tensor] = {}

    def collect(path: str, tensor: torch.Tensor) -> int:
        found[path or "output"] = tensor
        return 0

    describe(item, root, collect)
    return found


def with_tensors(item: Any, replacements: Iterator[torch.Tensor]) -> Any:
    """A copy of `item` that holds the next replacement in place of each of its tensors."""
    if isinstance(item, torch.Tensor):
        return next(replacements)
    if isinstance(item, list | tuple):
        parts = [with_tensors(part, replacements) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if (fields := _fields(item)) is None:
        return item
    replaced = {key: with_tensors(part, replacements) for key, part in fields.items()}
    if isinstance(item, Mapping) and not isinstance(item, MutableMapping):
        return replaced
    duplicate = copy.copy(item)
    overwrite(duplicate, replaced)
    return duplicate


def overwrite(container: Any, new: Any) -> None:
    """Give a list, mapping or object the contents of `new`, in place."""
    if isinstance(container, list):
        container[:] = new
    elif isinstance(container, tuple):
        for part, new_part in zip(container, new, strict=True):
            overwrite(part, new_part)
    elif not isinstance(container, torch.Tensor):
        fields, new_fields = _fields(container), _fields(new)
        if isinstance(fields, MutableMapping) and new_fields is not None:
            for key in [key for key in fields if key not in new_fields]:
                del fields[key]
            for key, part in new_fields.items():
                fields[key] = part
